"""Random PEFT adapters for the tiny models, the same everywhere. Imports no ember or torch."""

import json
import re

import tiny
from safetensors.numpy import save_file

IDS = tiny.IDS[:23]
# The tiny model, and the settings of adapter_config.json.
CASES = {
    "llama": ("llama", {"target_modules": ["q_proj", "k_proj", "v_proj", "down_proj"]}),
    "patterns": (
        "llama3",
        {
            "target_modules": r".*\.[qko]_proj|.*1\.mlp\.(up|gate)_proj",
            "use_rslora": True,
            "rank_pattern": {"k_proj": 5, r"^model.layers.1.mlp.*": 1},
            "alpha_pattern": {"layers.0.self_attn.q_proj": -2, "proj": 50, "o_proj": 0.5},
        },
    ),
    "one_layer": ("qwen2", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
    "tied_embedding": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "tied_head": ("qwen3", {"target_modules": ["lm_head", "k_proj"]}),
    "kept_tied": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "always_tied": ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "own_head": ("llama2_linear", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "gpt2": (
        "gpt2",
        {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "wpe"], "fan_in_fan_out": True},
    ),
    "gemma3": ("gemma3_scaled", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
    "gemma4": ("gemma4", {"target_modules": r".*(_proj|projection|_gate|embed_tokens.*)"}),
    "gptneox": (
        "gptneox",
        {"target_modules": r".*(query_key_value|dense.*|embed_in|embed_out|lm_head)"},
    ),
    "phi3": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj", "o_proj"]}),
    **{
        name: (name, {"target_modules": ["q_proj", "k_proj", "gate_proj"]})
        for name in ("gemma2", "olmo2", "mistral3", "smollm3")
    },
    **{
        name: (name, {"target_modules": ["q_proj", "k_proj", "o_proj"]})
        for name in ("qwen3moe", "olmoe", "gpt_oss")
    },
    "qwen35": ("qwen35_awkward", {"target_modules": r".*(_proj|in_proj_\w+)"}),
    "qwen35moe": ("qwen35moe", {"target_modules": r".*(in_proj_z|shared_expert(_gate|\.up_proj))"}),
}
PLAIN = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 2}


def weights(saved, base):
    """A copy of one of the `base` model's own tensors has that one's values."""
    shapes, tied = saved["shapes"], saved["config"]["ensure_weight_tying"]

    def values(name, shape):
        if ".base_layer." not in name:
            return tiny.weight(name, shape) * (8 if "embedding_A" in name else 0.5)
        own = name.removeprefix("base_model.model.").replace(".base_layer", "")
        own_shapes = tiny.layout(base)["shapes"]
        if own not in own_shapes:  # A tied head.
            own = next(key for key in own_shapes if re.search(r"(embed_tokens|wte)\.", key))
        return tiny.weight(own, shape)

    found = {name: values(name, shape) for name, shape in shapes.items()}
    if tied:  # PEFT saves the embedding's matrices a second time, as the head's.
        for head, table in ("AB", "BA"):
            shared = found[f"base_model.model.model.embed_tokens.lora_embedding_{table}"]
            found[f"base_model.model.lm_head.lora_{head}.weight"] = shared.T.copy()
    return found


def write_adapter(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_case(name, folder, config=(), tensors=()):
    """As PEFT saved it, with any changes. None removes a tensor."""
    saved = json.loads(tiny.frozen("adapters")[f"{name}.saved"].item())
    arrays = weights(saved, CASES[name][0]) | dict(tensors)
    kept = {key: array for key, array in arrays.items() if array is not None}
    return write_adapter(folder, kept, saved["config"] | dict(config))
