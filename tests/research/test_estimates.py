"""Attribution patching, saliency and integrated gradients."""

import numpy as np
import pytest
from helpers import GPT2
from research_jobs import CLEAN, CORRUPT, RIGHT, WRONG
from tiny import IDS

import ember
from ember import research
from ember.experiments import ActivationStats, Add, Scale
from ember.research.jobs import saliency as token_scores

GOOD, BAD = [IDS[:7], IDS[8:15]], [[*IDS[:3], 5, *IDS[4:7]], [9, *IDS[9:15]]]
METRIC = research.logit_difference([3, 200], [9, 3])
STAGES = {"heads": "heads", "queries": "query", "keys": "key", "values": "value"}
STAGES |= {"neurons": "neurons", "residual": "before_layer", "attention": "after_attention"}
STAGES |= {"mlp": "after_mlp"}


@pytest.fixture(scope="module")
def exact(tiny_file):
    return ember.load(tiny_file("llama", "f32"))


@pytest.mark.parametrize("over", STAGES)
@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_an_estimate_is_the_slope_of_a_small_part_of_the_patch(exact, over, direction):
    background, site, step = Scale("1:heads", 2, heads=[1]), f"0:{STAGES[over]}", 0.01
    options = {"direction": direction, "experiment": background, "positions": [3, -1]}
    estimating = {"metric": METRIC, "rule": "exact", "verify": 0}
    sweep = research.attribution_patching(exact, GOOD, BAD, over, **estimating, **options)
    real = research.patch_sweep(exact, GOOD, BAD, over, metric=METRIC, layers=1, **options)
    np.testing.assert_allclose([sweep.clean, sweep.corrupt], [real.clean, real.corrupt], rtol=1e-6)
    base, donor = (BAD[0], GOOD[0]) if direction == "denoise" else (GOOD[0], BAD[0])
    delta = exact.run(donor, site)[site] - exact.run(base, site)[site]
    metric = research.logit_difference(3, 9)
    for column in (0, 1):
        where = {"positions": [3, 6][column]}
        if sweep.positions is None:
            where = {"positions": [3, 6], "neurons" if over == "neurons" else "heads": column}
        above, below = (
            metric(exact, base, [background, Add(site, sign * step * delta, axes="all", **where)])
            for sign in (1, -1)
        )
        change = sweep.values[0, 0, column] - metric(exact, base, background)
        assert change == pytest.approx((above - below) / (2 * step), rel=0.01, abs=3e-4)


@pytest.mark.parametrize(
    "metric", [METRIC, research.kl_divergence(), research.log_probability("xy")]
)
def test_verifying_runs_the_largest_estimates_exactly(model, metric):
    options = {"metric": metric, "layers": [1, 0]}
    sweep = research.attribution_patching(model, GOOD, BAD, rule="relp", verify=5, **options)
    real, checked = research.patch_sweep(model, GOOD, BAD, **options), sweep.verification
    estimated, changes = (
        (each.values - each.corrupt[:, None, None]).mean(0) for each in (sweep, real)
    )
    cells = tuple(zip(*((1 - layer, head) for layer, head in checked.cells), strict=True))
    assert np.abs(checked.estimated).tolist() == sorted(np.abs(estimated).ravel())[::-1][:5]
    np.testing.assert_array_equal(checked.estimated, estimated[cells])
    np.testing.assert_array_equal(checked.exact, changes[cells])
    assert checked.correlation == pytest.approx(np.corrcoef(checked.estimated, checked.exact)[0, 1])
    assert checked.same_sign == np.mean(checked.estimated * checked.exact > 0)


def test_verifying_leaves_an_observer_what_it_gathered(model):
    default, unverified = ActivationStats(), ActivationStats()
    research.attribution_patching(model, GOOD, BAD, metric=METRIC, experiment=default)
    research.attribution_patching(model, GOOD, BAD, metric=METRIC, experiment=unverified, verify=0)
    assert default.records == unverified.records != []


def test_what_has_no_slope_is_refused(model):
    for options, message in (
        ({"metric": lambda logits: 0.0}, "function of yours"),
        ({"metric": research.kl_divergence(), "direction": "noise"}, "no slope"),
        ({"metric": METRIC, "experiment": ember.hook("1:neurons", print)}, "through 'print'"),
    ):
        with pytest.raises(ember.EmberError, match=message):
            research.attribution_patching(model, GOOD, BAD, **options)


def test_saliency_is_the_slope_of_scaling_a_tokens_embedding(exact, tmp_path):
    metric = research.log_probability([5, 6])
    found = research.saliency(exact, GOOD[0], metric)
    for position, score in enumerate(found.scores):
        above, below = (
            metric(exact, GOOD[0], Scale("0:before_layer", 1 + step, positions=position))
            for step in (0.01, -0.01)
        )
        assert score == pytest.approx((above - below) / 0.02, abs=2e-3)
    gradient = exact.gradients(GOOD[0], metric, "0:before_layer")["0:before_layer"]
    norms = research.saliency(exact, GOOD[0], metric, "gradient_norm").scores
    np.testing.assert_allclose(norms, np.linalg.norm(gradient, axis=1), rtol=1e-5)
    assert len(found.plot(tmp_path / "bars.png").axes[0].patches) == 7


def test_integrated_gradients_add_up_to_the_change(exact):
    metric, background = research.log_probability([5, 6]), Scale("0:heads", 2, positions=-1)
    found = research.integrated_gradients(exact, GOOD[0], metric, BAD[0], 64, experiment=background)
    ends = [metric(exact, prompt, background) for prompt in (GOOD[0], BAD[0])]
    assert [found.value, found.baseline_value] == ends
    assert found.scores.sum() == pytest.approx(ends[0] - ends[1], abs=1e-3)
    assert np.flatnonzero(found.scores).tolist() == [3]


def test_integrated_gradients_are_never_returned_unless_they_add_up(exact, monkeypatch):
    metric, others = research.logit_difference(3, 9), IDS[20:27]
    with pytest.raises(ember.EmberError, match="need a baseline"):
        research.integrated_gradients(exact, GOOD[0], metric)
    with pytest.raises(ember.EmberError, match=r"with 1 step.* give more steps"):
        research.integrated_gradients(exact, GOOD[0], metric, others, 1)
    monkeypatch.setattr(token_scores, "_STEPS_TRIED", (1, 32, 64))
    found = research.integrated_gradients(exact, GOOD[0], metric, others)
    change = metric(exact, GOOD[0]) - metric(exact, others)
    assert (found.origin.settings["steps"], found.scores.sum()) == (32, pytest.approx(change, 0.02))


@pytest.fixture(scope="module")
def gpt2(real_file):
    return ember.load(real_file(GPT2, "f32"))


def changes(job, model, over, **options):
    metric = research.logit_difference(" Mary", " John")
    sweep = job(model, CLEAN[0], CORRUPT[0], over, metric=metric, **options)
    assert [*sweep.clean, *sweep.corrupt] == pytest.approx([3.3367, -3.2016], abs=2e-4)
    return sweep.values[0] - sweep.corrupt[0]


@pytest.mark.real
def test_gpt2s_heads_as_a_plain_pytorch_model_gives_them(gpt2):
    heads = (10, 8, 9, 8, 11, 7, 7), (7, 10, 9, 6, 10, 3, 9)
    real = changes(research.patch_sweep, gpt2, "heads")
    assert real[heads] == pytest.approx(
        [-2.3262, 1.2318, 1.0343, 0.9963, -0.9952, 0.725, 0.6841], abs=1e-3
    )
    for rule, expected, correlation in (
        ("exact", [-1.8693, 1.2765, 1.6033, 0.8387, -1.0011, 0.6932, 0.5752], 0.973),
        ("relp", [-1.9461, 1.3859, 1.6745, 0.8819, -1.0380, 0.7164, 0.6457], 0.945),
    ):
        found = changes(research.attribution_patching, gpt2, "heads", rule=rule, verify=0)
        assert found[heads] == pytest.approx(expected, abs=1e-3)
        assert np.corrcoef(found.ravel(), real.ravel())[0, 1] == pytest.approx(
            correlation, abs=1e-3
        )


@pytest.mark.real
@pytest.mark.parametrize(
    ("over", "correlations"),
    [("residual", [0.487, 0.903]), ("attention", [0.955, 0.919]), ("mlp", [-0.178, 0.970])],
)
def test_gpt2s_positions_where_the_plain_estimate_fails(gpt2, over, correlations):
    real = changes(research.patch_sweep, gpt2, over)
    options = {"rule": "exact", "verify": 0}, {}
    both = [changes(research.attribution_patching, gpt2, over, **each) for each in options]
    found = [np.corrcoef(each.ravel(), real.ravel())[0, 1] for each in both]
    assert found == pytest.approx(correlations, abs=1e-3)
    if over == "mlp":
        largest = [each[0, 10] for each in (real, *both)]
        assert largest == pytest.approx([4.9806, -0.3254, 2.0131], abs=1e-3)


@pytest.mark.real
def test_by_default_gpt2s_neurons_are_estimated_with_their_right_signs(gpt2):
    metric = research.logit_difference(" Mary", " John")
    sweep = research.attribution_patching(
        gpt2, CLEAN[0], CORRUPT[0], "neurons", metric=metric, layers=0
    )
    assert (len(sweep.verification.cells), sweep.verification.same_sign) == (10, 1)


@pytest.mark.real
def test_gpt2s_eight_prompts_and_integrated_gradients(gpt2):
    sweep = research.attribution_patching(
        gpt2, CLEAN, CORRUPT, metric=research.logit_difference(RIGHT, WRONG), verify=0
    )
    assert sweep.clean == pytest.approx(
        [3.337, 3.202, 2.709, 3.797, 1.72, 5.281, 2.601, 5.767], abs=1e-3
    )
    assert [sweep.clean.mean(), sweep.corrupt.mean()] == pytest.approx([3.5519, -3.5519], abs=1e-4)
    metric = research.logit_difference(" Mary", " John")
    totals = [
        research.integrated_gradients(gpt2, CLEAN[0], metric, CORRUPT[0], steps).scores.sum()
        for steps in (5, 32)
    ]
    assert totals == pytest.approx([5.9804, 6.5388], abs=1e-3)
