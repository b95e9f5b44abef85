"""Rewrites the .npz files beside it from transformers. It does not import ember.

In an environment of its own, with torch, transformers and gguf:

    python tests/frozen/regenerate.py [NAME ...]
"""

import copy
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from taps_inkling import taps_of

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import tiny

REAL = {
    "real_gpt2": "openai-community/gpt2",
    "real_smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "real_pythia": "EleutherAI/pythia-70m",
}
TEXT = (
    "When John and Mary went to the shops in 1987, John gave the bag to Mary. "
    "The capital of France is Paris, naïvely called “the city of light”."
    "\n\ndef add(a, b):\n    return"
)
STORY = "Once upon a time, in a village by the sea,"


def summary(model, ids, count):
    sites = taps_of(model, ids).values
    return sites, {
        "sites": np.array(list(sites), "S"),
        "shapes": np.array([str(values.shape) for values in sites.values()], "S"),
        "samples": np.array([tiny.sample(site, values, count) for site, values in sites.items()]),
    }


def weight_shapes(model):
    shapes = {key: list(x.shape) for key, x in model.state_dict().items() if x.is_floating_point()}
    if getattr(model.config, "tie_word_embeddings", False):
        del shapes["lm_head.weight"]
    return shapes


def make_tiny(name):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(tiny.ALL_CONFIGS[name]))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    if name.startswith("qwen4"):  # By default, the order of the indexer's ties is left to chance.
        source = sys.modules[type(model).__module__]
        source.select_topk_indices = partial(source.select_topk_indices, deterministic=True)
    for key, shape in weight_shapes(model).items():
        model.state_dict()[key].copy_(torch.from_numpy(tiny.weight(key, shape)))
    return model.eval()


def published_names(model):
    """For each tensor that transformers saves as it is, the name under which it does."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        saved = {x.tobytes(): name for name, x in load_file(f"{folder}/model.safetensors").items()}
    own = {name: x.numpy().tobytes() for name, x in model.state_dict().items()}
    return {name: saved[values] for name, values in own.items() if values in saved}


def freeze_tiny(name):
    model = make_tiny(name)
    config = json.loads(model.config.to_json_string())
    integers = {key: x.tolist() for key, x in model.state_dict().items() if x.dtype == torch.long}
    layout = {"shapes": weight_shapes(model), "config": config}
    layout = json.dumps(layout | ({"integers": integers} if integers else {}))
    sites, arrays = summary(model, tiny.IDS, 128)
    untapped = model(torch.tensor([tiny.IDS])).logits[0]
    np.testing.assert_allclose(sites["after_logits"], untapped, atol=2e-5)
    if name == "inkling":
        arrays["published"] = np.array(json.dumps(published_names(model)).encode())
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


def load_real(repo):
    return transformers.AutoModelForCausalLM.from_pretrained(
        repo, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def round_to_q8_0(model):
    """Gives it the weights that a Q8_0 file holds: every matrix but the positions, rounded."""
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for key, tensor in model.named_parameters():
        if tensor.ndim == 2 and "wpe" not in key:
            rows = tensor.T if ".c_" in key else tensor  # GPT-2's Conv1D stores (in, out).
            blocks = gguf.quants.quantize(rows.contiguous().numpy(), q8_0)
            rows.copy_(torch.from_numpy(gguf.quants.dequantize(blocks, q8_0)))
    return model


def freeze_real(repo):
    model = load_real(repo)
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
    round_to_q8_0(model)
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


def save(name, arrays):
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}"
    np.savez_compressed(tiny.FROZEN / f"{name}.npz", made_with=np.array(made_with), **arrays)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [*tiny.ALL_CONFIGS, *REAL]:
        save(name, freeze_real(REAL[name]) if name in REAL else freeze_tiny(name))
