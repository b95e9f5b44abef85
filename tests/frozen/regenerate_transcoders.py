"""Rewrites transcoders/: tiny random sets that circuit-tracer writes, and what it computes.

It does not import ember. Gemma Scope 2's files are written here, and read by circuit-tracer's
loaders. With circuit-tracer 0.4.1:

    python tests/frozen/regenerate_transcoders.py
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from circuit_tracer.transcoder import cross_layer_transcoder as crossing
from circuit_tracer.transcoder import single_layer_transcoder as single
from circuit_tracer.transcoder.activation_functions import JumpReLU, TopK

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from transcoder_sets import HOOKS, write_set

FOLDER = Path(__file__).parent / "transcoders"
#: Those of the tiny Gemma 3.
N_LAYERS, WIDTH = 6, 42
N_FEATURES, N_ROWS = 6, 2
HERE = {"device": torch.device("cpu"), "dtype": torch.float32}


def saved(name, coders, kind, dtype):
    """Some of the random thresholds are negative."""
    for key, parameter in coders.named_parameters():
        parameter.data = torch.randn(parameter.shape) / (1 if "threshold" in key else 4)
    coders.to(dtype).to_safetensors(str(FOLDER / name))
    config = {"model_kind": kind, "feature_input_hook": HOOKS[0], "feature_output_hook": HOOKS[1]}
    (FOLDER / name / "config.yaml").write_text(yaml.dump(config))
    return coders.float()


def per_layer(name, activation, skip, dtype):
    each = {
        n: single.SingleLayerTranscoder(WIDTH, N_FEATURES, activation(), n, skip, **HERE)
        for n in range(N_LAYERS)
    }
    return saved(name, single.TranscoderSet(each, *HOOKS), "transcoder_set", dtype)


def cross_layer(name, activation, dtype):
    sizes = N_LAYERS, N_FEATURES, WIDTH
    coders = crossing.CrossLayerTranscoder(*sizes, activation, lazy_decoder=False, **HERE)
    return saved(name, coders, "cross_layer_transcoder", dtype)


def gemma_scope(name):
    options = {"layout": "gemma-scope-2", "skip": True, "dtype": "BF16", "n_active": 3}
    write_set(FOLDER / name, N_LAYERS, WIDTH, N_FEATURES, True, **options)
    # This loader leaves out the last path that it is given.
    paths = {n: str(FOLDER / name / f"params_layer_{n}.safetensors") for n in range(N_LAYERS + 1)}
    return crossing.load_gemma_scope_2_clt(paths, **HERE).float()


@torch.no_grad()
def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.manual_seed(0)
    sets = {
        "jumprelu": per_layer(
            "jumprelu", lambda: JumpReLU(torch.zeros(N_FEATURES)), False, torch.float32
        ),
        "topk_skip": per_layer("topk_skip", lambda: TopK(4), True, torch.bfloat16),
        "cross_layer": cross_layer("cross_layer", "jump_relu", torch.float16),
        "gemma_scope_2": gemma_scope("gemma_scope_2"),
    }
    found = {"inputs": (x := torch.randn(N_LAYERS, N_ROWS, WIDTH))}
    for name, coders in sets.items():
        found[f"{name}.features"] = features = coders.encode(x)
        found[f"{name}.outputs"] = coders.decode(features, x)
    np.savez_compressed(FOLDER / "expected.npz", **{k: v.numpy() for k, v in found.items()})


if __name__ == "__main__":
    main()
