"""Cap, Add with relative, and ProjectOut with a fraction."""

import numpy as np
import pytest
import tiny
from helpers import assert_same_bits

import ember
from ember import EmberError, research
from ember.experiments import (
    Add,
    Cap,
    Edits,
    Knockout,
    PerPrompt,
    ProjectOut,
    Scale,
    ZeroLayerOutput,
)

IDS, SITE = tiny.IDS[:9], "0:after_layer"
METRIC = research.logit_difference(5, 9)


@pytest.fixture(scope="module")
def exact(tiny_file):
    return ember.load(tiny_file("llama", "f32"))


def direction_at(model, site, seed=0):
    return np.random.RandomState(seed).randn(model.site_shape(site)[-1]).astype(np.float32)


def middle(model, site, direction):
    """A ceiling that about half of the rows exceed, and that none is near."""
    along = np.sort((model.run(IDS, [site])[site] @ direction).ravel()) / np.linalg.norm(direction)
    half = len(along) // 3 + np.diff(along[len(along) // 3 : -len(along) // 3]).argmax()
    return float(along[half : half + 2].mean())


@pytest.mark.parametrize("site", [SITE, "1:heads", "0:neurons"])
def test_the_formulas(exact, site):
    d = direction_at(exact, site)
    h, u = exact.run(IDS, [site])[site], d.astype(np.float64) / np.linalg.norm(d)
    along, ceiling = (h @ u)[..., None], middle(exact, site, d)
    cases = [
        (Cap(site, d, ceiling), h - np.maximum(along - ceiling, 0) * u),
        (Add(site, d, relative=-0.3), h - 0.3 * np.linalg.norm(h, axis=-1, keepdims=True) * u),
        (ProjectOut(site, d, fraction=0.25), h - 0.25 * along * u),
        (ProjectOut(site, [d, 2 * d], subspace=True, fraction=2), h - 2 * along * u),
    ]
    for edit, expected in cases:
        found = exact.run(IDS, [site], experiment=edit)[site]
        np.testing.assert_allclose(found, expected, atol=1e-6 * np.abs(h).max())
    under = along[..., 0] < ceiling
    assert_same_bits(exact.run(IDS, [site], experiment=cases[0][0])[site][under], h[under])


def chains(model):
    d, other = direction_at(model, SITE), direction_at(model, SITE, 1)
    cap, push = Cap(SITE, d, middle(model, SITE, d)), Add(SITE, other, relative=0.7)
    heads = direction_at(model, "1:heads")
    return {
        "cap": cap,
        "add": push,
        "fraction": ProjectOut(SITE, d, fraction=0.6),
        "knockout": Knockout("*", slice(3, None), [1, 2]),
        "several at a site": [cap, push, Edits([Scale(SITE, 1.5), push]), push],
        "after a zeroing": [ZeroLayerOutput(0, "mlp"), Add("0:after_mlp", d, relative=1), push],
        "last rows only": Add("1:after_layer", d, relative=0.5),
        "chosen parts": Add("1:heads", heads, relative=2, heads=[0, 2], positions=slice(-2, None)),
        "per prompt": Add(SITE, other, relative=PerPrompt([0.7]), phase="decode"),
    }


@pytest.mark.parametrize(
    "name",
    [
        "cap",
        "add",
        "fraction",
        "knockout",
        "several at a site",
        "after a zeroing",
        "last rows only",
        "chosen parts",
        "per prompt",
    ],
)
def test_gradients_are_finite_differences(exact, name):
    edit, at = chains(exact)[name], "0:before_layer"
    metric = research.log_probability([[4, 8, 15]])
    gradient = exact.gradients(IDS, metric, [at], experiment=edit)[at]
    unedited = exact.gradients(IDS, metric, [at])[at]
    # Along the difference, a gradient that passed the edit unchanged is furthest off.
    step = (gradient - unedited) / np.linalg.norm(gradient - unedited)
    step += gradient / np.linalg.norm(gradient)
    size = 2e-3 * np.linalg.norm(exact.run(IDS, [at])[at][0])
    up, down = (
        metric(exact, IDS, [Add(at, sign * size * step, phase="prefill"), edit]) for sign in (1, -1)
    )
    assert (gradient * step).sum() == pytest.approx((up - down) / (2 * size), rel=3e-3)


def test_gradients_have_the_same_bits_in_a_batch(exact):
    edit, prompts = chains(exact)["several at a site"], [IDS, IDS[2:], tiny.IDS[20:50]]
    found = exact.gradients_batch(prompts, METRIC, ["0:heads"], experiment=edit)
    for own, ids in zip(found, prompts, strict=True):
        alone = exact.gradients(ids, METRIC, ["0:heads"], experiment=edit)
        assert_same_bits(own["0:heads"], alone["0:heads"])


def test_direct_attribution_sees_the_edits_as_their_linear_twins(exact):
    d, site = direction_at(exact, SITE), SITE
    h, u = exact.run(IDS, [site])[site], d / np.linalg.norm(d)
    low = float((h @ u).min()) - 1
    twins = [
        (Cap(site, d, low), [ProjectOut(site, d), Add(site, low * u)]),
        (Cap(site, d, 1e6), None),
        (Add(site, d, relative=0.5), Add(site, 0.5 * np.linalg.norm(h, axis=1)[:, None] * u)),
    ]
    for edit, twin in twins:
        ours, theirs = (research.direct_attribution(exact, [IDS], METRIC, x) for x in (edit, twin))
        assert ours.total[0] == pytest.approx(METRIC(exact, IDS, edit), abs=1e-4)
        for name in ("embedding", "heads", "mlps", "edits"):
            np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4)


def test_attribution_patching_passes_a_cap_as_its_linear_twin(exact):
    d = direction_at(exact, SITE)
    twin = [ProjectOut(SITE, d), Add(SITE, -50 * d / np.linalg.norm(d))]
    ours, theirs = (
        research.attribution_patching(exact, IDS, IDS[::-1], metric=METRIC, experiment=x, verify=2)
        for x in (Cap(SITE, d, -50), twin)
    )
    np.testing.assert_allclose(ours.change, theirs.change, atol=1e-3 * np.abs(theirs.change).max())


def test_they_are_swept_and_replayed(exact, tmp_path):
    variants = [x for name, x in chains(exact).items() if name != "per prompt"]
    swept = research.sweep(exact, [IDS, IDS[1:]], variants, METRIC)
    assert swept.values[1].tolist() == [METRIC(exact, IDS[1:], each) for each in variants]
    swept.save(tmp_path / "sweep.json")
    assert research.replay(tmp_path / "sweep.json").ok
    done = exact.complete(IDS, 3, experiment=variants[:4], record=True)
    assert research.replay(done.manifest).ok


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Cap(SITE, [0, 0], 1), "needs a direction"),
        (lambda: Cap(SITE, [1, 0], float("nan")), "ceiling must be a finite"),
        (lambda: Cap(SITE, np.eye(2), 1), "one direction"),
        (lambda: Cap("0:scores", [1, 0], 1), "one width"),
        (lambda: Add(SITE, 1.0, relative=0.1), "needs a direction"),
        (lambda: Add(SITE, [1, 0], relative=True), "finite number"),
        (lambda: ProjectOut(SITE, [1, 0], fraction="half"), "finite number"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(EmberError, match=message):
        make()
