"""Runs the examples of the README, the docs, the tutorial and examples/."""

import base64
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import PIL.Image
import pytest
import soundfile
from helpers import GPT2, SMOLLM2, assert_same_bits
from lora_cases import write_adapter
from sae_cases import exact_tensors, write_sae

import ember
from ember.cli.commands import names as subcommands
from ember.convert.cache import CONVERTER_VERSION
from ember.experiments import Scale

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PATHS = {path.relative_to(DOCS).as_posix(): path for path in DOCS.rglob("*.md")}
PATHS["README.md"] = ROOT / "README.md"
PAGES = {page: path.read_text("utf-8") for page, path in PATHS.items()}
TUTORIAL = DOCS / "tutorial.ipynb"
INPUTS = {
    "pairs.csv": "clean,corrupt,right,wrong\nAl met Bo. Bo saw,Al met Bo. Al saw,Al,Bo",
    "contrasts.csv": "positive,negative\nI love it,I hate it",
    "texts.txt": "The rain in Spain stays mainly in the plain.\nJohn gave the bag to Mary.",
    "labelled.csv": "prompt,label\nA dog,0\nA cat,0\nTwo dogs,1\nTwo cats,1",
    "stimuli.csv": "sentence,word\nThe bank of the river,bank",
}


def blocks(language, page):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


def commands(page):
    lines = blocks("sh", page).replace("\\\n", "")
    found = re.findall(r"(?:^|bin/)ember (.*)", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


def check_shown_output(page, printed):
    """A recipe's `text` blocks are lines of what it prints."""
    if page.startswith("recipes/"):
        assert set(blocks("text", page).splitlines()) - {""} <= set(printed.splitlines())


def pages_with(examples):
    return [
        pytest.param(page, marks=pytest.mark.opencl if page == "gpu.md" else ())
        for page in sorted(PAGES)
        if examples(page)
    ]


@pytest.fixture
def workplace(real_file, tmp_path, monkeypatch, page, request):
    """An empty folder, and hub models that are converted once for all the tests."""
    monkeypatch.chdir(tmp_path)
    if page == "features.md":  # This stands in for the reader's SAE.
        write_sae(tmp_path / "gpt2-sae", exact_tensors(768), "blocks.8.hook_resid_pre")
    if page == "adapters.md":  # And this for the reader's adapter.
        stem, ones = "base_model.model.model.layers.20.mlp.down_proj", np.full((1536, 1), 0.1, "f")
        halves = {f"{stem}.lora_A.weight": ones.T, f"{stem}.lora_B.weight": ones[:576]}
        write_adapter(tmp_path / "my-lora", halves, {"peft_type": "LORA", "r": 1})
    if page == "gpu.md":  # The tests' device stands in for the reader's GPU.
        name = request.getfixturevalue("device")
        from ember.backends.opencl import driver

        chosen = driver.choose_device(name)
        monkeypatch.setattr(driver, "choose_device", lambda _: chosen)

    def converted(name, kind):
        if page == "experts.md":  # No published mixture is small enough for the tests.
            return request.getfixturevalue("tiny_file")("olmoe")
        if page == "recurrent.md":
            return request.getfixturevalue("tiny_file")("qwen35")
        if page == "streams.md":
            return request.getfixturevalue("tiny_file")("qwen4_exp")
        return real_file(str(name), kind)

    monkeypatch.setattr(ember.convert.cache, "converted", converted)


@pytest.mark.real
@pytest.mark.parametrize("page", pages_with(lambda page: blocks("python", page)))
def test_python(workplace, page, capsys):
    code, names = blocks("python", page), {}
    exec(code, names)
    if page != "README.md":
        assert re.search(r"^ *assert ", code, re.MULTILINE), "the page checks nothing"
        check_shown_output(page, capsys.readouterr().out)
        return
    # The README has no assertions: its comments say what it prints, and it halves one MLP.
    printed = capsys.readouterr().out.splitlines()
    promised = re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE)
    assert promised
    assert set(promised) <= set(printed)
    model, prompt = names["model"], "The capital of France is"
    assert model.complete(prompt, 8, experiment=Scale("4:after_mlp", 0.5)).text in printed
    halved = model.run(prompt, ["4:after_mlp"], experiment=names["halve"])
    assert_same_bits(halved["4:after_mlp"], names["run"]["4:after_mlp"] / 2)


@pytest.mark.real
@pytest.mark.parametrize("page", pages_with(commands))
def test_commands(workplace, real_file, tiny_file, hearing, cli, page):
    for name, text in INPUTS.items():
        Path(name).write_text(text)
    if page == "audit.md":  # Its comparisons suit any model, and take 12 s on a real one.
        models = {"model": tiny_file(), "model-F32": tiny_file("llama", "f32")}
    else:
        models = {"model": real_file(SMOLLM2), "model-F32": real_file(SMOLLM2, "f32")}
    models |= {"llama": hearing.path, "mmproj-ultravox": hearing._parts.projector.identity.path}
    for name, path in models.items():
        Path(f"{name}.gguf").symlink_to(path)
    Path("examples").symlink_to(ROOT / "examples")
    PIL.Image.new("RGB", (64, 64), "red").save("sign.png")
    soundfile.write("clip.flac", np.zeros(1600), 16000)
    printed = ""
    for command in commands(page):
        code, out, err = cli(*command, prefix=())
        assert code == 0, (command, err)
        printed += out
        if command[0] == "circuit" and page == "README.md":
            assert Path("circuit.png").exists()
        elif page == "README.md":
            assert f"prints `{out.rstrip()}`" in PAGES[page]
    check_shown_output(page, printed)


def read_tutorial():
    return nbformat.read(TUTORIAL, as_version=4)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures_in(notebook):
    found = [output.get("data", {}).get("image/png") for output in outputs_of(notebook)]
    return [PIL.Image.open(io.BytesIO(base64.b64decode(each))) for each in found if each]


def text_in(notebook):
    """What each output says, apart from its figure."""
    shown = [each.get("data") or {"text/plain": each.text} for each in outputs_of(notebook)]
    return ["a figure" if "image/png" in data else data["text/plain"] for data in shown]


@pytest.mark.real
def test_a_fresh_kernel_gives_the_outputs_that_the_tutorial_shows(real_file, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    (folder := cache / GPT2 / f"v{CONVERTER_VERSION}").mkdir(parents=True)
    for kind in ("q8_0", "auto"):
        (folder / f"gpt2-{kind.upper()}.gguf").symlink_to(real_file(GPT2, kind))
    monkeypatch.setenv("EMBER_CACHE", str(cache))

    executed = nbclient.execute(read_tutorial(), cwd=str(tmp_path), coalesce_streams=True)

    assert text_in(executed) == text_in(read_tutorial())
    figures = figures_in(executed)
    assert len(figures) == 4
    for figure in figures:
        assert len(np.unique(figure.convert("L"))) > 50, "the figure is blank"
    assert (tmp_path / "finding.html").exists()


def test_the_stored_tutorial_has_its_figures_and_nothing_of_one_machine():
    assert len(figures_in(read_tutorial())) == 4
    assert TUTORIAL.stat().st_size < 500_000
    for output in outputs_of(read_tutorial()):
        output.get("data", {}).pop("image/png", None)
        assert output.get("name") != "stderr"
        assert not re.search(r"/(home|root|tmp|Users)/", str(output))


def check_links(text, source):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = source.parent / target if target else source
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    check_links(PAGES[page], PATHS[page])


def test_the_links_of_the_tutorial_lead_somewhere():
    prose = [cell.source for cell in read_tutorial().cells if cell.cell_type == "markdown"]
    check_links("\n".join(prose), TUTORIAL)


@pytest.mark.parametrize("command", ["", *subcommands()])
def test_every_flag_has_help_that_fits_a_terminal(cli, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    code, out, _ = cli(*command.split(), "--help", prefix=())
    assert code == 0
    assert max(map(len, out.splitlines())) <= 80
    assert not re.findall(r"^  -\S+(?: \S+)*\n(?! {9})", out, re.MULTILINE)


STRICT_PYTHON = sys.executable, "-Werror::UserWarning", "-Werror::RuntimeWarning"


@pytest.mark.real
def test_the_circuit_example(real_file, tmp_path):
    command = [*STRICT_PYTHON, ROOT / "examples/ioi_circuit.py", real_file("openai-community/gpt2")]
    assert re.search(
        r"9\.9 .* name mover", subprocess.check_output(command, text=True, cwd=tmp_path)
    )
    assert (tmp_path / "ioi_circuit.png").exists()


@pytest.mark.real
def test_the_image_example(real_file, tmp_path):
    path = real_file("HuggingFaceTB/SmolVLM-256M-Instruct")
    command = [
        *STRICT_PYTHON,
        ROOT / "examples/patch_image.py",
        path,
        path.with_name(f"mmproj-{path.name}"),
    ]
    image, _, last = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()
    assert "[0, 1, 2" in image
    assert last.endswith("29]")
