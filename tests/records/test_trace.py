import json
from itertools import pairwise

import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, summary

import ember
from ember.experiments import ZeroLayerOutput

KINDS = {"Embedding", "RmsNorm", "MatMul", "MatMulQ8_0", "RoPE", "AttentionScore", "Silu"}
KINDS |= {"Elemul", "ResidualAdd", "Other"}
FIELDS = {"name", "layer", "op_kind", "phase", "token_index", "duration_ns", "input_shape"}
FIELDS |= {"output_shape", "input_bytes", "output_bytes", "estimated_flops"}


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3", "gemma3", "gemma4"])
def test_tracing_changes_no_bit_and_sees_the_real_values(tiny_file, name, backend):
    model, trace = ember.load(tiny_file(name), backend=backend), ember.Trace(values=True)
    plain = model.run(tiny.IDS, model.sites)
    traced = model.run(tiny.IDS, model.sites, trace=trace)
    for site in model.sites:
        assert_same_bits(traced[site], plain[site])
    events = {(event["layer"], event["name"]): event for event in trace.events}
    for op, stage in (("attn_residual_add", "mid_layer"), ("attention_mix", "heads")):
        assert events[1, op]["output_fingerprint"] == summary(plain[f"1:{stage}"])["fingerprint"]
        assert events[1, op]["output_abs_max"] == np.abs(plain[f"1:{stage}"]).max()
        later = np.linalg.norm(plain[f"1:{stage}"][1:].astype(np.float64))
        assert events[1, op]["output_l2_norm_without_first"] == pytest.approx(later, rel=1e-6)

    trace = ember.Trace()
    assert model.complete([5, 6], 2, trace=trace).tokens == model.complete([5, 6], 2).tokens
    assert {event["phase"] for event in trace.events} == {"prefill", "decode"}
    assert all(event.keys() >= FIELDS and event["op_kind"] in KINDS for event in trace.events)
    assert not any("output_l2_norm" in event for event in trace.events)


def test_llama_has_the_names_of_ember_0_1(model):
    trace = ember.Trace()
    model.complete([5, 6, 7], 2, trace=trace)
    decode = [event for event in trace.events if event["phase"] == "decode"]
    layer = ["attn_rms_norm", "q_proj", "k_proj", "v_proj", "rope_q", "rope_k", "kv_cache_store"]
    layer += ["attention_score", "o_proj", "attn_residual_add", "mlp_rms_norm", "gate_proj"]
    layer += ["up_proj", "silu", "elemul", "down_proj", "mlp_residual_add"]
    outside = 2**64 - 1
    assert [(event["layer"], event["name"]) for event in decode] == [
        *[(outside, "embedding"), (outside, "rope_angles")],
        *[(i, name) for i in range(2) for name in layer],
        *[(outside, "final_norm"), (outside, "lm_head")],
    ]
    assert {event["token_index"] for event in decode} == {3}
    assert decode[9]["estimated_flops"] == 4 * 96 * 4  # Two products, over four keys.

    first, last = (e for e in trace.events if (e["phase"], e["name"]) == ("prefill", "up_proj"))
    assert (first["op_kind"], first["input_shape"], first["output_shape"]) == (
        "MatMulQ8_0",
        [3, 96],
        [3, 160],
    )
    assert (first["input_bytes"], first["output_bytes"]) == (3 * 96 * 4, 3 * 160 * 4)
    assert first["estimated_flops"] == 2 * 3 * 96 * 160
    assert (last["token_index"], last["output_shape"]) == (2, [1, 160])  # Only what really ran.


def test_the_files_and_the_profile_say_that_an_experiment_was_active(model, tmp_path):
    trace = ember.Trace(values=True)
    model.complete([5, 6], 2, experiment=ZeroLayerOutput("0:mlp"), trace=trace)
    trace.save(tmp_path / "ops.json")
    trace.save_chrome(tmp_path / "chrome.json")
    events = json.loads((tmp_path / "ops.json").read_text())
    assert {event["experiment"] for event in events} == {"zero-layer-output"}
    assert [e["output_abs_max"] for e in events if e["name"] == "hook_after_mlp"] == [0, 0]
    assert "zero-layer-output active" in trace.profile().splitlines()[0]

    title, *slices = json.loads((tmp_path / "chrome.json").read_text())["traceEvents"]
    assert "zero-layer-output" in title["args"]["name"]
    assert [(s["ph"], s["name"]) for s in slices] == [("X", event["name"]) for event in events]
    # Viewers drop slices of one thread that overlap.
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(slices))
