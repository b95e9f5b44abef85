"""Files that earlier runs stored. They pin the arithmetic, and every stored format."""

import hashlib
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from first_reading_code import CODE
from helpers import LEVELS, assert_same_bits, load_at

import ember
from ember.experiments import Scale, Zero
from ember.research import SAE, Extraction, logit_difference, replay, sweep, validate_run

PINNED = Path(__file__).with_name("pinned")
FIRST_READING = sorted(PINNED.glob("first-reading/*.json"))
GRADIENTS = [
    line for path in sorted(PINNED.glob("*.txt")) for line in path.read_text().splitlines()
]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("path", sorted(PINNED.glob("*.json")), ids=lambda path: path.stem)
def test_manifests_replay(path, level, monkeypatch):
    monkeypatch.setenv("EMBER_ISA", level)
    result = replay(path)
    assert (result.causes, result.steps_checked) == ([], 4)


@pytest.mark.parametrize("path", FIRST_READING, ids=lambda path: path.stem)
def test_what_0_5_0_saved_keeps_its_meaning(path):
    """To add a file, see pinned/record_first_reading.py."""
    with warnings.catch_warnings(action="error"):
        assert replay(path, **CODE.get(path.stem, dict)()).causes == []


@pytest.mark.parametrize(("name", "precision"), [("llama", "high"), ("llama-fast", "fast")])
def test_caches_of_format_1_open(name, precision):
    model = ember.load(PINNED / "llama.gguf", precision=precision)
    context = model.context()
    context.load(PINNED / f"{name}.cache")
    assert_same_bits(context.decode([8]), model.run([5, 6, 7, 8]).logits)


def test_a_cache_of_format_2_opens_with_its_edits():
    model, edit = ember.load(PINNED / "qwen35moe.gguf"), Zero("0:beta", heads=[1], positions=[1])
    context = model.context()
    context.load(PINNED / "qwen35moe.cache")
    assert_same_bits(context.decode([8]), model.run([5, 6, 7, 8], experiment=edit).logits)
    context.truncate(2)
    assert_same_bits(context.decode([9]), model.run([5, 6, 9], experiment=edit).logits)


def test_an_extraction_of_schema_2_opens():
    assert validate_run(PINNED / "extraction")["sites"] == ["1:after_layer", "0:key"]
    run = Extraction(PINNED / "extraction")
    assert [sample["prompt"] for sample in run.samples()] == ["x y", "é"]
    assert run["0:key"].shape == (2, 2, 16)


def test_an_extraction_with_fields_of_version_1_opens():
    assert validate_run(PINNED / "extraction-fields")["status"] == "pass"
    run, model = Extraction(PINNED / "extraction-fields"), ember.load(PINNED / "llama.gguf")
    assert run.field("label") == [1, "é"]
    second_window = model.run(range(7, 13), ["1:after_layer"])["1:after_layer"]
    assert_same_bits(np.array(run["1:after_layer"][-4:]), second_window[2:])


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("line", GRADIENTS)
def test_gradients_have_their_recorded_bits(line, level):
    name, precision, rule, expected = line.split()
    model = load_at(level, PINNED / f"{name}.gguf", precision=precision)
    weights = np.arange(model.info.vocab_size) % 7 - 3
    found = model.gradients(range(5, 25), weights, model.sites, rule).captures.values()
    assert hashlib.sha256(b"".join(each.tobytes() for each in found)).hexdigest() == expected


def test_a_checkpoint_of_format_1_is_resumed(tmp_path, capsys):
    model, path = ember.load(PINNED / "llama.gguf"), tmp_path / "sweep.checkpoint"
    arguments = model, [[5, 6, 7]], [Zero("0:heads", heads=1)], logit_difference(3, 4)
    resumed = sweep(*arguments, checkpoint=shutil.copy(PINNED / "sweep.checkpoint", path))
    assert "1 shard(s) are reused" in capsys.readouterr().err
    assert resumed.values == sweep(*arguments).values


@pytest.mark.parametrize("level", LEVELS)
def test_features_and_gradients_through_saes_have_their_recorded_bits(level):
    model = load_at(level, PINNED / "llama.gguf")
    for name in ("sae-topk", "sae-gated"):
        model = model.splice(SAE.load(PINNED / name))
    assert validate_run(PINNED / "extraction-features")["sites"] == ["0:features"]
    stored = Extraction(PINNED / "extraction-features")["0:features"]
    assert_same_bits(stored[0], model.run([5, 6, 7], ["0:features"])["0:features"][-1])
    weights, edit = np.arange(model.info.vocab_size) % 7 - 3, Scale("*:features", 1.5)
    found = model.gradients(range(5, 25), weights, model.sites, experiment=edit).captures.values()
    digest = hashlib.sha256(b"".join(each.tobytes() for each in found)).hexdigest()
    assert digest == (PINNED / "sae-gradients.sha256").read_text().strip()
