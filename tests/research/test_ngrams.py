"""Edits and jobs on models whose tokens enter a second time, as in a table of n-grams."""

import gguf
import numpy as np
import pytest
from helpers import rewrite
from tiny import IDS

import ember
from ember import research
from ember.experiments import Noise, Patch


@pytest.fixture(scope="module")
def model(tiny_file):
    return ember.load(tiny_file("qwen4_exp"))


def test_an_edit_that_hides_a_token_only_in_its_embedding_is_refused(model):
    other = model.run([3, 4], ["0:before_layer"])
    for edit in (Patch("0:before_layer", other, positions=1), Noise("*:before_layer", 1)):
        with pytest.raises(ember.EmberError, match="Edit 1:ngrams too"):
            model.run([3, 5], experiment=edit)


def test_saliency_gives_each_token_its_share_of_the_ngrams(model):
    """IDS[20] is the EOS. The heads of bigrams come first, and then those of trigrams."""
    ids, sites, metric = IDS[18:23], ["0:before_layer", "1:ngrams"], research.logit_difference(3, 7)
    found = model.gradients(ids, metric, at=sites, capture=sites)
    own, grams = (found[at] * found.activations[at] for at in sites)
    expected, grams = own.sum(axis=(1, 2)), grams.reshape(5, 2, -1).sum(axis=2)
    for order, firsts in enumerate([(0, 0, 1, 2, 3), (0, 0, 0, 2, 2)]):
        for at, first in enumerate(firsts):
            expected[first : at + 1] += grams[at, order] / (at + 1 - first)
    np.testing.assert_allclose(research.saliency(model, ids, metric).scores, expected, atol=1e-4)


def test_integrated_gradients_reach_the_baseline_even_in_an_answers_ngrams(model, tmp_path):
    """Every token uses all the experts, so that none swaps."""
    model = ember.load(rewrite(model.path, tmp_path / "m.gguf", {"qwen4exp.expert_used_count": 5}))
    ids, base, metric = [3, 4, 5, 6], [3, 9, 5, 8], research.log_probability([[4, 5, 6]])
    found = research.integrated_gradients(model, ids, metric, base)
    assert found.baseline_value == metric(model, base)
    assert (found.scores == 0).tolist() == [True, False, True, False]


def test_a_sweep_of_the_embeddings_changes_a_positions_ngrams_too(model):
    clean, corrupt, metric = [3, 4, 5, 6], [3, 4, 5, 8], research.logit_difference(3, 7)
    where = {"over": "residual", "metric": metric, "layers": [0, 1], "positions": [-1]}
    swept = research.patch_sweep(model, clean, corrupt, **where)
    assert swept.values[0, 0] == metric(model, clean) != swept.values[0, 1]
    means = research.ablation_sweep(model, [clean, corrupt], ablation="position_mean", **where)
    assert means.values[0, 0] == means.values[1, 0]
    edits = research.mean_ablation(model, [clean, corrupt], "0:before_layer", positions=-1)
    assert metric(model, clean, edits) == metric(model, corrupt, edits)
    sites = ["0:before_layer", "1:ngrams"]
    found, donor = model.gradients(corrupt, metric, sites, capture=sites), model.run(clean, sites)
    change = sum(((donor[at] - found.activations[at]) * found[at]).sum() for at in sites)
    estimate = research.attribution_patching(model, clean, corrupt, rule="exact", verify=0, **where)
    assert estimate.values[0, 0, 0] == pytest.approx(found.value + change, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "blamed"),
    [
        ("per_layer_token_embd", ["n-gram table"]),
        (
            "blk.1.ple_value",
            [f"layer 1 {x}attention, or n-gram branch" for x in ("", "gates after ")],
        ),
        ("blk.0.hc_attn_inject", ["layer 0 gates after attention"]),
    ],
)
def test_a_comparison_blames_the_part_that_differs(model, tmp_path, name, blamed):
    [tensor] = (x for x in gguf.GGUFReader(model.path).tensors if x.name == f"{name}.weight")
    turned = {tensor.name: (tensor.data[::-1].copy(), tensor.tensor_type)}
    other = ember.load(rewrite(model.path, tmp_path / "m.gguf", {}, turned))
    parts = research.compare(model, other, IDS[:4], [], attribute=True).parts
    assert sorted(each.part for each in parts if each.own_error) == blamed


def test_gemma_4s_tokens_are_scored_with_their_per_layer_inputs(tiny_file):
    model, metric = ember.load(tiny_file("gemma4", "f32")), research.log_probability([[4, 5]])
    ids, base = [3, 4, 5, 6], [3, 9, 5, 8]
    found = research.integrated_gradients(model, ids, metric, base)
    assert found.baseline_value == metric(model, base)
    assert found.scores.sum() == pytest.approx(metric(model, ids) - metric(model, base), abs=0.02)
    sites = model.expand_sites(["0:before_layer", "*:per_layer_input"])
    own = model.gradients(ids, metric, sites, capture=sites)
    expected = sum((own[at] * own.activations[at]).sum(axis=1) for at in sites)
    np.testing.assert_allclose(research.saliency(model, ids, metric).scores, expected, atol=1e-4)
