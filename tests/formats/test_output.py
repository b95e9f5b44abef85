import os
import shutil
import subprocess
import sys
from pathlib import Path

import lora_cases
import PIL.Image
import pytest
import sae_cases
import tiny

import ember
from ember import research
from ember.formats.output import as_input, check_apart, check_writable, whole_file


def test_an_interrupted_write_keeps_the_earlier_file(tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), whole_file(tmp_path / "out") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "earlier"}


def test_checking_writes_nothing(tmp_path):
    check_writable(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "missing/out", "x" * 300], ids=["folder", "parent", "long"])
def test_unwritable_paths(tmp_path, name):
    with pytest.raises(ember.EmberError, match="cannot write"):
        check_writable(tmp_path / name)


def test_links_and_pipes_are_written_through_and_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("target")
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        with whole_file(tmp_path / name) as draft:
            draft.write_text("new")
    assert (tmp_path / "target").read_bytes() == os.read(reader, 9) == b"new"
    os.close(reader)


def test_a_descriptor_is_written_to_where_it_stands(tmp_path):
    with (tmp_path / "log").open("w") as log:
        print("earlier", file=log, flush=True)
        with whole_file(Path(f"/dev/fd/{log.fileno()}")) as draft:
            draft.write_text("new")
    assert (tmp_path / "log").read_text() == "earlier\nnew"


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (tmp_path / "private").touch(0o600)
    with whole_file(tmp_path / "private") as draft:
        draft.write_text("new")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_only_a_model_replaces_a_model(model, tmp_path):
    (tmp_path / "part-2").write_bytes(b"GGUF...")
    context = model.context()
    context.decode([1])
    with pytest.raises(ember.EmberError, match="overwrite a model"):
        context.save(tmp_path / "part-2")
    assert (tmp_path / "part-2").read_bytes() == b"GGUF..."
    with whole_file(tmp_path / "part-2", is_model=True) as draft:
        draft.write_bytes(b"GGUF")
    assert (tmp_path / "part-2").read_bytes() == b"GGUF"


def test_no_output_replaces_an_input_under_any_of_its_names(tmp_path):
    (path := tmp_path / "rows.csv").write_text("rows")
    (tmp_path / "soft").symlink_to(path)
    os.link(path, tmp_path / "hard")
    with pytest.raises(ember.EmberError, match="overwrite an input"):
        check_apart([tmp_path / "hard"], [path])
    as_input(path)
    for name in ("rows.csv", "soft", "hard"):
        with pytest.raises(ember.EmberError, match="an input"), whole_file(tmp_path / name):
            pass
    assert path.read_text() == "rows"


def test_a_cell_that_writes_a_file_and_reads_it_can_run_again(tmp_path):
    for text in ("first", "second"):
        with whole_file(tmp_path / "rows.csv") as draft:
            draft.write_text(text)
        assert as_input(tmp_path / "rows.csv").read_text() == text


def test_a_redirected_stdin_is_an_input(model, tmp_path):
    (path := tmp_path / "prompt.txt").write_text("the")
    command = [sys.executable, "-Pm", "ember", "-m", model.path, "--activation-stats", path]
    with path.open() as stdin:
        done = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    assert "overwrite an input" in done.stderr
    assert path.read_text() == "the"


@pytest.mark.parametrize(
    "name",
    [
        *("model/model.safetensors", "model/config.json", "tokenizer.json", "rows.csv", "a.png"),
        *("lora/adapter_model.safetensors", "lora/adapter_config.json"),
        *("sae/sae_weights.safetensors", "sae/cfg.json", "result.json"),
    ],
)
def test_what_the_library_has_read_is_an_input(model, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMBER_CACHE", str(tmp_path / "cache"))
    folder, path = Path(name).parent, Path(name)
    if folder.name == "model":
        ember.load(tiny.write_checkpoint("llama", folder))
    elif folder.name == "lora":
        model.with_adapter(lora_cases.write_case("llama", folder))
    elif folder.name == "sae":
        sae_cases.write_sae(folder, sae_cases.random_tensors(96))
        research.SAE.load(folder)
    elif name == "tokenizer.json":
        tiny.make_tokenizer("llama")[0].save(name)
        ember.load(model.path, tokenizer=path)
    elif name == "rows.csv":
        path.write_text("prompt\nthe rain\n")
        research.extract(model, path, "out")
    elif name == "a.png":
        PIL.Image.new("RGB", (4, 4)).save(path)
        ember.Image(path)
    else:
        research.logit_lens(model, [1, 2]).save("made.json")
        research.load_result(shutil.copy("made.json", path))
    with pytest.raises(ember.EmberError, match="overwrite an input"):
        check_writable(path)
    if name == "result.json":
        research.load_result(path).save(path)
