"""Rewrites published.npz from transformers. Run it as regenerate.py is run."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import published
import tiny


def freeze_tokenizer(seed, folder):
    published.write_tokenizer(seed, folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return {
        "texts": [tokenizer(text).input_ids for text in published.texts(seed)],
        "chat": tokenizer.apply_chat_template(published.chat(seed))["input_ids"],
    }


def freeze_checkpoint(case, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        published.write_checkpoint(case, folder), dtype=torch.float32, attn_implementation="eager"
    )
    return published.some_logits(model(torch.tensor([published.IDS])).logits[0])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as root:
        results = {
            f"tokenizer_{seed}": freeze_tokenizer(seed, Path(root, str(seed)))
            for seed in range(published.N_TOKENIZERS)
        }
        results |= {
            case: freeze_checkpoint(case, Path(root, case)) for case in published.CHECKPOINTS
        }
    results["made_with"] = f"transformers {transformers.__version__}, torch {torch.__version__}"
    arrays = {name: np.array(json.dumps(result).encode()) for name, result in results.items()}
    np.savez_compressed(tiny.FROZEN / "published.npz", **arrays)
