"""A dictionary that is given as arrays."""

import pickle

import numpy as np
import pytest
from tiny import IDS

from ember import EmberError, research
from ember.experiments import Zero
from ember.research import SAE

_DRAWS = np.random.RandomState(0)
W_ENC, W_DEC = _DRAWS.randn(96, 40) / 8, _DRAWS.randn(40, 96) / 8
B_ENC, B_DEC = _DRAWS.randn(40) / 4, _DRAWS.randn(96) / 4
ARRAYS = {"W_enc": W_ENC, "W_dec": W_DEC, "b_enc": B_ENC, "b_dec": B_DEC}
PLAIN = {"site": "0:after_layer", "apply_b_dec_to_input": False}


@pytest.mark.parametrize(
    "options",
    [
        PLAIN,
        PLAIN | {"apply_b_dec_to_input": True, "k": 3},
        PLAIN | {"threshold": 0.5},
        PLAIN | {"threshold": np.linspace(0, 1, 40)},
        {"site": "0:mlp_input", "output_site": "0:after_mlp"},
        {"site": "0:mlp_input", "output_site": "0:after_mlp", "k": 3},
    ],
)
def test_the_features_and_the_error_follow_the_formula(model, options):
    reads, writes = options["site"], options.get("output_site", options["site"])
    spliced = model.splice(SAE.from_arrays(**ARRAYS, **options))
    run = spliced.run(IDS[:5], {reads, writes, "0:features", "0:reconstruction_error"})
    x = run[reads]
    before = (x - options.get("apply_b_dec_to_input", 0) * B_DEC) @ W_ENC + B_ENC
    is_kept = before >= np.sort(before)[:, -options.get("k", 40), None]
    features = before * (is_kept & (before > options.get("threshold", 0)))
    np.testing.assert_allclose(run["0:features"], features, atol=1e-4)
    error = run[writes] - features @ W_DEC - B_DEC
    np.testing.assert_allclose(run["0:reconstruction_error"], error, atol=1e-4)


def test_it_is_kept_for_workers_and_replays(model, tmp_path):
    encoder = W_ENC.copy()
    sae = SAE.from_arrays(encoder, W_DEC, site="0:after_layer")
    encoder[:] = 0
    assert SAE.from_arrays(W_ENC, W_DEC, site="0:after_layer").path == sae.path
    assert SAE.from_arrays(W_ENC, W_DEC, site="1:after_layer").sha256 != sae.sha256
    assert pickle.loads(pickle.dumps(sae)).sha256 == sae.sha256
    edit = Zero("0:reconstruction_error")
    model.splice(sae).score(IDS[:5], edit).save(tmp_path / "score.json")
    assert research.replay(tmp_path / "score.json").ok


def test_a_folder_of_ones_own_opens_again_and_is_never_overwritten(tmp_path):
    options = {"site": "0:mlp_input", "output_site": "0:after_mlp", "folder": tmp_path / "a/b"}
    sae = SAE.from_arrays(**ARRAYS, **options)
    assert SAE.load(tmp_path / "a/b").sha256 == SAE.from_arrays(**ARRAYS, **options).sha256
    for other in ({"b_enc": None}, {"k": 2}):
        with pytest.raises(EmberError, match="already holds another SAE"):
            SAE.from_arrays(**ARRAYS | other, **options)
    assert SAE.load(tmp_path / "a/b").sha256 == sae.sha256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"W_enc": W_ENC.T}, r"W_dec has the shape \(40, 96\), not \(96, 40\).*needs \.T"),
        ({"W_enc": W_ENC.T, "W_dec": W_DEC.T}, r"b_enc has the shape .*needs \.T"),
        ({"b_enc": B_ENC * np.nan}, "b_enc has values that are not finite"),
        ({"apply_b_dec_to_input": None}, "say whether your encoder reads x - b_dec"),
        ({"k": 41}, "only 40 features"),
        ({"k": 2, "threshold": 1}, "not both"),
        ({"threshold": [1, 2]}, "threshold has the shape"),
        ({"site": "after_layer"}, "as in '8:heads'"),
        ({"output_site": "1:after_mlp"}, "of one layer"),
    ],
)
def test_bad_arrays_write_nothing(options, message, tmp_path):
    with pytest.raises(EmberError, match=message):
        SAE.from_arrays(**ARRAYS | PLAIN | options, folder=tmp_path / "sae")
    assert not (tmp_path / "sae").exists()
