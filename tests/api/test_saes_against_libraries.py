"""Spliced SAEs against their libraries and autograd, frozen by frozen/regenerate_sae*.py."""

from functools import cache

import numpy as np
import pytest
import sae_cases as cases
import tiny

import ember
from ember.experiments import Add, Scale
from ember.research import SAE

CASES = cases.CASES | cases.LAYOUT_CASES


@cache
def frozen():
    return {**tiny.frozen("saes"), **tiny.frozen("sae_layouts")}


def assert_like(found, folder, key):
    """Float32 sums in another order differ by about 1e-6 of the largest value."""
    expected = frozen()[f"{folder}.{key}"]
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(("folder", "case"), CASES.items(), ids=CASES)
def test_features_errors_edits_and_gradients(tiny_file, folder, case, backend):
    root = cases.FOLDER if folder in cases.CASES else cases.LAYOUTS
    factor = cases.SCALING_FACTOR if folder == "scaled" else None
    sae = SAE.load(root / folder, scaling_factor=factor)
    assert (sae.site, sae.output_site) == (case.reads, case.writes or case.reads)
    model = ember.load(tiny_file(case.model, "f32"), backend=backend).splice(sae)
    features, error = f"{sae.layer}:features", f"{sae.layer}:reconstruction_error"
    run = model.run(cases.IDS, [features, error])
    assert_like(run[features], folder, "features")
    assert_like(run[error], folder, "error")
    assert 0 < np.count_nonzero(run[features]) < run[features].size
    np.testing.assert_array_equal(run[features] != 0, frozen()[f"{folder}.features"] != 0)
    assert_like(model.gradients(cases.IDS, cases.WEIGHTS, [features])[features], folder, "slope")

    edits = [Scale(features, 2, neurons=cases.DOUBLED), Add(features, cases.SHIFT)]
    edited = model.gradients(
        cases.IDS, cases.WEIGHTS, [features, "0:before_layer"], experiment=edits
    )
    assert edited.value == pytest.approx(frozen()[f"{folder}.edited_value"], abs=2e-4)
    assert_like(edited[features], folder, "edited_slope")
    assert_like(edited["0:before_layer"], folder, "edited_input_slope")


@pytest.mark.parametrize("folder", cases.PROCESSED)
def test_activations_are_changed_as_transformerlens_changes_them(tiny_file, folder):
    model, sae = ember.load(tiny_file("gpt2", "f32")), SAE.load(cases.FOLDER / folder)
    run = model.splice(sae).run(cases.IDS, ["1:features", "1:reconstruction_error"])
    assert_like(run["1:features"], folder, "features")
    assert_like(run["1:reconstruction_error"], folder, "error")
    as_is = model.splice(sae.with_options(center=False, fold_value_biases=False))
    with pytest.raises(AssertionError):
        assert_like(as_is.run(cases.IDS, ["1:features"])["1:features"], folder, "features")
