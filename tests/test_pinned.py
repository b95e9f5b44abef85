"""Files that earlier runs stored. They pin the arithmetic, and every stored format."""

from pathlib import Path

import pytest
from helpers import LEVELS, assert_same_bits

import ember
from ember.research import Extraction, replay, validate_run

PINNED = Path(__file__).with_name("pinned")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("path", sorted(PINNED.glob("*.json")), ids=lambda path: path.stem)
def test_manifests_replay(path, level, monkeypatch):
    monkeypatch.setenv("EMBER_ISA", level)
    result = replay(path)
    assert (result.causes, result.steps_checked) == ([], 4)


@pytest.mark.parametrize(("name", "precision"), [("llama", "high"), ("llama-fast", "fast")])
def test_caches_of_format_1_open(name, precision):
    model = ember.load(PINNED / "llama.gguf", precision=precision)
    context = model.context()
    context.load(PINNED / f"{name}.cache")
    assert_same_bits(context.decode([8]), model.run([5, 6, 7, 8]).logits)


def test_an_extraction_of_schema_2_opens():
    assert validate_run(PINNED / "extraction")["sites"] == ["1:after_layer", "0:key"]
    run = Extraction(PINNED / "extraction")
    assert [sample["prompt"] for sample in run.samples()] == ["x y", "é"]
    assert run["0:key"].shape == (2, 2, 16)
