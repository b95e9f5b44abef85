"""What tests and frozen/regenerate_saes.py must agree on. Imports no ember or torch."""

import json
from typing import NamedTuple

import numpy as np
import tiny
from gradient_cases import seeded
from safetensors.numpy import save_file

FOLDER = tiny.FROZEN / "saes"
IDS = tiny.IDS[:6]
N_FEATURES = 24
#: The frozen edit doubles every third feature, and then adds SHIFT to all.
DOUBLED = range(0, N_FEATURES, 3)
SHIFT = seeded("shift", N_FEATURES) / 4
WEIGHTS = seeded("weights", tiny.VOCAB_SIZE)


class Case(NamedTuple):
    model: str
    reads: str
    writes: str | None = None


_SCOPE = "layer_1/width_16k/average_l0_2"
#: By folder.
CASES = {
    "standard": Case("llama3", "1:before_layer"),
    "no_bias_bfloat16": Case("llama3", "0:after_layer"),
    "layer_norm": Case("llama3", "0:mid_layer"),
    "constant_norm": Case("llama3", "0:after_attention"),
    "scaled": Case("llama3", "0:after_layer"),
    "jumprelu_float16": Case("llama3", "0:heads"),
    "gated": Case("llama3", "0:neurons"),
    "topk": Case("llama3", "1:after_layer"),
    "topk_by_norm": Case("llama3", "0:after_mlp"),
    "abstopk": Case("llama3", "0:pre_activation"),
    "transcoder": Case("llama3", "0:mlp_normalized", "0:after_mlp"),
    "skip_transcoder": Case("llama3", "0:mid_layer", "0:after_mlp"),
    "jumprelu_skip_transcoder": Case("llama3", "1:mlp_normalized", "1:after_mlp"),
    f"gemma-scope-2b-pt-res/{_SCOPE}": Case("gemma3", "1:after_layer"),
    f"gemma-scope-2b-pt-transcoders/{_SCOPE}": Case("gemma3", "1:mlp_normalized", "1:after_mlp"),
    "gemma-scope-2/attn_out/layer_2": Case("gemma3", "2:heads"),
    "gemma-scope-2/transcoder/layer_2_affine": Case("gemma3", "2:mlp_input", "2:after_mlp"),
    "sparsify/layers.0": Case("llama3", "0:after_layer"),
    "sparsify/layers.0.self_attn": Case("llama3", "0:after_attention"),
    "sparsify/layers.1.mlp": Case("llama3", "1:mlp_input", "1:after_mlp"),
}
QWEN_SCOPE = "SAE-Res-Qwen3-1.7B-Base-W32K-L0_5/layer1.sae.pt"
#: Those of frozen/regenerate_sae_layouts.py, by their places in LAYOUTS.
LAYOUTS = tiny.FROZEN / "sae_layouts"
LAYOUT_CASES = {
    **dict.fromkeys(
        [
            "AutoEncoder",
            "AutoEncoderNew",
            "AutoEncoderTopK",
            "BatchTopKSAE",
            "MatryoshkaBatchTopKSAE",
            "GatedAutoEncoder",
            "JumpReluAutoEncoder",
        ],
        Case("llama3", "0:after_layer"),
    ),
    QWEN_SCOPE: Case("llama3", "1:after_layer"),
    "L0M": Case("llama3", "0:after_mlp"),
    "L0R-distill": Case("llama3", "0:after_layer"),
}
#: For the tiny GPT-2, as TransformerLens changes it.
PROCESSED = {"centered": "1:before_layer", "folded": "1:heads"}
SCALING_FACTOR = 0.3


def write_sae(folder, tensors, hook="blocks.1.hook_resid_pre", **settings):
    """A folder in SAELens's format."""
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {name: np.ascontiguousarray(each, np.float32) for name, each in tensors.items()}
    save_file(arrays, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"hook_name": hook} | settings))
    return folder


def write_old_sparsify(parent, tensors, run=None, own=None):
    """A coder as sparsify saved it before February 2025. `run` is for the run's config.json."""
    (folder := parent / "layers.1.mlp").mkdir(parents=True)
    named = {"encoder.weight": tensors["W_enc"].T, "encoder.bias": tensors["b_enc"]}
    named |= {name: tensors[name] for name in ("W_dec", "b_dec")}
    arrays = {name: np.ascontiguousarray(each, np.float32) for name, each in named.items()}
    save_file(arrays, folder / "sae.safetensors")
    settings = {"normalize_decoder": True, "k": 2, "multi_topk": False}
    (folder / "cfg.json").write_text(json.dumps(settings | (own or {})))
    if run is not None:
        (parent / "config.json").write_text(json.dumps({"sae": settings} | run))
    return folder


def random_tensors(width, n_features=N_FEATURES, seed=""):
    return {
        "W_enc": seeded(f"W_enc{seed}", width, n_features) / np.sqrt(width),
        "b_enc": seeded("b_enc", n_features) / 4 - 0.5,
        "W_dec": seeded(f"W_dec{seed}", n_features, width) / 4,
        "b_dec": seeded("b_dec", width) / 4,
    }


def exact_tensors(width):
    """Features i and width + i are the positive and the negative part of column i."""
    decoder = np.vstack([np.eye(width), -np.eye(width)])
    biases = {"b_enc": np.zeros(2 * width), "b_dec": np.zeros(width)}
    return {"W_enc": decoder.T, "W_dec": decoder} | biases
