"""A whole set of transcoders in a model, against its formulas in float64."""

import numpy as np
import pytest
import tiny
from helpers import assert_same_bits
from transcoder_sets import reconstruction, write_set

import ember
from ember.experiments import Scale
from ember.formats.sae.transcoders import Transcoders
from ember.research import SAE

IDS, N_FEATURES, GEMMA = tiny.IDS[:7], 21, "gemma-scope-2"
KINDS = {
    "relu with a skip": {"activation": "relu", "skip": True, "dtype": "BF16"},
    "jumprelu": {"dtype": "F16"},
    "cross-layer": {"cross_layer": True},
    "cross-layer relu": {"cross_layer": True, "activation": "relu", "dtype": "BF16"},
    "gemma": {"layout": GEMMA, "skip": True},
    "gemma cross-layer": {"layout": GEMMA, "cross_layer": True, "skip": True, "dtype": "F16"},
}


@pytest.fixture(scope="module")
def plain(tiny_file):
    model = ember.load(tiny_file("gemma3", "f32"))
    assert model.info.n_layers >= 3
    return model


def sizes(model):
    return model.info.n_layers, model.info.hidden_size, N_FEATURES


@pytest.fixture(scope="module", params=["cross-layer", "gemma cross-layer"])
def crossing(request, plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("set")
    layers = write_set(folder, *sizes(plain), **KINDS[request.param])
    return plain.splice(Transcoders.load(folder)), layers


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4, rtol=1e-4)


def assert_follows_the_formulas(spliced, layers):
    run = spliced.run(IDS, spliced.sites)
    inputs = [run[f"{n}:mlp_input"] for n in range(len(layers))]
    features = [each.features(x) for each, x in zip(layers, inputs, strict=True)]
    for n, x in enumerate(inputs):
        assert 0 < np.count_nonzero(features[n]) < features[n].size
        assert_close(run[f"{n}:features"], features[n])
        error = run[f"{n}:after_mlp"] - reconstruction(layers, features, n, x)
        assert_close(run[f"{n}:reconstruction_error"], error)
    return run


@pytest.mark.parametrize("kind", KINDS)
def test_features_and_errors_follow_the_formulas_and_no_bit_changes(plain, tmp_path, kind):
    layers = write_set(tmp_path, *sizes(plain), **KINDS[kind])
    spliced, expected = plain.splice(SAE.load(tmp_path)), plain.run(IDS, plain.sites)
    idle = [Scale("*:features", 1), Scale("*:reconstruction_error", 1)]
    for run in (
        assert_follows_the_formulas(spliced, layers),
        spliced.run(IDS, plain.sites, experiment=idle),
    ):
        for site in plain.sites:
            assert_same_bits(run[site], expected[site])
    assert_same_bits(spliced.saes[1].directions([4, 2]), layers[1].W_dec[[4, 2], 0].astype("f4"))
