"""Rewrites the .npz files beside it from transformers. It does not import ember.

In an environment of its own, with torch, transformers and gguf:

    python tests/frozen/regenerate.py [NAME ...]
"""

import copy
import json
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import tiny

REAL = {"real_gpt2": "openai-community/gpt2", "real_smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TEXT = (
    "When John and Mary went to the shops in 1987, John gave the bag to Mary. "
    "The capital of France is Paris, naïvely called “the city of light”."
    "\n\ndef add(a, b):\n    return"
)
STORY = "Once upon a time, in a village by the sea,"


def record_sites(model, ids):
    """Every site of docs/hooks.md, from module hooks and the attention function's arguments."""
    sites = {}
    kind = model.config.model_type

    def keep(site, tensor):
        sites[site] = (tensor[0] if isinstance(tensor, tuple) else tensor)[0].numpy().copy()

    def before(module, site):
        module.register_forward_pre_hook(lambda _, inputs: keep(site, inputs))

    def after(module, site):
        module.register_forward_hook(lambda _, inputs, output: keep(site, output))

    for i, layer in enumerate(model.transformer.h if kind == "gpt2" else model.model.layers):
        if kind == "gpt2":
            parts = layer.attn, layer.ln_2, layer.mlp.c_proj, layer.mlp
        elif kind.startswith("gemma"):
            parts = layer.post_attention_layernorm, layer.pre_feedforward_layernorm
            parts += layer.mlp.down_proj, layer.post_feedforward_layernorm
        else:
            parts = layer.self_attn, layer.post_attention_layernorm, layer.mlp.down_proj, layer.mlp
        before(layer, f"{i}:before_layer")
        after(parts[0], f"{i}:after_attention")
        before(parts[1], f"{i}:mid_layer")
        before(parts[2], f"{i}:neurons")
        after(parts[3], f"{i}:after_mlp")
        after(layer, f"{i}:after_layer")
    before(model.lm_head, "before_logits")

    source = sys.modules[type(model).__module__]
    attend = source.eager_attention_forward

    def spy(module, query, key, value, *args, **kwargs):
        heads, pattern = attend(module, query, key, value, *args, **kwargs)
        seen = {"query": query, "key": key, "value": value, "pattern": pattern}
        if getattr(module, "is_kv_shared_layer", False):
            del seen["key"], seen["value"]
        for stage, tensor in seen.items():
            if kind == "llama" and stage in ("query", "key"):  # GGUF interleaves the two halves.
                tensor = torch.stack(tensor.chunk(2, dim=-1), dim=-1).flatten(-2)
            if kind == "gemma3_text" and stage == "query":  # GGUF folds the scale into the norm.
                tensor = tensor * (module.head_dim / model.config.query_pre_attn_scalar) ** 0.5
            keep(f"{module.layer_idx}:{stage}", tensor.transpose(1, 2))
        keep(f"{module.layer_idx}:heads", heads)
        return heads, pattern

    source.eager_attention_forward = spy
    keep("after_logits", model(torch.tensor([ids])).logits)
    source.eager_attention_forward = attend
    return sites


def summary(model, ids, count):
    sites = record_sites(model, ids)
    return sites, {
        "sites": np.array(list(sites), "S"),
        "shapes": np.array([str(values.shape) for values in sites.values()], "S"),
        "samples": np.array([tiny.sample(site, values, count) for site, values in sites.items()]),
    }


def freeze_tiny(name):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(tiny.CONFIGS[name]))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    for key, shape in shapes.items():
        model.state_dict()[key].copy_(torch.from_numpy(tiny.weight(key, shape)))
    layout = json.dumps({"shapes": shapes, "config": json.loads(config.to_json_string())})
    sites, arrays = summary(model.eval(), tiny.IDS, 128)
    if name == "gemma4":
        tokenizer = tiny.make_tokenizer(name)[0]
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, bos_token="<bos>"
        )
        options = {"chat_template": tiny.TEMPLATE, "add_generation_prompt": True, "mood": "<é>"}
        chats = [tokenizer.apply_chat_template(m, **options)["input_ids"] for m in tiny.CHATS]
        arrays["chats"] = np.array(json.dumps(chats))
    return arrays | {"layout": np.array(layout.encode()), "last_logits": sites["after_logits"][-1]}


def greedy(model, ids, count):
    return model.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :]


def freeze_real(repo):
    """With the weights that a Q8_0 file holds: every matrix but the positions, rounded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        repo, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(repo)
    ids = tokenizer(TEXT).input_ids
    prompt = tokenizer(STORY, return_tensors="pt").input_ids
    unrounded = {
        "story": np.array(STORY),
        "story_f32": np.array(tokenizer.decode(greedy(model, prompt, 40))),
        "loss_f32": model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.numpy(),
    }
    if tokenizer.chat_template:
        chats = [tokenizer.apply_chat_template(m, add_generation_prompt=True) for m in tiny.CHATS]
        unrounded["chats"] = np.array(json.dumps([chat["input_ids"] for chat in chats]))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for key, tensor in model.named_parameters():
        if tensor.ndim == 2 and "wpe" not in key:
            rows = tensor.T if ".c_" in key else tensor  # GPT-2's Conv1D stores (in, out).
            blocks = gguf.quants.quantize(rows.contiguous().numpy(), q8_0)
            rows.copy_(torch.from_numpy(gguf.quants.dequantize(blocks, q8_0)))
    continued = greedy(model, torch.tensor([ids]), 12)
    sites, arrays = summary(model, ids, 64)
    # All the logits would take 10 MB. They are this times the embedding, so tests rebuild them.
    return arrays | {
        "before_logits": sites["before_logits"],
        "text": np.array(TEXT),
        "ids": np.array(ids),
        "greedy": continued.numpy(),
        **unrounded,
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [*tiny.CONFIGS, *REAL]:
        arrays = freeze_real(REAL[name]) if name in REAL else freeze_tiny(name)
        made_with = f"transformers {transformers.__version__}, torch {torch.__version__}"
        np.savez_compressed(tiny.FROZEN / f"{name}.npz", made_with=np.array(made_with), **arrays)
