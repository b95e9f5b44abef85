import hashlib
import json

import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, rewrite, summary

import ember
from ember.experiments import ActivationStats, ZeroLayerOutput

FAMILIES = ["gpt2", "llama", "qwen2", "qwen3", "gemma3", "gemma4", "gptneox", "olmo2"]
FAMILIES += ["qwen3moe", "qwen35"]
STAGES = ["before_layer", "after_attention", "after_mlp", "after_layer"]


@pytest.mark.parametrize("name", FAMILIES)
def test_activation_stats(tiny_file, tmp_path, name):
    model, prompt = ember.load(tiny_file(name)), tiny.IDS[:5]
    done = model.complete(prompt, 3, experiment=ActivationStats(tmp_path / "stats.json"))
    assert done.tokens == model.complete(prompt, 3).tokens

    report = json.loads((tmp_path / "stats.json").read_text())
    records, n_layers = (
        iter(report.pop("records")),
        tiny.layout(name)["config"].get("num_hidden_layers", 2),
    )
    assert report == {
        "schema_version": 2,
        "experiment": "activation-stats",
        "observation_only": True,
        "model": {
            "family": name,
            "model_identifier": name,
            "architecture": name,
            "layer_count": n_layers,
            "hidden_size": tiny.layout(name)["config"].get("hidden_size", 96),
        },
        "generation": {
            "prompt_token_count": 5,
            "generated_token_count": 3,
            "decode_evaluations": 2,
        },
    }
    run = model.run(prompt + done.tokens, capture=model.sites, logits="all")
    order = [(layer, stage) for layer in range(n_layers) for stage in STAGES]
    for phase, start, end in (("prefill", 0, 5), ("decode", 5, 6), ("decode", 6, 7)):
        for layer, stage in [*order, (None, "before_logits"), (None, "after_logits")]:
            values = (
                run[stage][end - 1 : end] if layer is None else run[f"{layer}:{stage}"][start:end]
            )
            later = (values if start or layer is None else values[1:]).astype(np.float64)
            assert next(records) == ({} if layer is None else {"layer_index": layer}) | {
                "phase": phase,
                "stage": stage,
                "start_position": start,
                "input_token_count": end - start,
                "sequence_length": end,
                "shape": list(values.shape),
                "dtype": "f32",
                "l2_norm": pytest.approx(np.linalg.norm(values.astype(np.float64)), rel=1e-12),
                "abs_max": np.abs(values).max(),
                "fingerprint": summary(values)["fingerprint"],
                "sha256": hashlib.sha256(values.tobytes()).hexdigest(),
                "sequence": 0,
                "l2_norm_without_first": pytest.approx(np.linalg.norm(later), rel=1e-12),
                "abs_max_without_first": np.abs(later).max(),
            }
    assert not list(records)


def test_activation_stats_keeps_the_prompts_of_a_batch_apart(model):
    stats, prompts = ActivationStats(), [[1, 2, 3], tiny.IDS * 4, [4], [5, 6]]
    model.run_batch(prompts, experiment=stats)
    together = stats.records
    for i, prompt in enumerate(prompts):
        model.run(prompt, experiment=stats)
        assert len(stats.records) == 10
        assert [r | {"sequence": 0} for r in together if r["sequence"] == i] == stats.records


def test_activation_stats_stays_valid_json_when_values_are_not_finite(tiny_file, tmp_path):
    broken = {"blk.1.ffn_norm.weight": np.full(96, np.nan, np.float32)}
    model = ember.load(rewrite(tiny_file(), tmp_path / "m.gguf", tensors=broken))
    model.run([1], experiment=ActivationStats(tmp_path / "stats.json"))
    report = json.loads((tmp_path / "stats.json").read_text(), parse_constant=pytest.fail)
    assert [record["l2_norm"] is None for record in report["records"]] == [False] * 6 + [True] * 4


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("stage", ["attention", "mlp"])
def test_zeroing_a_branch_equals_zeroing_its_weights(tiny_file, tmp_path, name, stage):
    model = ember.load(tiny_file(name, "f32"))
    prefix = {"attention": "blk.1.attn_output.", "mlp": "blk.1.ffn_down"}[stage]
    tensors = model._parts.file.tensors.items()
    zeros = {key: np.zeros(t.shape, np.float32) for key, t in tensors if key.startswith(prefix)}
    without = ember.load(rewrite(model.path, tmp_path / "m.gguf", tensors=zeros))

    zero = ZeroLayerOutput(1, stage)
    done = model.complete(tiny.IDS, 4, logprobs=0, experiment=zero)
    assert done.logprobs.tolist() == without.complete(tiny.IDS, 4, logprobs=0).logprobs.tolist()
    assert done.logprobs.tolist() != model.complete(tiny.IDS, 4, logprobs=0).logprobs.tolist()
    assert zero.interventions == 4


@pytest.mark.parametrize("name", FAMILIES)
def test_zeroing_a_layer_empties_the_residual_stream(tiny_file, name):
    zero = ZeroLayerOutput("0:layer")
    for _ in range(2):
        run = ember.load(tiny_file(name)).run(tiny.IDS * 5, ["1:before_layer"], experiment=zero)
        assert_same_bits(run["1:before_layer"], np.zeros_like(run["1:before_layer"]))
        assert zero.interventions == 1


def test_a_long_runs_records_wait_on_disk(model, tmp_path, monkeypatch):
    held = ActivationStats()
    model.complete([1, 2], 30, experiment=held)
    monkeypatch.setattr("ember.formats.spool._HELD", 4)
    stats = ActivationStats(tmp_path / "stats.json")
    model.complete([1, 2], 30, experiment=stats, record=True)
    assert len(stats._waiting._held) < 4
    written = json.loads((tmp_path / "stats.json").read_text())["records"]
    assert written == stats.records == held.records
    assert len(written) == 300


def test_decode_steps_are_recorded_alike_alone_and_in_a_batch(model):
    alone, together = ActivationStats(), ActivationStats()
    model.complete([1, 2], 4, experiment=alone)
    model.complete_batch([[1, 2], [3]], 4, experiment=together)
    assert [record for record in together.records if not record["sequence"]] == alone.records
