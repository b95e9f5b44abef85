"""Records give away no folder, user or command line, and a replay still finds their files."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tiny
from helpers import rewrite

import ember
from ember import research
from ember.experiments import ActivationStats
from ember.research import SAE, load_result, replay

PINNED = Path(__file__).parents[1] / "pinned"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """That of the user alice, who has her files in ~/project/files."""
    files = (home := tmp_path / "home" / "alice") / "project" / "files"
    for name in ("lora", "sae-topk"):
        shutil.copytree(PINNED / name, files / name)
    rewrite(PINNED / "llama.gguf", files / "m.gguf", {"quantize.imatrix.file": f"{home}/i.dat"})
    tiny.make_tokenizer("llama")[0].save(str(files / "t.json"))
    (files / "corpus.txt").write_text("the rain in spain\n")
    for name, value in {"HOME": home, "USER": "alice", "EMBER_CACHE": home / ".cache"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(sys, "argv", ["train.py", "--hf-token", "SECRET"])
    monkeypatch.setattr("ember.research.jobs.survey_features._MOST_RECORDED", 1)
    monkeypatch.chdir(tmp_path)
    return home


def records_of(files):
    model = ember.load(files / "m.gguf", tokenizer=files / "t.json").with_adapter(files / "lora")
    model = model.splice(SAE.load(files / "sae-topk"))
    with pytest.warns(UserWarning, match="the SAE"):  # Its weights are random.
        survey = research.survey_features(model, files / "corpus.txt", add_bos=True)
    stats = ActivationStats(files / "stats.json")
    return {"run.json": model.run("a", experiment=stats, record=True).manifest, "r.json": survey}


def assert_private(text, tmp_path):
    for secret in ("alice", "SECRET", tmp_path.name, '"/'):
        assert secret not in text


def test_a_folder_that_is_cloned_to_another_machine_replays(home, tmp_path, monkeypatch):
    (home / "project/runs").mkdir()
    records = records_of(home / "project/files")
    for name, record in records.items():
        record.save(home / "project/runs" / name)
    shutil.move(home / "project", "clone")
    monkeypatch.setenv("EMBER_CACHE", str(tmp_path / "another"))
    for name in records:
        assert_private(text := Path("clone/runs", name).read_text(), tmp_path)
        assert json.loads(text)["model"]["path"] == "../files/m.gguf"
        assert replay(f"clone/runs/{name}").causes == []
    assert replay(ember.Manifest.load("clone/runs/run.json")).ok
    assert_private(Path("clone/files/stats.json").read_text(), tmp_path)


@pytest.mark.parametrize(
    ("files", "folder"),
    [("home/alice/m", "out"), ("home/bob/m", "home/alice"), ("scratch/alice_2/m", "scratch/out")],
)
def test_no_path_spells_a_home_or_a_user_and_a_record_can_move_alone(files, folder, home, tmp_path):
    shutil.move(home / "project/files", files)
    Path(folder).mkdir(exist_ok=True)
    Path("a/b/c").mkdir(parents=True)
    for name, record in records_of(Path(files)).items():
        record.save(path := Path(folder, name))
        assert_private(path.read_text(), tmp_path)
        assert json.loads(path.read_text())["model"]["path"] == ".../m.gguf"
        assert replay(shutil.move(path, "a/b/c")).causes == []


def test_a_record_in_memory_is_private_and_replays_from_any_folder(home, tmp_path, monkeypatch):
    records = records_of(Path("home/alice/project/files"))
    monkeypatch.chdir(home)
    assert_private(json.dumps(records["run.json"].data), tmp_path)
    assert replay(pickle.loads(pickle.dumps(records["run.json"]))).ok
    assert replay(records["r.json"]).ok


@pytest.mark.parametrize("working", ["home/alice/project", "."])
def test_a_manifest_that_the_user_dumps_replays(home, tmp_path, monkeypatch, working):
    monkeypatch.chdir(working)
    data = records_of(home / "project/files")["run.json"].data
    assert type(data["model"]["path"]) is str  # YAML's safe dumper takes no subclass.
    assert data["model"]["path"] == (".../m.gguf" if working == "." else "files/m.gguf")
    (home / "dumped.json").write_text(json.dumps(data))
    monkeypatch.chdir(tmp_path / "home")
    assert replay(home / "dumped.json").causes == []


def test_a_record_that_is_saved_again_elsewhere_has_paths_from_there(home, monkeypatch):
    (home / "project/a/b").mkdir(parents=True)
    for name, record in records_of(home / "project/files").items():
        record.save(path := home / "project" / name)
        loaded = ember.Manifest.load(path) if name == "run.json" else load_result(path)
        loaded.save(again := home / "project/a/b" / name)
        assert json.loads(again.read_text())["adapters"][0]["path"] == "../../files/lora"
        assert replay(again).ok


def test_an_old_manifest_loses_its_paths_and_command_line_when_it_is_saved_again(home, tmp_path):
    old = json.loads((PINNED / "llama.json").read_text()) | {"command_argv": ["SECRET"]}
    old["model"]["path"] = shutil.copy(PINNED / "llama.gguf", str(home))
    Path("old.json").write_text(json.dumps(old))
    ember.Manifest.load("old.json").save("again.json")
    assert_private(Path("again.json").read_text(), tmp_path)
    assert replay("again.json").ok


def test_a_projector_and_an_image(home, seeing_files, tmp_path):
    model, mmproj = (shutil.copy(each, home) for each in seeing_files)
    PIL.Image.fromarray(np.zeros((20, 20, 3), np.uint8)).save(home / "i.png")
    run = ember.load(model, mmproj=mmproj).run(["a", ember.Image(home / "i.png")], record=True)
    run.manifest.save("run.json")
    assert_private(Path("run.json").read_text(), tmp_path)
    assert replay("run.json").ok


@pytest.mark.parametrize(
    "command",
    [
        "-n 1 --write-run-manifest o/run.json --activation-stats o/s.json --json",
        "--dump-logits o/x.npy --dump-layers o/x.bin --trace ops --trace-out o/t.json",
        "score --save o/r.json --html o/p.html",
        "lens --save o/r.json --json o/j.json --html o/p.html --csv o/c.csv",
        "extract --samples files/corpus.txt --out o/run",
    ],
)
def test_no_command_writes_a_path(command, home, cli, tmp_path):
    (out := home / "project/o").mkdir()
    files = home / "project/files"
    words = [home / "project" / word if "/" in word else word for word in command.split()]
    words += ["-m", files / "m.gguf", "--lora", files / "lora", "--tokenizer", files / "t.json"]
    code, _, err = cli(*words, *([] if "--samples" in words else ["-p", "the rain"]), prefix=())
    assert code == 0, err
    written = [path for path in out.rglob("*") if path.is_file()]
    assert written
    for path in written:
        text = path.read_text(errors="ignore")
        assert "alice" not in text and tmp_path.name not in text, path.name
