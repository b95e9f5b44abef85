"""Reading, forcing and ablating the routing of a mixture of experts, and its files."""

import gguf
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, rewrite
from sae_cases import random_tensors, write_sae

import ember
from ember import research
from ember.experiments import Patch, Replace, Zero

IDS = tiny.IDS[:21]
METRIC = research.logit_difference(3, 5)
TRANSCODER = {
    "architecture": "transcoder",
    "hook": "blocks.0.hook_mlp_in",
    "hook_name_out": "blocks.0.hook_mlp_out",
    "hf_hook_name": "model.layers.0.pre_feedforward_layernorm.output",
}


@pytest.fixture(scope="module")
def model(tiny_file):
    """7 experts, of which a token uses 3."""
    return ember.load(tiny_file("qwen3moe"))


def by_hand(model, x, weights):
    """Layer 0's experts, from the dequantized weights."""
    gate, up, down = (model.weights[f"blk.0.ffn_{m}_exps.weight"] for m in ("gate", "up", "down"))
    gate, up = (np.einsum("enh,rh->ren", m, x.astype(np.float64)) for m in (gate, up))
    return np.einsum("re,ehn,ren->rh", weights, down, gate / (1 + np.exp(-gate)) * up)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_any_number_of_experts_can_be_forced_in_each_row(model, backend):
    model = ember.load(model.path, backend=backend)
    forced = (
        np.float32(np.arange(7) < np.arange(len(IDS))[:, None] % 8) * np.float32([1, -2] * 4)[:7]
    )
    sites, edit = ["0:mlp_input", "0:after_mlp"], Replace("0:expert_weights", forced)
    run = model.run(IDS, sites, experiment=edit)
    np.testing.assert_allclose(run[sites[1]], by_hand(model, run[sites[0]], forced), atol=2e-3)
    assert not run["0:after_mlp"][::8].any()


def test_forced_routing_has_the_same_bits_in_decode_and_for_one_row_of_logits(model):
    everyone = Replace("*:expert_weights", 1 / 7)
    expected = model.run(IDS, logits="all", experiment=everyone).logits
    assert_same_bits(model.run(IDS, experiment=everyone).logits, expected[-1:])
    context = model.context()
    steps = [context.decode([token], experiment=everyone) for token in IDS]
    assert_same_bits(np.concatenate(steps), expected)


def test_banning_an_expert_reroutes_and_zeroing_it_does_not(model):
    site = "0:expert_weights"
    plain = model.run(IDS, [site])[site]
    assert ((plain > 0).sum(axis=1) == 3).all()
    assert plain[:, 2].any()

    zeroed = model.run(IDS, [site], experiment=Zero(site, neurons=[2]))[site]
    assert_same_bits(zeroed, plain * np.float32(np.arange(7) != 2))
    banned = model.run(IDS, [site], experiment=Replace("0:router", -np.inf, neurons=[2]))[site]
    assert not banned[:, 2].any()
    assert ((banned > 0).sum(axis=1) == 3).all()
    np.testing.assert_allclose(banned.sum(axis=1), 1, rtol=1e-6)


def test_patching_either_site_takes_the_other_runs_routing(model):
    other = model.run(IDS[::-1], ["*:router", "*:expert_weights"])
    first, second = (
        model.run(IDS, experiment=Patch(site, other)).logits
        for site in ("*:router", "*:expert_weights")
    )
    assert_same_bits(first, second)
    assert (first != model.run(IDS).logits).any()


def test_a_gradient_under_forced_routing_is_the_slope_of_the_metric(tiny_file):
    model = ember.load(tiny_file("qwen3moe", "f32"))
    forced = np.random.default_rng(0).random((len(IDS), 7), np.float32) / 4
    forced[:, 4] = 0  # An expert that does not run has a gradient too.
    everyone, step = Replace("1:expert_weights", 1 / 7), np.float32(np.arange(7) == 4) / 256

    def metric(weights):
        run = model.run(IDS, experiment=[Replace("0:expert_weights", weights), everyone])
        return run.logits[0, 3] - run.logits[0, 5]

    edits = [Replace("0:expert_weights", forced), everyone]
    found = model.gradients(IDS, METRIC, ["0:expert_weights"], experiment=edits)
    slope = (metric(forced + step) - metric(forced - step)) * 128
    assert found["0:expert_weights"][:, 4].sum() == pytest.approx(slope, rel=1e-2)


def test_asking_for_the_weights_gradient_changes_no_other(model):
    alone, beside = (
        model.gradients(IDS, METRIC, ["0:before_layer", *more])["0:before_layer"]
        for more in ([], ["*:expert_weights"])
    )
    assert_same_bits(alone, beside)


def test_a_sweep_over_experts_has_the_bits_of_separate_runs(model):
    found = research.ablation_sweep(model, IDS, over="experts", metric=METRIC).values
    for layer, expert in np.ndindex(2, 7):
        zero = Zero(f"{layer}:expert_weights", neurons=[expert])
        [logits] = model.run(IDS, experiment=zero).logits
        assert found[0, layer, expert] == logits[3] - logits[5]


@pytest.mark.parametrize("site", ["0:neurons", "*:pre_activation"])
def test_the_experts_have_no_site_of_neurons(model, site):
    with pytest.raises(ember.EmberError, match="each token uses other experts' neurons"):
        model.run(IDS, [site])
    with pytest.raises(ember.EmberError, match="each token uses other experts' neurons"):
        research.ablation_sweep(model, IDS, over="neurons", metric=METRIC)


def test_a_dense_model_says_that_it_has_no_experts(tiny_file):
    with pytest.raises(ember.EmberError, match="not a mixture of experts"):
        research.ablation_sweep(ember.load(tiny_file()), IDS, over="experts", metric=METRIC)


def test_a_comparison_can_pass_over_near_ties_but_not_a_wrong_router(model, tmp_path):
    name = "blk.0.ffn_gate_inp.weight"
    tied = np.repeat(model.weights[name][:1], 7, axis=0)
    first, second, wrong = (
        ember.load(rewrite(model.path, tmp_path / f"{i}.gguf", tensors={name: router}))
        for i, router in enumerate(
            [tied, tied * np.float32(1 + 1e-4 * np.arange(7))[:, None], model.weights[name]]
        )
    )
    assert research.compare(first, second, IDS).mean_kl > 1e-3
    held = research.compare(first, second, IDS, ["0:router"], same_routing=True)
    assert held.mean_kl == 0
    assert 1e-4 < held.sites[0].relative_error < 1e-3
    assert research.compare(first, wrong, IDS, same_routing=True).mean_kl > 1e-3


def test_a_transcoder_can_stand_in_for_the_experts(model, tmp_path):
    sae = research.SAE.load(write_sae(tmp_path, random_tensors(96), **TRANSCODER))
    spliced = model.splice(sae)
    assert_same_bits(spliced.run(IDS).logits, model.run(IDS).logits)
    routing = [
        each.run(IDS, ["1:router"], experiment=edit)["1:router"]
        for each, edit in ((spliced, Zero("0:features")), (model, None))
    ]
    assert (routing[0] != routing[1]).any()


def test_a_transcoder_that_needs_the_mlps_own_norm_is_refused_in_gemma_4(tiny_file, tmp_path):
    sae = research.SAE.load(write_sae(tmp_path, random_tensors(42), **TRANSCODER))
    with pytest.raises(ember.EmberError, match="0:mlp_input is before them"):
        ember.load(tiny_file("gemma4_moe")).splice(sae)


def test_a_trace_names_the_steps_and_counts_the_chosen_experts(model):
    trace = ember.Trace()
    assert_same_bits(model.run(IDS, trace=trace).logits, model.run(IDS).logits)
    flops = {e["name"]: e["estimated_flops"] for e in trace.events if e["layer"] == 0}
    assert flops["router"] == 2 * len(IDS) * 96 * 7
    assert flops["expert_down_proj"] == 2 * len(IDS) * 3 * 96 * 32


def test_gate_and_up_may_be_one_tensor(model, tmp_path):
    stored, changes = {t.name: t for t in gguf.GGUFReader(model.path).tensors}, {}
    for layer in range(2):
        gate, up = (stored[f"blk.{layer}.ffn_{part}_exps.weight"] for part in ("gate", "up"))
        fused = np.concatenate([gate.data, up.data], axis=1), gate.tensor_type
        changes |= {gate.name: None, up.name: None, f"blk.{layer}.ffn_gate_up_exps.weight": fused}
    fused = ember.load(rewrite(model.path, tmp_path / "m.gguf", tensors=changes))
    for job in (
        lambda each: each.run(IDS, logits="all").logits,
        lambda each: each.gradients(IDS, METRIC, ["0:before_layer"])["0:before_layer"],
    ):
        assert_same_bits(job(fused), job(model))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("expert_used_count", 8, "is 8, of only 7 experts"),
        ("expert_used_count", None, "expert_used_count is missing"),
        ("expert_count", 6, r"ffn_gate_inp.weight' has shape \(7, 96\)"),
        ("expert_count", 1 << 20, "the limit is 4096"),
        ("expert_feed_forward_length", 64, "ffn_gate_exps.weight' has shape"),
    ],
)
def test_wrong_keys_are_named(model, tmp_path, key, value, cause):
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(rewrite(model.path, tmp_path / "m.gguf", {f"qwen3moe.{key}": value}))


def test_a_gpt_oss_file_that_is_silent_on_yarns_ramp_does_not_round_it(tiny_file, tmp_path):
    path, key = tiny_file("gpt_oss", "f32"), "gpt-oss.rope.scaling.yarn_truncate"
    silent, rounded = (
        ember.load(rewrite(path, tmp_path / f"{value}.gguf", {key: value})).run(IDS).logits
        for value in (None, True)
    )
    assert_same_bits(silent, ember.load(path).run(IDS).logits)
    assert (silent != rounded).any()


def test_a_key_that_would_change_the_routing_is_not_passed_over(model, tmp_path):
    path = rewrite(model.path, tmp_path / "m.gguf", {"qwen3moe.expert_weights_scale": 2.5})
    with pytest.raises(ember.EmberError, match=r"expert_weights_scale is 2\.5"):
        ember.load(path)
