import numpy as np
import pytest
import tiny
from helpers import log_softmax
from tiny import IDS

import ember
from ember.backends.cpu.backend import NativeSession
from ember.experiments import Edits, Replace, Zero
from ember.research import (
    ablation_sweep,
    kl_divergence,
    logit_difference,
    mean_ablation,
    patch_sweep,
)

BY_HEAD = {"heads": "heads", "queries": "query", "keys": "key", "values": "value"}
BY_POSITION = {"residual": "before_layer", "attention": "after_attention", "mlp": "after_mlp"}

STAGES = BY_HEAD | BY_POSITION
CLEAN = [IDS[:8], IDS[10:18]]
CORRUPT = [[*IDS[:3], 5, *IDS[4:8]], [*IDS[10:16], 7, IDS[17]]]
RIGHT, WRONG = [3, 200], [9, 3]
METRIC = logit_difference(RIGHT, WRONG)


def difference(model, prompt, pair, edits=None):
    [logits] = model.run(prompt, experiment=edits and Edits(edits)).logits
    return float(logits[RIGHT[pair]] - logits[WRONG[pair]])


def by_full_runs(model, over, targets, make_edits, shape):
    expected = np.full(shape, np.nan)
    for pair, layer, column in np.ndindex(shape):
        if (site := f"{layer}:{STAGES[over]}") in model.sites:
            if over in BY_HEAD and column >= model.run([1], [site])[site].shape[1]:
                continue
            where = {"heads" if over in BY_HEAD else "positions": [column]}
            edits = make_edits(pair, site, where)
            expected[pair, layer, column] = difference(model, targets[pair], pair, edits)
    return expected


def patches(model, donors):
    def make(pair, site, where):
        return [Replace(site, model.run(donors[pair], [site])[site], **where)]

    return make


@pytest.mark.parametrize("over", STAGES)
@pytest.mark.parametrize(
    "name", [n for n in tiny.CONFIGS if not n.startswith(("llama2", "llama3"))]
)
def test_a_sweep_has_the_bits_of_separate_runs(tiny_file, name, over):
    model = ember.load(tiny_file(name))
    sweep = patch_sweep(model, CLEAN, CORRUPT, over=over, metric=METRIC)
    expected = by_full_runs(model, over, CORRUPT, patches(model, CLEAN), sweep.values.shape)
    np.testing.assert_array_equal(sweep.values, expected)
    assert len(np.unique(expected[np.isfinite(expected)])) > 4
    assert sweep.clean.tolist() == [difference(model, p, i) for i, p in enumerate(CLEAN)]
    assert sweep.corrupt.tolist() == [difference(model, p, i) for i, p in enumerate(CORRUPT)]


@pytest.mark.parametrize("over", ["heads", "residual"])
def test_long_prompts_that_cross_pages_and_passes(tiny_file, over):
    model = ember.load(tiny_file("gemma4"))
    clean = [IDS + IDS[:5]] * 2
    corrupt = [[*clean[0][:at], 1, *clean[0][at + 1 :]] for at in (66, 17)]
    sweep = patch_sweep(model, clean, corrupt, over=over, metric=METRIC, direction="noise")
    expected = by_full_runs(model, over, clean, patches(model, corrupt), sweep.values.shape)
    np.testing.assert_array_equal(sweep.values, expected)


def test_recovered_runs_from_corrupt_to_clean(model):
    denoised, noised = (
        patch_sweep(model, CLEAN, CORRUPT, "residual", metric=METRIC, direction=direction)
        for direction in ("denoise", "noise")
    )
    assert denoised.recovered_by_prompt[0, 0].tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert noised.recovered_by_prompt[1, 0].tolist() == [1, 1, 1, 1, 1, 1, 0, 1]
    gaps = denoised.clean - denoised.corrupt
    assert denoised.recovered[0, 3] == pytest.approx(gaps[0] / gaps.sum())


@pytest.mark.parametrize("over", ["heads", "mlp"])
@pytest.mark.parametrize("ablation", ["zero", "mean", "position_mean"])
def test_ablation_has_the_bits_of_separate_runs(model, over, ablation):
    def make(pair, site, where):
        if ablation == "zero":
            return [Zero(site, **where)]
        return mean_ablation(model, CORRUPT, site, by_position=ablation != "mean", **where)

    others = None if ablation == "zero" else CORRUPT
    sweep = ablation_sweep(model, CLEAN, over, metric=METRIC, ablation=ablation, mean_of=others)
    expected = by_full_runs(model, over, CLEAN, make, sweep.values.shape)
    np.testing.assert_array_equal(sweep.values, expected)
    baseline = np.mean([difference(model, p, i) for i, p in enumerate(CLEAN)])
    np.testing.assert_allclose(sweep.change, expected.mean(0) - baseline, atol=1e-12)


def test_kl_and_functions(model):
    donor = model.run(CLEAN[0], ["1:heads"])
    edits = Edits(Replace("1:heads", donor["1:heads"], heads=[4]))
    [patched] = model.run(CORRUPT[0], experiment=edits).logits

    sweep = patch_sweep(model, CLEAN[0], CORRUPT[0], metric=kl_divergence())
    p, q = log_softmax(donor.logits[0]), log_softmax(patched)
    assert sweep.values[0, 1, 4] == pytest.approx((np.exp(p) * (p - q)).sum(), rel=1e-9)
    assert sweep.clean.tolist() == [0]

    sweep = patch_sweep(model, CLEAN, CORRUPT, metric=[np.max, np.min])
    assert sweep.values[0, 1, 4] == patched.max()
    assert sweep.corrupt[1] == model.run(CORRUPT[1]).logits.min()


def test_the_reference_backend_sweeps_too(tiny_file):
    native, reference = (
        patch_sweep(ember.load(tiny_file(), backend=backend), CLEAN, CORRUPT, metric=METRIC)
        for backend in ("native", "reference")
    )
    np.testing.assert_allclose(native.values, reference.values, atol=2e-3)


def test_only_what_an_edit_can_reach_is_run(model, monkeypatch):
    passes, begin = [], NativeSession.begin

    def watched(self, plan, request, rows):
        current = begin(self, plan, request, rows)
        layers = {op.layer for wave in current.schedule.waves for op, _ in wave}
        passes.append((len(rows.tokens), layers - {None}, plan.output.width))
        return current

    monkeypatch.setattr(NativeSession, "begin", watched)
    patch_sweep(model, CLEAN, CORRUPT, metric=METRIC)
    n_rows = 6 * (5 + 2)
    assert passes == [(16, {0, 1}, 32), (16, {0, 1}, 32), (n_rows, {0, 1}, 32), (n_rows, {1}, 32)]


def test_bad_sweeps(model):
    def refused(message, clean=CLEAN, corrupt=CORRUPT, **options):
        with pytest.raises(ember.EmberError, match=message):
            patch_sweep(model, clean, corrupt, **{"metric": METRIC} | options)

    refused(r"pair 1: .* 2 tokens, 'x' 'y', .* 3, 'x' 'y' 'z'", ["x", "xy"], ["y", "xyz"])
    refused("2 clean prompts, but 1", corrupt=CORRUPT[:1])
    refused("one length", ["x", "xy"], ["y", "yx"], over="mlp")
    refused(r"corrupt\[1\]: token id 999", corrupt=[CORRUPT[0], [999]])
    refused("at least one prompt", clean=[])
    refused("over must be", over="layers")
    refused("2 prompt.s., but 3 right answers", metric=logit_difference([1, 2, 3], 1))
    refused("must be one token", metric=logit_difference("xyz", 1))
    refused("one number", metric=lambda logits: logits)
    refused("a metric is", metric="kl")
