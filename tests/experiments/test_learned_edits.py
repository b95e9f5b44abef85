"""Interchange, LowRank and masks against their formulas, and every array's gradient."""

import numpy as np
import pytest
import tiny
from helpers import assert_same_bits

import ember
from ember import EmberError, research
from ember.experiments import (
    Add,
    Cap,
    Interchange,
    LowRank,
    Patch,
    PerPrompt,
    ProjectOut,
    Replace,
    Scale,
    Zero,
)
from ember.experiments.learning import Slopes, arrays_of, described, rebuilt_edits, with_arrays

IDS, OTHER, SITE = tiny.IDS[:7], tiny.IDS[7:14], "0:after_layer"


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def basis_of(rank, width=96):
    return np.linalg.qr(noise(width, rank))[0].T


def before_and_after(model, edit, site=SITE):
    return (model.run(IDS, site, experiment=each)[site] for each in (None, edit))


@pytest.fixture(scope="module")
def source(model):
    return model.run(OTHER, model.sites, "all")


def test_an_interchange_swaps_the_span_of_any_rows(model, source):
    rows = noise(3, 96)
    h, found = before_and_after(model, edit := Interchange(SITE, rows, source, positions=[2, -1]))
    expected = h + (source[SITE] - h) @ np.linalg.pinv(rows) @ rows
    np.testing.assert_allclose(found[[2, 6]], expected[[2, 6]], 0, 1e-5)
    assert_same_bits(found[[0, 1, 3, 4, 5]], h[[0, 1, 3, 4, 5]])
    np.testing.assert_allclose(edit.basis @ edit.basis.T, np.eye(3), 0, 1e-6)


def test_a_full_rank_interchange_is_a_patch(model, source):
    where = {"heads": [4, 1], "positions": slice(2, None)}
    edits = (
        Interchange("1:heads", basis_of(32, 32), source, **where),
        Patch("1:heads", source, **where),
    )
    found, expected = (model.run(IDS, experiment=edit).logits for edit in edits)
    np.testing.assert_allclose(found, expected, 0, 1e-4)


def test_each_prompt_has_its_own_source_and_its_bits_alone(model, source):
    runs, prompts = [source, model.run(IDS, SITE)], [IDS, OTHER[:4]]
    edit = Interchange(SITE, basis_of(2), runs, positions=-1)
    for prompt, run, found in zip(
        prompts, runs, model.run_batch(prompts, experiment=edit), strict=True
    ):
        alone = model.run(prompt, experiment=Interchange(SITE, edit.basis, run, positions=-1))
        assert_same_bits(found.logits, alone.logits)


def test_low_rank_sets_the_coordinates(model):
    basis, weight, bias = basis_of(2), noise(2, 96) / 9, [0.5, -2]
    h, found = before_and_after(model, LowRank(SITE, basis, weight, bias))
    np.testing.assert_allclose(found, h + (h @ weight.T + bias - h @ basis.T) @ basis, 0, 1e-5)
    assert_same_bits(*before_and_after(model, LowRank(SITE, noise(4, 96))))


def test_masks(model, source):
    mask = np.float32([0, 1, 0.5, 2, 1, -1])
    h, found = before_and_after(model, Scale("0:heads", mask), "0:heads")
    assert_same_bits(found, h * mask[:, None])
    for listed in (mask, mask[[3, 0]], mask[[3, 0], None]):
        _, found = before_and_after(model, Scale("0:heads", listed, heads=[3, 0]), "0:heads")
        assert_same_bits(found, h * np.float32([0, 1, 1, 2, 1, 1])[:, None])
    _, found = before_and_after(model, Patch("0:heads", source, keep=mask), "0:heads")
    assert_same_bits(found, mask[:, None] * h + (1 - mask[:, None]) * source["0:heads"])
    h, found = before_and_after(model, Scale("0:neurons", noise(160)), "0:neurons")
    assert_same_bits(found, h * np.float32(noise(160)))


def test_a_manifest_replays_them(model, source, tmp_path):
    edits = [Interchange(SITE, noise(96), source), LowRank("1:heads", noise(2, 96))]
    edits += [Scale("0:heads", noise(6)), Patch("1:neurons", source, keep=noise(160))]
    model.run(IDS, experiment=edits, record=True).manifest.save(tmp_path / "m.json")
    assert research.replay(tmp_path / "m.json", model).ok


LEARNED = {
    "add": lambda s: [Add(SITE, noise(96) / 9)],
    "add by position": lambda s: [Add(SITE, noise(2, 3), positions=[-1, 2], neurons=[9, 4, 7])],
    "add of all heads": lambda s: [Add("*:heads", noise(6, 16) / 9, heads=[4, 1], axes="all")],
    "add to scores": lambda s: [Add("1:scores", noise(6, 5))],
    "relative": lambda s: [Add(SITE, noise(96), relative=0.4)],
    "replace": lambda s: [Replace("0:after_mlp", noise(96) / 9, at_first=noise(96) / 7)],
    "project": lambda s: [ProjectOut("0:heads", noise(16), fraction=0.7)],
    "project a span": lambda s: [ProjectOut(SITE, basis_of(3), subspace=True)],
    "cap": lambda s: [Cap(SITE, noise(96), -0.2)],
    "factor": lambda s: [Scale("0:after_mlp", [0.7], positions=slice(3, None))],
    "mask": lambda s: [Scale("*:heads", 1 + noise(6) / 4), Scale("1:scores", 1 + noise(6) / 4)],
    "patch": lambda s: [Patch("0:neurons", s, keep=noise(160) / 2)],
    "interchange": lambda s: [Interchange(SITE, basis_of(2), s, positions=[3, -1])],
    "low rank": lambda s: [LowRank(SITE, basis_of(2), noise(2, 96) / 9, [1, 2])],
    "one site": lambda s: [
        Scale(SITE, 1 + noise(96) / 4),
        Zero(SITE, neurons=range(9)),
        LowRank(SITE, basis_of(1), noise(1, 96) / 9),
        Add(SITE, noise(96) / 9, phase="decode"),
    ],
}


@pytest.mark.parametrize("case", LEARNED)
def test_the_gradient_of_every_array_against_differences(tiny_file, case):
    model, metric = ember.load(tiny_file("llama", "f32")), research.log_probability([5, 6, 7])
    edits, slopes = LEARNED[case](model.run(OTHER, model.sites)), Slopes()
    watched = [slopes.watching(*each) for each in enumerate(edits)]
    at_start = model.gradients(IDS, metric, "0:before_layer", experiment=watched)["0:before_layer"]

    def slope(moved):
        return (moved(4e-3) - moved(-4e-3)) / 8e-3

    for key, (_, values, *_) in arrays_of(edits).items():
        direction = noise(*values.shape, 1)[..., 0]
        direction = direction / np.sqrt((direction**2).sum())

        def under(step, key=key, values=values, direction=direction):
            return metric(
                model, IDS, with_arrays(edits, {key: np.float32(values + step * direction)[...]})
            )

        found = slopes.sums[0][key]
        assert found.shape == values.shape
        size = np.sqrt((found**2).sum())
        assert (found * direction).sum() == pytest.approx(slope(under), abs=2e-3 * size + 5e-4), key
    direction = noise(7, 96) / 26
    expected = slope(
        lambda x: metric(
            model, IDS, [Add("0:before_layer", x * direction, positions=range(7)), edits]
        )
    )
    assert (at_start * direction).sum() == pytest.approx(expected, rel=0.02, abs=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: Interchange(SITE, noise(96, 2), s), r"basis of \[rank, width\]"),
        (lambda s: Interchange(SITE, noise(2, 95), s), r"chooses 96 values in a row"),
        (lambda s: Interchange(SITE, [noise(96), 2 * noise(96)], s), "row 1 of its basis"),
        (lambda s: Interchange(SITE, np.zeros(96), s), "row 0 of its basis is 0"),
        (lambda s: Interchange(SITE, np.full(96, np.nan), s), "not finite"),
        (lambda s: Interchange("0:pattern", noise(42), s), "rows of one width"),
        (lambda s: Interchange(SITE, noise(96), IDS), "needs a result of model.run"),
        (lambda s: LowRank(SITE, noise(2, 96), noise(2, 96)), "must have orthonormal rows"),
        (lambda s: LowRank(SITE, basis_of(2), noise(1, 96)), r"weight of the shape \(2, 96\)"),
        (lambda s: Scale("*:heads", np.ones((2, 6))), "needs an edit of its own"),
        (lambda s: Scale("0:heads", np.ones(16)), "first axis is of heads"),
        (lambda s: Scale("0:heads", noise(6), heads=[5, 4, 3, 2, 1, 0]), "two readings"),
        (lambda s: Scale("0:pattern", np.ones((6, 7))), "not for each key"),
        (lambda s: Scale("0:neurons", PerPrompt([np.ones((7, 160))])), r"a row has \(160,\)"),
        (lambda s: Patch("0:scores", s, keep=0.5), "cannot blend scores"),
    ],
)
def test_bad_arrays(model, source, make, message):
    with pytest.raises(EmberError, match=message):
        model.run(IDS, experiment=make(source))


def test_prompts_share_one_copy_of_a_basis_in_memory_and_in_a_file(model, source, tmp_path):
    positions = PerPrompt([[], *[[-1]] * 39])
    edits = [Interchange(SITE, noise(60, 96), [source] * 40, positions=positions)]
    edits.append(LowRank(SITE, basis_of(60), weight=noise(60, 96) / 9, positions=positions))
    model.run_batch([IDS] * 40, experiment=edits).save(path := tmp_path / "runs.json")
    assert path.stat().st_size < 10 * edits[0].basis.nbytes + 40 * 9000  # The rest is the logits.
    assert research.replay(path, model).ok
    for edit in (*edits, *rebuilt_edits(described(edits))):
        assert edit.edits[1].basis is edit.edits[-1].basis
    assert_same_bits(edits[0].basis, Interchange(SITE, noise(60, 96), source).basis)


def test_a_mask_may_be_of_truth_values_but_an_interchange_has_none(model, source):
    h, found = before_and_after(model, Scale("0:heads", np.arange(6) > 1), "0:heads")
    assert_same_bits(found[:, 2:], h[:, 2:])
    assert not found[:, :2].any()
    with pytest.raises(TypeError, match="keep"):
        Interchange(SITE, noise(96), source, keep=0.5)
