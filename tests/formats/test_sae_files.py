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
from ember.research import SAE, survey_features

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


def centered(x):
    return x - x.mean(axis=1, keepdims=True)


def of_norm_sqrt_96(x):
    return x * np.sqrt(96) / np.linalg.norm(x, axis=1, keepdims=True)


def layer_normed(x):
    return centered(x) / (x.std(axis=1, ddof=1, keepdims=True) + 1e-5)


UNPROCESSED = {"model_from_pretrained_kwargs": {}, "sae_lens_training_version": "6.1.0"}


@pytest.mark.parametrize(
    ("name", "folder", "settings", "as_trained"),
    [
        ("gpt2", "GPT2-Small-SAEs-Reformatted/blocks.1.hook_resid_pre", {}, centered),
        ("gpt2", "models--jbloom--GPT2-Small-SAEs-Reformatted/snapshots/0a/b", {}, centered),
        (
            "gpt2",
            "sae_group_gpt2_blocks.1.hook_mlp_out_24576:v0",
            {"normalize_activations": True},
            lambda x: centered(x) * 2.3693984,
        ),
        ("gptneox", "pythia-70m-deduped__res-sm_processed/0-res-sm", {}, np.array),
        ("llama", "mistral_7b_layer_8", {"normalize_activations": False}, of_norm_sqrt_96),
        ("gpt2", "own", {"normalize_activations": "layer_norm"}, layer_normed),
        ("gpt2", "own", UNPROCESSED, np.array),
        ("gpt2", "own", {"model_class_name": "AutoModelForCausalLM"}, np.array),
    ],
)
def test_an_input_that_the_release_or_the_files_settle(
    tiny_file, tmp_path, name, folder, settings, as_trained
):
    model, tensors = ember.load(tiny_file(name, "f32")), random_tensors(96)
    x = as_trained(model.run(cases.IDS, ["1:before_layer"])["1:before_layer"].astype(np.float64))
    expected = np.maximum((x - tensors["b_dec"]) @ tensors["W_enc"] + tensors["b_enc"], 0)
    found = features_of(write_sae(tmp_path / folder, tensors, **settings), model)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_layer_norm_of_its_own_leaves_no_doubt_about_center(tiny_file, tmp_path, recwarn):
    folder = tmp_path / "v5_32k_layer_1.pt"
    sae = SAE.load(write_sae(folder, random_tensors(96), normalize_activations="layer_norm"))
    survey_features(ember.load(tiny_file("gpt2")).splice(sae), [cases.IDS], add_bos=False)
    assert not any("center" in str(each.message) for each in recwarn)


@pytest.mark.parametrize(
    ("changes", "site"), [({}, "1:mlp_input"), ({"fold_ln": True}, "1:mlp_normalized")]
)
def test_the_hook_of_an_mlps_input(tmp_path, changes, site):
    settings = {"architecture": "transcoder", "hook_name_out": "blocks.1.hook_mlp_out"}
    settings["model_from_pretrained_kwargs"] = changes
    folder = write_sae(tmp_path, random_tensors(8), "blocks.1.mlp.hook_in", **settings)
    assert SAE.load(folder).site == site


@pytest.mark.parametrize("inside", ["attn_out/layer_2", "transcoder/layer_2_affine"])
def test_gemma_scope_2_without_its_settings(tmp_path, inside):
    whole = SAE.load(cases.FOLDER / "gemma-scope-2" / inside)
    (folder := tmp_path / inside.replace("/", "_all/")).mkdir(parents=True)
    shutil.copy(whole.path, folder)
    sae = SAE.load(folder)
    assert sae.sha256 == whole.sha256
    moved = folder.rename(tmp_path / "moved")
    assert SAE.load(moved, **sae.describe()["options"]).sha256 == whole.sha256
    with pytest.raises(EmberError, match="say where it reads"):
        SAE.load(moved)


def test_an_early_trainer_that_lists_no_changes_settles_nothing(tmp_path):
    early = UNPROCESSED | {"sae_lens_training_version": "3.2.0"}
    assert SAE.load(write_sae(tmp_path, random_tensors(8), **early)).center is None


@pytest.mark.parametrize(
    ("run", "own", "site"),
    [
        ({"transcode": True}, {}, "1:mlp_input"),
        (None, {"transcode": True}, "1:mlp_input"),
        ({"transcode": False}, {}, "1:after_mlp"),
        (None, {"normalize_decoder": False}, None),
        (None, {}, None),
    ],
)
def test_sparsify_from_before_february_2025(model, tmp_path, run, own, site):
    folder = cases.write_old_sparsify(tmp_path, tensors := random_tensors(96), run, own)
    if site is None:
        with pytest.raises(EmberError, match="may be a transcoder"):
            SAE.load(folder)
        return
    x = model.run(cases.IDS, [site])[site]
    expected = np.maximum((x - tensors["b_dec"]) @ tensors["W_enc"] + tensors["b_enc"], 0)
    expected[expected < np.sort(expected)[:, -2:-1]] = 0
    np.testing.assert_allclose(features_of(folder, model), expected, atol=1e-4)
    assert SAE.load(folder).output_site == "1:after_mlp"


def test_an_old_sparsify_coder_with_a_unit_decoder_is_an_autoencoder(tmp_path):
    tensors = random_tensors(96)
    tensors["W_dec"] /= np.linalg.norm(tensors["W_dec"], axis=1, keepdims=True)
    assert not SAE.load(cases.write_old_sparsify(tmp_path, tensors)).is_transcoder


def test_a_tilde_stands_for_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_sae(tmp_path / "mine", random_tensors(8))
    expected = tmp_path / "mine" / "sae_weights.safetensors"
    assert SAE.load("~/mine").path == SAE.load("~", "mine").path == expected
