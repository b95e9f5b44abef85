"""Rewrites sae_layouts/: dictionary_learning's, Qwen-Scope's and Llama Scope's files and values.

It does not import ember. dictionary_learning writes and runs its own. Qwen-Scope has no library,
and PyPI has no lm-saes as old as Llama Scope, so those are written here and run by sae-lens.
In the environment of regenerate_saes.py, with sae-lens 6.61.5 and dictionary-learning 0.1.0:

    python tests/frozen/regenerate_sae_layouts.py
"""

import json
import math
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import sae_lens
import torch
from dictionary_learning import dictionary, training, utils
from dictionary_learning.trainers import (
    batch_top_k,
    gdm,
    jumprelu,
    matryoshka_batch_top_k,
    standard,
    top_k,
)
from regenerate import save
from regenerate_saes import S, cases, freeze, hook_of, random, run_by_saelens
from sae_lens.loading import pretrained_sae_loaders as loaders
from safetensors.torch import save_file

D, AVERAGE_NORM = 42, 11.25
TRAINERS = {
    "AutoEncoder": (standard.StandardTrainer, {}),
    "AutoEncoderNew": (standard.StandardTrainer, {"dict_class": dictionary.AutoEncoderNew}),
    "AutoEncoderTopK": (top_k.TopKTrainer, {"k": 5}),
    "BatchTopKSAE": (batch_top_k.BatchTopKTrainer, {"k": 5}),
    "MatryoshkaBatchTopKSAE": (
        matryoshka_batch_top_k.MatryoshkaBatchTopKTrainer,
        {"k": 5, "group_fractions": [0.25, 0.75]},
    ),
    "GatedAutoEncoder": (gdm.GatedSAETrainer, {}),
    "JumpReluAutoEncoder": (jumprelu.JumpReluTrainer, {}),
}


def tensor(folder, name, *shape):
    if not shape:
        return torch.tensor(0.4)
    return torch.from_numpy(random(folder, name, *shape))


def dictionary_coder(name, case):
    kind, settings = TRAINERS[name]

    @torch.no_grad()
    def trainer(**given):
        """The tensors keep the strides that the library gave them."""
        made = kind(**given)
        for key, each in made.ae.state_dict().items():
            if each.is_floating_point():
                each.copy_(tensor(name, key, *each.shape))
        return made

    settings = settings | {"trainer": trainer, "activation_dim": D, "dict_size": S, "layer": 0}
    settings |= {"steps": 9000, "lm_name": "tiny", "submodule_name": "resid_post_layer_0"}
    with tempfile.TemporaryDirectory() as run:
        training.trainSAE([], [settings | {"device": "cpu"}], 0, save_dir=run, device="cpu")
        folder = shutil.copytree(Path(run, "trainer_0"), cases.LAYOUTS / name)
    config = json.loads((folder / "config.json").read_text())
    if config["trainer"]["dict_class"] != name:  # No trainer names AutoEncoderNew.
        config["trainer"]["dict_class"] = name
        (folder / "config.json").write_text(json.dumps(config, indent=4))
    # Otherwise its loader multiplies each feature by its decoder's norm, which SAELens does not.
    with mock.patch.object(dictionary.AutoEncoder, "normalize_decoder"):
        sae, _ = utils.load_dictionary(folder, "cpu")
    return lambda x, edit: (features := edit(sae.encode(x)), sae.decode(features))


def by_saelens(load, repo, inside, root, factor=None):
    def local(repo_id, filename, subfolder="", **_):
        return root / subfolder / filename

    def converter(*_, **__):
        config, state, _ = load(repo, inside, "cpu", False, {"d_in": D, "d_sae": S} | FLOAT32)
        return config, state

    with mock.patch.object(loaders, "hf_hub_download", local):
        sae = sae_lens.SAE.load_from_disk(root, converter=converter)
    if factor:  # As from_pretrained does, with the one from its list.
        sae.fold_activation_norm_scaling_factor(factor)
    return run_by_saelens(sae)


FLOAT32 = {"dtype": "float32"}


def qwen_coder(name, case):
    (path := cases.LAYOUTS / name).parent.mkdir()
    shapes = {"W_enc": (S, D), "W_dec": (D, S), "b_enc": (S,), "b_dec": (D,)}
    torch.save({key: tensor(name, key, *shape) for key, shape in shapes.items()}, path)
    repo = f"Qwen/{path.parent.name}"
    return by_saelens(loaders.qwen_scope_sae_huggingface_loader, repo, path.name, path.parent)


def llama_coder(name, case):
    folder, hook = cases.LAYOUTS / name, hook_of(case.reads)
    shapes = {"encoder.weight": (S, D), "decoder.weight": (D, S)}
    shapes |= {"encoder.bias": (S,), "decoder.bias": (D,)}
    state = {key: tensor(name, key, *shape) for key, shape in shapes.items()}
    config = {"hook_point_in": hook, "hook_point_out": hook, "d_model": D, "act_fn": "jumprelu"}
    config |= {"apply_decoder_bias_to_pre_encoder": False, "norm_activation": "dataset-wise"}
    if name.endswith("distill"):
        load = loaders.llama_scope_r1_distill_sae_huggingface_loader
        weights, settings = "sae_weights.safetensors", "config.json"
        state["log_jumprelu_threshold"] = tensor(name, "threshold", S).log()
        state[f"dataset_average_activation_norm.{hook}"] = torch.tensor(AVERAGE_NORM)
        config |= {"expansion_factor": 1, "sparsity_include_decoder_norm": False}
    else:
        load = loaders.llama_scope_sae_huggingface_loader
        weights, settings = "checkpoints/final.safetensors", "hyperparams.json"
        state["decoder.weight"] *= torch.linspace(0.3, 3, S)
        state = {key: each.bfloat16() for key, each in state.items()}
        config |= {"d_sae": S, "jump_relu_threshold": 0.75, "sparsity_include_decoder_norm": True}
        config["dataset_average_activation_norm"] = dict.fromkeys(["in", "out"], AVERAGE_NORM)
    (folder / weights).parent.mkdir(parents=True)
    save_file(state, folder / weights)
    (folder / settings).write_text(json.dumps(config, indent=4))
    return by_saelens(load, "fnlp/any", name, cases.LAYOUTS, math.sqrt(D) / AVERAGE_NORM)


if __name__ == "__main__":
    shutil.rmtree(cases.LAYOUTS, ignore_errors=True)
    arrays = {}
    for name, case in cases.LAYOUT_CASES.items():
        other = qwen_coder if name == cases.QWEN_SCOPE else llama_coder
        found = freeze(name, case, dictionary_coder if name in TRAINERS else other)
        arrays |= {f"{name}.{key}": each.detach().numpy() for key, each in found.items()}
    save("sae_layouts", arrays)
