"""From a checkpoint's tensor names to GGUF's."""

import gguf

# For an architecture that the `gguf` package does not know yet: a known one whose names it shares,
# and its own. {} stands for a layer.
_NEWER: dict[str, tuple[str, dict[str, str]]] = {
    "lfm3": (
        "lfm2",
        {
            "model.embedding_norm": "output_norm",
            "model.layers.{}.self_attn.g_proj": "blk.{}.attn_gate",
            "model.layers.{}.self_attn.gate_proj": "blk.{}.attn_gate",
            "model.layers.{}.post_operator_norm": "blk.{}.post_attention_norm",
            "model.layers.{}.post_ffn_norm": "blk.{}.post_ffw_norm",
        },
    ),
}


def tensor_names(architecture: str, n_layers: int) -> gguf.TensorNameMap:
    kin, own = _NEWER.get(architecture, (architecture, {}))
    [known] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kin)
    names = gguf.get_tensor_name_map(known, n_layers)
    for source, name in own.items():
        for layer in range(n_layers):  # Nothing here reads the kind of tensor.
            names.mapping[source.format(layer)] = gguf.MODEL_TENSOR.OUTPUT, name.format(layer)
    return names
