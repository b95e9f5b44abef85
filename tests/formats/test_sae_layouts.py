"""The files of dictionary_learning, Qwen-Scope and Llama Scope, and SAELens's names for SAEs."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import sae_cases as cases
from helpers import assert_same_bits
from safetensors.numpy import load_file, save_file

import ember
from ember import EmberError
from ember.experiments import Add, Scale
from ember.formats.sae.catalogue import hub_name
from ember.research import SAE, replay

IDS = cases.IDS
QWEN = Path(cases.QWEN_SCOPE)


@pytest.fixture(scope="module")
def llama(tiny_file):
    return ember.load(tiny_file("llama3", "f32"))


def changed(folder, name, changes):
    """A copy of a frozen folder with other settings."""
    shutil.copytree(cases.LAYOUTS / name, folder)
    path = next(folder.glob("*.json"), folder / "config.json")
    values = json.loads(path.read_text()) if path.exists() else {}
    for key, value in changes.items():
        values[key] = values.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(values))
    return folder / QWEN.name if name == QWEN.parent else folder


@pytest.mark.parametrize("name", cases.LAYOUT_CASES)
def test_matrices_stay_mapped_and_directions_are_what_features_add(llama, name):
    sae = SAE.load(cases.LAYOUTS / name)
    mapping = np.frombuffer(sae.arrays.files[0].data, np.uint8)
    for matrix in (sae.coder.encoder, sae.coder.decoder):
        assert np.shares_memory(matrix.tensor.data, mapping)
    edit = Add(f"{sae.layer}:features", 2.0, neurons=[5])
    found = llama.splice(sae).run(IDS, experiment=edit).logits
    expected = llama.run(IDS, experiment=Add(sae.site, 2 * sae.directions(5))).logits
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert_same_bits(llama.splice(sae).run(IDS).logits, llama.run(IDS).logits)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("AutoEncoder", {"trainer": {"dict_class": "Other"}}, "dict_class 'Other' is unknown"),
        ("AutoEncoder", {"trainer": {"dict_size": 9}}, "dict_size is 9"),
        ("AutoEncoder", {"trainer": {"submodule_name": "mlp"}}, "no site for 'output of mlp'"),
        ("AutoEncoder", {"trainer": {"submodule_name": None}}, "it has no site"),
        ("AutoEncoder", {"trainer": {"layer": 1}}, "say where it reads"),
        ("AutoEncoder", {"buffer": {"io": "in"}}, "no site for 'input of"),
        ("AutoEncoder", {"buffer": {"io": "in_and_out"}}, "io 'in_and_out' is unknown"),
        ("AutoEncoderTopK", {"trainer": {"k": 4}}, "k is 4, but .* has 5"),
        ("AutoEncoderTopK", {"trainer": {"dict_class": "AutoEncoder"}}, "'bias' is missing"),
        (QWEN.parent, {}, "does not say its k"),
        (QWEN.parent, {"k": 5, "hook_point": "mlp_out"}, "hook_point 'mlp_out' is unknown"),
        ("L0M", {"act_fn": "topk"}, "act_fn 'topk' is unknown"),
        ("L0M", {"norm_activation": "batch-wise"}, "'batch-wise' is unknown"),
        ("L0M", {"dataset_average_activation_norm": {"in": 0}}, "is not positive"),
        ("L0M", {"jump_relu_threshold": "1"}, "must be a finite number"),
        ("L0M", {"use_glu_encoder": True}, "use_glu_encoder is unknown"),
        ("L0R-distill", {"sae_type": "crosscoder"}, "'crosscoder' is unknown"),
        ("L0R-distill", {"act_fn": "relu"}, "'log_jumprelu_threshold' is no part"),
    ],
)
def test_settings_that_ember_cannot_honour(tmp_path, name, changes, message):
    with pytest.raises(EmberError, match=message):
        SAE.load(changed(tmp_path / "sae", name, changes))


def test_an_early_run_of_dictionary_learning_and_its_checkpoint(tmp_path):
    folder = tmp_path / "resid_post_layer_0/trainer_0"
    changed(folder, "AutoEncoder", {"trainer": {"submodule_name": None}})
    (folder / "checkpoints").mkdir()
    step = shutil.copy(folder / "ae.pt", folder / "checkpoints/ae_2000.pt")
    expected = SAE.load(cases.LAYOUTS / "AutoEncoder").sha256
    assert SAE.load(folder).sha256 == SAE.load(step).sha256 == expected


@pytest.mark.parametrize("name", ["L0M", "L0R-distill"])
def test_a_transcoder_of_llama_scope_as_lm_saes_defines_it(llama, tmp_path, name):
    """Its thresholds are tested against features times their decoders' norms."""
    hooks = {"hook_point_in": "blocks.0.hook_resid_mid", "hook_point_out": "blocks.0.hook_mlp_out"}
    norms, key = {"in": 9, "out": 3}, "dataset_average_activation_norm"
    settings = hooks | {
        key: norms,
        "jump_relu_threshold": 0.1,
        "sparsity_include_decoder_norm": True,
    }
    folder = changed(tmp_path / "sae", name, settings)
    stored = load_file(cases.LAYOUTS / "L0R-distill/sae_weights.safetensors")
    own = {name: each for name, each in stored.items() if "coder" in name}
    into, out = (np.sqrt(42) / norm for norm in norms.values())
    threshold = 0.1 * out
    if name != "L0M":
        threshold = np.exp(own.setdefault(x := "log_jumprelu_threshold", stored[x]))
        own |= {f"{key}.{hooks[f'hook_point_{x}']}": np.array(norms[x], "f4") for x in norms}
    save_file(own, next(folder.rglob("*.safetensors")))
    sites = ["0:mid_layer", "0:features", "0:after_mlp", "0:reconstruction_error"]
    run = llama.splice(SAE.load(folder)).run(IDS, sites)
    x, features, target, error = (run[site] for site in sites)
    expected = into * x @ own["encoder.weight"].T + own["encoder.bias"]
    expected *= expected * np.linalg.norm(own["decoder.weight"], axis=0) > threshold
    assert expected.any()
    np.testing.assert_allclose(features, expected, atol=1e-5)
    output = (expected @ own["decoder.weight"].T + own["decoder.bias"]) / out
    np.testing.assert_allclose(target - error, output, atol=1e-5)


def test_a_distillation_without_its_norm_gets_the_factor_that_saelens_lists(tmp_path):
    folder = changed(tmp_path / "0-Slimpajama-800M-OpenR1-Math-220k/L13R", "L0R-distill", {})
    stored = load_file(path := folder / "sae_weights.safetensors")
    save_file({name: each for name, each in stored.items() if "average" not in name}, path)
    assert SAE.load(folder).options.scaling_factor == pytest.approx(6.0489858065009265)
    with pytest.raises(EmberError, match="Give scaling_factor"):
        SAE.load(folder.rename(tmp_path / "other"))


def test_the_hash_covers_llama_scopes_settings(tmp_path):
    others = [{}, {"jump_relu_threshold": 1}, {"sparsity_include_decoder_norm": False}]
    others.append({"dataset_average_activation_norm": {"in": 3}, "jump_relu_threshold": 0})
    others.append({"jump_relu_threshold": 0})
    saes = [SAE.load(changed(tmp_path / str(n), "L0M", each)) for n, each in enumerate(others)]
    assert len({sae.sha256 for sae in saes}) == len(saes)
    with pytest.raises(EmberError, match="give no scaling_factor"):
        saes[0].with_options(scaling_factor=2)


@pytest.mark.parametrize("name", ["L0M", "L0R-distill", "BatchTopKSAE", cases.QWEN_SCOPE])
def test_a_record_replays_beside_a_moved_folder(llama, tmp_path, name):
    top = Path(name).parts[0]
    shutil.copytree(cases.LAYOUTS / top, tmp_path / "first" / top)
    sae = SAE.load(tmp_path / "first" / name)
    assert pickle.loads(pickle.dumps(sae)).sha256 == sae.sha256
    done = llama.splice(sae).complete(IDS, 2, experiment=Scale("*:features", 3), record=True)
    done.manifest.save(tmp_path / "run.json")
    (tmp_path / "first" / top).rename(tmp_path / top)
    assert replay(tmp_path / "run.json").ok


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (
            "gemma-scope-2b-pt-res-canonical:layer_20/width_16k/canonical",
            "google/gemma-scope-2b-pt-res:layer_20/width_16k/average_l0_71",
        ),
        (
            "gemma-scope-2-1b-pt-mlp-all:layer_9_width_262k_l0_small",
            "google/gemma-scope-2-1b-pt:mlp_out_all/layer_9_width_262k_l0_small",
        ),
        (
            "gpt2-small-mlp-tm:blocks.11.hook_mlp_out",
            "tommmcgrath/gpt2-small-mlp-out-saes:sae_group_gpt2_blocks.11.hook_mlp_out_24576:v2",
        ),
    ],
)
def test_where_a_release_is(text, place):
    assert str(hub_name(text)) == place


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["gpt2-small-res-jb"], "give the id of an SAE too. Its ids include blocks.0"),
        (["gpt2-small-res-jb", "blocks.8.hook_resid_post"], "has no SAE 'blocks.8"),
        (["gpt2-small-res-bj", "blocks.8.hook_resid_pre"], "Did you mean gpt2-small-res-jb"),
        (["temporal-sae-gemma-2-2b", "x"], "does not read SAELens's release temporal"),
        (["gpt2-small-res-jb", 8], "sae_id must be"),
        ([cases.LAYOUTS / QWEN.parent], r"Name one of layer1\.sae\.pt"),
    ],
)
def test_a_source_that_names_no_single_sae(source, message):
    with pytest.raises(EmberError, match=message):
        SAE.load(*source)
