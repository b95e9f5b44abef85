"""From a checkpoint's tensor names to GGUF's."""

import gguf

_HYPER_CONNECTIONS = {
    f"model.{module}.{matrix}": f"{name}_{part}"
    for module, name in {
        "layers.{}.attn_hyper_connection": "blk.{}.hc_attn",
        "layers.{}.mlp_hyper_connection": "blk.{}.hc_ffn",
        "hyper_connection_mixer": "output_hc",
    }.items()
    for matrix, part in {
        "hc_norm": "norm",
        "input_mix_weight_down": "down",
        "input_mix_weight_up": "up",
        "block_inject_weight": "inject",
    }.items()
}
_IN_QWEN4_LAYERS = {
    **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
    **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
    **{f"ple.{x}": f"ple_{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}
# For an architecture that the `gguf` package does not know yet: a known one whose names it shares,
# and its own. {} stands for a layer.
_NEWER: dict[str, tuple[str, dict[str, str]]] = {
    "qwen4exp": (
        "qwen35moe",
        _HYPER_CONNECTIONS
        | {f"model.layers.{{}}.{x}": f"blk.{{}}.{name}" for x, name in _IN_QWEN4_LAYERS.items()},
    ),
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
