"""Rewrites saes/: tiny files that sae-lens and sparsify write, and what those libraries compute.

It does not import ember. Gemma Scope's files are written here, and read by sae-lens's loaders.
In the environment of regenerate.py, with sae-lens 6.57 and eai-sparsify 1.3:

    python tests/frozen/regenerate_saes.py
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"

import numpy as np
import sae_lens
import sparsify
import torch
from regenerate import make_tiny, save
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.numpy import load_file, save_file
from taps import Taps

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import sae_cases as cases
from gradient_cases import seeded

S = cases.N_FEATURES
HOOKS = {
    "before_layer": "hook_resid_pre",
    "heads": "attn.hook_z",
    "after_attention": "hook_attn_out",
    "mid_layer": "hook_resid_mid",
    "mlp_normalized": "ln2.hook_normalized",
    "pre_activation": "mlp.hook_pre",
    "neurons": "mlp.hook_post",
    "after_mlp": "hook_mlp_out",
    "after_layer": "hook_resid_post",
}
WIDTHS = {"heads": 60, "pre_activation": 53, "neurons": 53}
SAELENS = {
    "standard": {},
    "no_bias_bfloat16": {"apply_b_dec_to_input": False, "dtype": "bfloat16"},
    "layer_norm": {"normalize_activations": "layer_norm"},
    "constant_norm": {"normalize_activations": "constant_norm_rescale"},
    "scaled": {"normalize_activations": "expected_average_only_in"},
    "jumprelu_float16": {"architecture": "jumprelu", "dtype": "float16"},
    "gated": {"architecture": "gated"},
    "topk": {"architecture": "topk", "k": 5},
    "topk_by_norm": {"architecture": "topk", "k": 5, "rescale_acts_by_decoder_norm": True},
    "abstopk": {"architecture": "abstopk", "k": 5},
    **{
        name: {"architecture": name, "d_out": 42, "apply_b_dec_to_input": False}
        for name in ("transcoder", "skip_transcoder", "jumprelu_skip_transcoder")
    },
}
SPARSIFY = {
    "layers.0": {},
    "layers.0.self_attn": {"activation": "groupmax"},
    "layers.1.mlp": {"transcode": True, "skip_connection": True},
}


def random(folder, name, *shape):
    values = seeded(f"{folder} {name}", *shape) / (4 if len(shape) == 1 else 6)
    return 2 * np.abs(values) if name == "threshold" else values


@torch.no_grad()
def randomize(folder, module):
    for name, tensor in module.state_dict().items():
        tensor.copy_(torch.from_numpy(random(folder, name, *tensor.shape)))
    return module


def hook_of(site):
    layer, stage = site.split(":")
    return f"blocks.{layer}.{HOOKS[stage]}"


def saelens_file(folder, settings, width, **metadata):
    config = {"architecture": "standard", "d_in": width, "d_sae": S, "metadata": metadata}
    randomize(folder, sae_lens.SAE.from_dict(config | settings)).save_model(cases.FOLDER / folder)
    return sae_lens.SAE.load_from_disk(cases.FOLDER / folder, dtype="float32")


def saelens_coder(folder, case):
    hooks = {"hook_name": hook_of(case.reads)}
    if case.writes:
        hooks["hook_name_out"] = hook_of(case.writes)
    sae = saelens_file(folder, SAELENS[folder], WIDTHS.get(case.reads[2:], 42), **hooks)
    if folder == "scaled":
        sae.fold_activation_norm_scaling_factor(cases.SCALING_FACTOR)
    return run_by_saelens(sae)


def run_by_saelens(sae):
    """A coder maps x and an edit of the features to the edited features and their output."""
    sae.turn_off_forward_pass_hook_z_reshaping()

    def coder(x, edit):
        found = []

        def hook(features, hook):
            found.append(edit(features))
            return found[0]

        with sae.hooks([("hook_sae_acts_post", hook)]):
            output = sae(x)
        return found[0], output

    return coder


def write_gemma_scope(path, folder, case):
    width, letter = WIDTHS.get(case.reads[2:], 42), "W" if "-2b-" in folder else "w"
    shapes = {f"{letter}_enc": (width, S), f"{letter}_dec": (S, width), "b_dec": (width,)}
    shapes |= {"b_enc": (S,), "threshold": (S,)}
    if "affine" in folder:
        shapes["affine_skip_connection"] = width, width
    arrays = {name: random(folder, name, *shape) for name, shape in shapes.items()}
    path.mkdir(parents=True)
    if letter == "W":
        np.savez(path / "params.npz", **arrays)
        return width
    save_file(arrays, path / "params.safetensors")
    config = loaders._infer_gemma_3_raw_cfg_dict("google/gemma-scope-2-1b-pt", folder)
    (path / "config.json").write_text(json.dumps(config))
    return width


def gemma_scope_coder(folder, case):
    path, (repo, inside) = cases.FOLDER / folder, folder.split("/", 1)
    width = write_gemma_scope(path, folder, case)
    sizes = {"d_in": width, "d_sae": S} | ({"d_out": width} if case.writes else {})
    load = loaders.gemma_3_sae_huggingface_loader
    if "-2b-" in repo and case.writes:
        load = loaders.gemma_2_transcoder_huggingface_loader
    elif "-2b-" in repo:
        load = loaders.gemma_2_sae_huggingface_loader

    def local(repo_id, filename, **_):
        return path / Path(filename).name

    def shapes(repo_id, filename):
        return {name: each.shape for name, each in load_file(local(repo_id, filename)).items()}

    def converter(*_, **__):
        return load(f"google/{repo}", inside, "cpu", False, sizes)[:2]

    with mock.patch.multiple(loaders, hf_hub_download=local, get_safetensors_tensor_shapes=shapes):
        return run_by_saelens(sae_lens.SAE.load_from_disk(path, converter=converter))


def sparsify_coder(folder, case):
    config = sparsify.SparseCoderConfig(num_latents=S, k=4, **SPARSIFY[Path(folder).name])
    randomize(folder, sparsify.SparseCoder(42, config)).save_to_disk(cases.FOLDER / folder)
    sae = sparsify.SparseCoder.load_from_disk(cases.FOLDER / folder)

    def coder(x, edit):
        """sparsify decodes only k features, so what the edit changes is decoded here."""
        found = sae(x)
        # Its own backward pass gives a slope even to a chosen feature that the ReLU made 0.
        chosen = found.latent_acts.relu()
        features = torch.zeros(len(x), S).scatter(1, found.latent_indices, chosen)
        edited = edit(features)
        return edited, found.sae_out + (edited - features) @ sae.W_dec

    return coder


def splice(model, case, coder, edit):
    """The target becomes the edited features' output plus the unedited features' error."""
    kept, zero = {}, torch.zeros(len(cases.IDS), S, requires_grad=True)

    def read(x):
        kept["x"] = x.flatten(1).clone()
        if case.reads.endswith("normalized"):
            kept["x"] = torch.rms_norm(kept["x"], x.shape[1:], eps=model.config.rms_norm_eps)
        return x

    def write(target):
        x = kept["x"] if case.writes else target.flatten(1).clone()
        kept["error"] = target.flatten(1) - coder(x, lambda features: features)[1]
        kept["features"], output = coder(x, lambda features: edit(features) + zero)
        return (output + kept["error"]).reshape(target.shape)

    source = case.reads.replace("mlp_normalized", "mid_layer")
    taps = Taps(model, cases.IDS, {source: read} | {case.writes or source: write})
    value = taps.logits[-1] @ torch.from_numpy(cases.WEIGHTS)
    value.backward()
    gradients = {"slope": zero.grad, "input_slope": taps.zeros["0:before_layer"].grad}
    return {"features": kept["features"], "error": kept["error"], "value": value} | gradients


def doubled_and_shifted(features):
    factors = torch.ones(S)
    factors[list(cases.DOUBLED)] = 2
    return features * factors + torch.from_numpy(cases.SHIFT)


def freeze(folder, case, make=None):
    makers = {"gemma": gemma_scope_coder, "spars": sparsify_coder}
    make = make or makers.get(folder[:5], saelens_coder)
    model, coder = make_tiny(case.model).requires_grad_(False), make(folder, case)
    plain = splice(model, case, coder, lambda features: features)
    edited = splice(model, case, coder, doubled_and_shifted)
    found = {key: plain[key] for key in ("features", "error", "slope")}
    return found | {f"edited_{key}": edited[key] for key in ("value", "slope", "input_slope")}


def freeze_processed():
    """The features of TransformerLens's own activations, after it has changed the weights."""
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers("gpt2", hf_model=make_tiny("gpt2"), device="cpu")
    bridge.enable_compatibility_mode()
    _, cache = bridge.run_with_cache(torch.tensor([cases.IDS]))
    changes = dict.fromkeys(["center_writing_weights", "fold_value_biases", "fold_ln"], True)
    for folder, site in cases.PROCESSED.items():
        hook = hook_of(site)
        sae = saelens_file(folder, {}, 96, hook_name=hook, model_from_pretrained_kwargs=changes)
        x = cache[hook][0].flatten(1)
        features, output = run_by_saelens(sae)(x, lambda features: features)
        yield folder, {"features": features, "error": x - output, "input": x}


if __name__ == "__main__":
    shutil.rmtree(cases.FOLDER, ignore_errors=True)
    results = {folder: freeze(folder, case) for folder, case in cases.CASES.items()}
    results |= dict(freeze_processed())
    arrays = {f"{name}.{key}": each for name in results for key, each in results[name].items()}
    save("saes", {key: each.detach().numpy() for key, each in arrays.items()})
