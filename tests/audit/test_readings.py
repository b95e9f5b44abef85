"""An older record keeps its meaning, and that meaning reaches nothing else."""

import json
from pathlib import Path

import pytest
from helpers import rewrite
from result_cases import CASES, CLEAN, OTHERS

import ember
from ember import EmberError, research
from ember.research import compare_results, load_result, replay

PINNED = Path(__file__).parents[1] / "pinned"


@pytest.fixture(autouse=True)
def beside_the_models(monkeypatch):
    monkeypatch.chdir(PINNED)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """0.5.0 ignored this key, and so ran the file as it ran llama.gguf."""
    path = tmp_path_factory.mktemp("windowed") / "m.gguf"
    return ember.load(rewrite(PINNED / "llama.gguf", path, {"llama.attention.sliding_window": 2}))


def test_a_loaded_model_is_read_as_the_record_read_it_and_stays_as_it_is(windowed):
    today = windowed.run(CLEAN[0]).logits.tobytes()
    assert today != ember.load("llama.gguf").run(CLEAN[0]).logits.tobytes()
    assert replay("llama.json", windowed).causes == []
    assert replay("llama-lora.json", windowed.with_adapter("lora", 0.7)).causes == []
    assert windowed.run(CLEAN[0]).logits.tobytes() == today
    assert replay(windowed.score(CLEAN[0])).ok


def test_a_comparison_is_under_the_saved_results_reading(windowed, tmp_path):
    found = compare_results("results/features.json", windowed.with_adapter("lora", 0.7))
    assert found.largest_difference == 0
    found.other_result.save(tmp_path / "other.json")
    assert replay(tmp_path / "other.json").causes == []


def test_a_model_that_a_hook_runs_during_an_old_replay_keeps_todays_reading(windowed):
    other = ember.load(windowed.path)
    hook = ember.hook("0:key", lambda *_: other.score([5, 6]) and None, observation_only=True)
    replay("llama.json", experiment=hook)
    assert replay(other.score(CLEAN[0])).ok


def test_an_old_result_is_saved_again_with_its_reading(tmp_path, monkeypatch):
    loaded = load_result("first-reading/integrated-from-zeros.json")
    monkeypatch.chdir(tmp_path)
    loaded.save("again.json")
    assert replay("again.json").causes == []


def test_an_old_circuit_runs_on_other_pairs_and_is_saved(tmp_path):
    circuit = load_result("results/circuit.json", ember.load("gpt2.gguf"))
    circuit.on(OTHERS[:1], OTHERS[1:], metric=research.loss()).save(tmp_path / "held-out.json")
    assert replay(tmp_path / "held-out.json").causes == []


def test_an_old_result_is_compared_with_a_new_one():
    new = CASES["patch"](ember.load("gpt2.gguf"))
    assert compare_results("results/patch.json", new).largest_difference == 0


@pytest.mark.parametrize("bos", [True, None])
def test_a_replay_has_the_recorded_rule_for_the_bos(bos):
    model, other = (ember.load("llama.gguf", bos=each) for each in (bos, None if bos else True))
    manifest = model.run("the rain", record=True).manifest
    assert (manifest.data["result"]["prompt_token_ids"][0] == 269) == bool(bos)
    assert replay(manifest).causes == replay(manifest, other).causes == []
    scores = research.head_scores(model, 3, samples=1)
    assert compare_results(scores, other).largest_difference == 0


def test_a_newer_reading_is_refused():
    document = json.loads(Path("llama.json").read_text())
    document["runtime"]["reading_version"] = 3
    with pytest.raises(EmberError, match=r"reading_version is 3.*upgrade ember"):
        replay(ember.Manifest(document))
