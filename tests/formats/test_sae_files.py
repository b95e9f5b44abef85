"""Finding and reading the files of SAEs. tests/api checks what they compute."""

import json
import shutil

import numpy as np
import pytest
import sae_cases as cases
from helpers import assert_same_bits
from sae_cases import random_tensors, write_sae

import ember
from ember import EmberError
from ember.research import SAE

SCOPE = "gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_2"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "matching_pursuit"}, "architecture 'matching_pursuit' is unknown"),
        ({"activation_fn_str": "tanh-relu"}, "'tanh-relu' is unknown"),
        ({"architecture": "jumprelu"}, "'threshold' is missing"),
        ({"architecture": "topk", "k": 25}, "k must be from 1 to 24"),
        ({"architecture": "topk", "k": "4"}, "k must be of type int"),
        ({"architecture": "transcoder"}, "say where this transcoder writes"),
        ({"d_in": 9}, "d_in is 9, but the weights have 8"),
        ({"normalize_activations": "covariance_whitening"}, "fold it into the weights"),
        ({"normalize_activations": True}, "Give scaling_factor"),
        ({"hook_head_index": 3}, "a single head"),
        ({"hook_name": "hook_embed"}, "no site for 'hook_embed'"),
    ],
)
def test_settings_that_ember_cannot_honour(tmp_path, settings, message):
    with pytest.raises(EmberError, match=message):
        SAE.load(write_sae(tmp_path, random_tensors(8), **settings))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"threshold": np.ones(24)}, "'threshold' is no part of the architecture standard"),
        ({"W_dec": np.ones((8, 24))}, r"'W_dec' has the shape \(8, 24\), not \(24, 8\)"),
        ({"b_enc": np.full(24, np.nan)}, "'b_enc' holds NaN"),
        ({"scaling_factor": np.full(24, 2)}, "scaling_factor is not 1"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, tensors, message):
    with pytest.raises(EmberError, match=message):
        SAE.load(write_sae(tmp_path, random_tensors(8) | tensors))


def features_of(folder, model, **options):
    spliced = model.splice(SAE.load(folder, **options))
    return spliced.run(cases.IDS, ["1:features"])["1:features"]


def test_a_configuration_from_before_version_6(tiny_file, tmp_path):
    model = ember.load(tiny_file("llama3", "f32"))
    shutil.copy(cases.FOLDER / "topk/sae_weights.safetensors", tmp_path)
    old = {"hook_point": "blocks.1.hook_resid_post", "normalize_activations": False}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}}
    (tmp_path / "cfg.json").write_text(json.dumps(old, indent=2), "utf-8-sig", newline="\r\n")
    assert_same_bits(features_of(tmp_path, model), features_of(cases.FOLDER / "topk", model))


def test_an_npz_however_numpy_saved_it(tiny_file, tmp_path):
    model = ember.load(tiny_file("gemma3", "f32"))
    with np.load(cases.FOLDER / SCOPE / "params.npz") as file:
        arrays = {name: np.asfortranarray(file[name], np.float64) for name in file}
    np.savez_compressed(tmp_path / "params.npz", **arrays)
    with pytest.raises(EmberError, match="say where it reads"):
        SAE.load(tmp_path)
    found = features_of(tmp_path / "params.npz", model, site="1:after_layer")
    assert_same_bits(found, features_of(cases.FOLDER / SCOPE, model))


def test_nothing_is_unpickled(tmp_path):
    (tmp_path / "sae.pt").write_bytes(b"")
    for source in (tmp_path, tmp_path / "sae.pt"):
        with pytest.raises(EmberError, match="never unpickles"):
            SAE.load(source)
    np.savez(tmp_path / "params.npz", W_enc=np.array([{}]))
    with pytest.raises(EmberError, match="unsupported type object"):
        SAE.load(tmp_path)


@pytest.mark.parametrize("folder", ["standard", SCOPE])
@pytest.mark.parametrize("kept", [0, 5, 300, -40])
def test_a_file_that_was_cut_short(tmp_path, folder, kept):
    path = SAE.load(shutil.copytree(cases.FOLDER / folder, tmp_path / folder)).path
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(EmberError, match=path.name):
        SAE.load(path.parent)


def test_a_source_that_is_no_sae(tmp_path):
    with pytest.raises(EmberError, match=r"Name one of layers\.0, layers\.0\.self_attn"):
        SAE.load(cases.FOLDER / "sparsify")
    with pytest.raises(EmberError, match="holds no SAE"):
        SAE.load(tmp_path)
    with pytest.raises(EmberError, match="neither a folder nor a hub name"):
        SAE.load(tmp_path / "missing")
    shutil.copy(cases.FOLDER / "standard/sae_weights.safetensors", tmp_path)
    with pytest.raises(EmberError, match=r"cannot read .*cfg\.json"):
        SAE.load(tmp_path)
