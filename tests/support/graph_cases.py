"""The model, transcoders and prompt whose graphs are frozen. It imports no ember or torch."""

import tiny
from safetensors.numpy import save_file
from transcoder_sets import write_set

N_LAYERS, WIDTH, N_FEATURES = 4, 96, 40
CONFIG = tiny.CONFIGS["llama"] | {"num_hidden_layers": N_LAYERS}
IDS = tiny.IDS[:7]
#: The options of `write_set`.
SETS = {
    "per_layer": {"skip": True},
    "top_k": {"activation": "topk", "hooks": ("ln2.hook_normalized", "hook_mlp_out")},
    "cross_layer": {"cross_layer": True, "hooks": ("hook_resid_mid", "hook_mlp_out")},
}


def weights():
    """Those of the tiny llama, with more layers."""
    shapes = {
        key.replace("layers.0.", f"layers.{layer}."): shape
        for key, shape in tiny.layout("llama")["shapes"].items()
        for layer in range(N_LAYERS)
    }
    return {key: tiny.weight(key, shape) for key, shape in shapes.items()}


def write_checkpoint(folder):
    tiny.write_checkpoint("llama", folder, CONFIG)
    save_file(weights(), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_transcoders(name, folder):
    return write_set(folder, N_LAYERS, WIDTH, N_FEATURES, n_active=5, **SETS[name])
