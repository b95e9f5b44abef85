"""Finding the files of a set of transcoders, and saying what is wrong with them."""

import pickle
import shutil

import pytest
import sae_cases
import tiny
import yaml
from transcoder_sets import write_set

from ember import EmberError
from ember.formats.sae.sae import Transcoders
from ember.research import SAE

GEMMA = "gemma-scope-2"
HOOKS = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}


def write(folder, cross_layer=False, **options):
    write_set(folder, 3, 8, 5, cross_layer, **options)
    return folder


def configure(path, **values):
    path.write_text(yaml.safe_dump(values))
    return path


def sites(transcoders):
    return [(sae.site, sae.output_site) for sae in transcoders]


def everywhere(stage):
    return [(f"{layer}:{stage}", f"{layer}:after_mlp") for layer in range(3)]


@pytest.mark.parametrize(
    ("hook", "stage"), [("hook_resid_mid", "mid_layer"), ("ln2.hook_normalized", "mlp_normalized")]
)
def test_a_folder_or_its_config_is_a_set_and_a_file_is_one_layer(tmp_path, hook, stage):
    write(tmp_path, hooks=(hook, "hook_mlp_out"))
    for found in (SAE.load(tmp_path), Transcoders.load(tmp_path / "config.yaml")):
        assert sites(found) == everywhere(stage)
        assert "per-layer transcoders, 15 features in 3 layers" in repr(found)
    assert SAE.load(tmp_path / "layer_1.safetensors").sha256 == found[1].sha256
    with pytest.raises(EmberError, match="is no set of transcoders"):
        Transcoders.load(sae_cases.FOLDER / "standard")


@pytest.mark.parametrize("cross_layer", [False, True])
def test_where_a_set_reads_is_never_guessed(tmp_path, cross_layer):
    write(tmp_path, cross_layer, hooks=None)
    for options in ({}, {"site": "mid_layer"}):
        with pytest.raises(EmberError, match=r"no config\.yaml names its hooks.*site='mlp_input'"):
            SAE.load(tmp_path, **options)
    found = SAE.load(tmp_path, site="mid_layer", output_site="*:after_mlp")
    assert sites(found) == sites(pickle.loads(pickle.dumps(found))) == everywhere("mid_layer")
    with pytest.raises(EmberError, match="a stage of every layer"):
        SAE.load(tmp_path, site="1:mid_layer", output_site="after_mlp")


@pytest.mark.parametrize(
    ("cross_layer", "layout", "removed", "message"),
    [
        (False, "circuit-tracer", "layer_0.safetensors", "lacks layer 0"),
        (False, "circuit-tracer", "layer_*", "has no layer's transcoder"),
        (True, "circuit-tracer", "W_*_1.safetensors", "lacks layer 1"),
        (True, "circuit-tracer", "W_*_2.safetensors", "of 3 layers that lacks layer 2"),
        (True, "circuit-tracer", "W_enc_2.safetensors", "lacks layer 2"),
        (True, "circuit-tracer", "W_dec_1.safetensors", "decoder of layer 1, W_dec_1.* is missing"),
        (False, GEMMA, "layer_1_*/params.safetensors", "lacks layer 1"),
        (True, GEMMA, "params_layer_2.safetensors", "of 3 layers that lacks layer 2"),
    ],
)
def test_a_missing_layer_is_named(tmp_path, cross_layer, layout, removed, message):
    for path in list(write(tmp_path, cross_layer, layout=layout).glob(removed)):
        path.unlink()
    with pytest.raises(EmberError, match=message):
        SAE.load(tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_kind": "sae"}, "model_kind 'sae' is unknown"),
        ({"model_kind": "cross_layer_transcoder"}, "its files, which are per-layer"),
        ({"feature_input_hook": "hook_q"}, "no site for 'hook_q'"),
        ({"feature_output_hook": "hook_q"}, "no site for 'hook_q'"),
        ({"activation": "gelu"}, "activation 'gelu' is unknown"),
        ({"activation": "topk"}, "k must be from 1 to 5"),
        ({"activation": "jump_relu"}, "threshold' is missing"),
        ({"k": 2}, "gives k, but not activation: topk"),
        ({"transcoders": [3]}, "transcoders must be paths"),
        ({"transcoders": ["layer_0.safetensors", "gone"]}, "layer 1, gone, is missing"),
        ({"transcoders": ["layer_0.safetensors", "layer_2.safetensors"]}, "lacks layer 1"),
    ],
)
def test_a_bad_config_is_refused(tmp_path, values, message):
    configure(write(tmp_path, activation="relu") / "config.yaml", **HOOKS | values)
    with pytest.raises(EmberError, match=message):
        SAE.load(tmp_path)


@pytest.mark.parametrize("text", ["{ not: yaml", "- a list", "a: !!python/name:os.getcwd ''"])
def test_a_config_is_plain_yaml(tmp_path, text):
    (write(tmp_path) / "config.yaml").write_text(text)
    with pytest.raises(EmberError, match=r"cannot read .*config\.yaml|must hold names"):
        SAE.load(tmp_path)


def test_a_stored_k_must_be_that_of_the_config(tmp_path):
    shutil.copytree(tiny.FROZEN / "transcoders/topk_skip", tmp_path, dirs_exist_ok=True)
    configure(tmp_path / "config.yaml", **HOOKS, activation="topk", k=3)
    with pytest.raises(EmberError, match=r"k is 3, but .* has 4"):
        SAE.load(tmp_path)


def test_the_k_of_a_release_is_known_by_its_name(tmp_path):
    write_set(folder := tmp_path / "crv-8b-instruct-transcoders", 1, 2, 130, activation="relu")
    configure(folder / "config.yaml", **HOOKS, activation="topk")
    assert SAE.load(folder)[0].coder.k == 128


def test_a_list_gives_sites_to_files_elsewhere_and_they_keep_them(tmp_path):
    write(tmp_path / "weights", hooks=None, activation="relu")
    listed = HOOKS | {"transcoders": [f"weights/layer_{n}.safetensors" for n in range(3)]}
    found = SAE.load(configure(tmp_path / "mine.yml", **listed))
    assert sites(found) == sites(pickle.loads(pickle.dumps(found))) == everywhere("mlp_input")
    assert SAE.load(found[1].path, **found[1].describe()["options"]).sha256 == found[1].sha256
    with pytest.raises(EmberError, match=r"state them in a config\.yaml beside that file"):
        SAE.load(configure(tmp_path / "mine.yml", **listed, activation="topk", k=2))
    configure(tmp_path / "weights/config.yaml", feature_input_hook="hook_resid_mid")
    with pytest.raises(EmberError, match=r"names mlp\.hook_in, but .* is for 0:mid_layer"):
        SAE.load(configure(tmp_path / "mine.yml", **listed))


def test_one_of_several_widths_is_chosen_with_a_star(tmp_path):
    for path in list(write(tmp_path, layout=GEMMA).iterdir()):
        shutil.copytree(path, f"{path}_affine")
    with pytest.raises(EmberError, match=r"Name one of layer_\*_width_16k_l0_small, layer_\*_"):
        SAE.load(tmp_path)
    found = SAE.load(tmp_path / "layer_*_width_16k_l0_small")
    assert sites(found) == everywhere("mlp_input")
    assert found[2].path.parent.name == "layer_2_width_16k_l0_small"
