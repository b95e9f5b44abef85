"""A run's config.toml: what it gives away, and what `ember extract --config` makes of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_bits

import ember
from ember.experiments import Zero
from ember.research import SAE, Extraction, extract, validate_run

PINNED = Path(__file__).parents[1] / "pinned"
SITE = "1:after_layer"


@pytest.fixture
def again(cli):
    """Runs a config into the folder `again`, and gives the exit code and what was said."""
    Path("in.txt").write_text("x y\n")
    return lambda config, *flags: cli(
        "extract", "--config", config, "--out", "again", *flags, prefix=()
    )[::2]


def test_a_run_names_no_folder_of_the_machine_and_still_finds_its_files(again, tmp_path):
    model = ember.load(PINNED / "llama.gguf", bos=True).with_adapter(PINNED / "lora", 0.5)
    run = extract(model, tmp_path / "in.txt", tmp_path / "run", layers=1)
    stored = "".join(path.read_text() for path in run.path.glob("*.*")) + str(
        validate_run(run.path)
    )
    assert str(tmp_path) not in stored
    assert str(PINNED) not in stored
    Path("a/b").mkdir(parents=True)
    assert again(shutil.copy("run/config.toml", "a/b/copy.toml"))[0] == 0
    assert_same_bits(np.array(Extraction("again")[SITE]), model.run("x y", [SITE])[SITE][-1:])


def test_the_config_of_an_edited_run_needs_the_edits(again, model):
    run = extract(model, "in.txt", "run", experiment=Zero("0:heads"))
    for config in ("run/config.toml", shutil.copy("run/config.toml", "copy.toml")):
        code, said = again(config)
        assert (code, "give --edit again" in said) == (1, True)
    assert again("run/config.toml", "--edit", "zero 0:heads")[0] == 0
    assert_same_bits(np.array(Extraction("again")[SITE]), np.array(run[SITE]))


def test_so_does_that_of_a_run_with_an_sae_or_a_hidden_template(again):
    model = ember.load(PINNED / "llama.gguf")
    extract(model.splice(SAE.load(PINNED / "sae-topk")), "in.txt", "sae")
    assert "give --sae again" in again("sae/config.toml")[1]
    extract(model, "in.txt", "hidden", prompt_template="Say {x}", prompt_hashes_only=True)
    assert "give --prompt-template again" in again("hidden/config.toml")[1]


def test_a_config_of_0_5_0_keeps_its_stride_and_needs_its_edits(again):
    Path("in.jsonl").write_text(f'{{"tokens": {list(range(5, 17))}}}')
    flags = PINNED / "extraction-edited/config.toml", "-m", PINNED / "llama.gguf"
    assert "give --edit again" in again(*flags, "--samples", "in.jsonl")[1]
    edit = "--edit", f"zero {SITE} positions=3,11"
    assert again(*flags, "--samples", "in.jsonl", *edit)[0] == 0
    expected = Extraction(PINNED / "extraction-edited")[SITE]
    assert_same_bits(np.array(Extraction("again")[SITE]), np.array(expected))


def test_other_samples_and_another_model_are_taken_only_from_flags(again):
    extract(ember.load(PINNED / "llama.gguf"), "in.txt", "run")
    Path("in.txt").write_text("x y\ny x\n")
    assert "give the file that you mean with --samples" in again("run/config.toml")[1]
    assert again("run/config.toml", "--samples", "in.txt", "-m", PINNED / "gpt2.gguf")[0] == 0
    manifest = Extraction("again").manifest
    assert (manifest["sample_count"], manifest["model"]["architecture"]) == (2, "gpt2")


def test_a_reused_run_reports_no_edit_as_idle(again):
    flags = "-m", PINNED / "llama.gguf", "--samples", "in.txt", "--edit", "zero 0:heads"
    Path("c.toml").touch()
    assert "fired 1 time" in again("c.toml", *flags)[1]
    assert "fired 0" not in again("c.toml", *flags)[1]


def test_a_key_that_stands_twice_is_refused(again):
    Path("c.toml").write_text("layers = [0]\nLayers = [1]")
    assert "stands twice" in again("c.toml")[1]
