"""Rewrites adapters.npz from PEFT, and adapter-*.gguf by llama.cpp. It does not import ember.

In an environment of its own, with torch, transformers and peft:

    python tests/frozen/regenerate_adapters.py PATH/TO/llama.cpp/convert_lora_to_gguf.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import lora_cases
import tiny

FOR_LLAMA_CPP = {"llama": "f32", "own_head": "f16", "gptneox": "f16"}


def base_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )


def as_peft_saves_it(base, settings, folder):
    config = peft.LoraConfig(**lora_cases.PLAIN | settings)
    peft.get_peft_model(base_model(base), config).save_pretrained(folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    saved = json.loads((folder / "adapter_config.json").read_text())
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return {"config": saved | {"base_model_name_or_path": None}, "shapes": shapes}


def results(base, adapter):
    """Some logits, and the gradient of the last position's first logit at the first MLP."""
    model, seen = peft.PeftModel.from_pretrained(base_model(base), adapter).eval(), []
    first = next(module for name, module in model.named_modules() if name.endswith(".0.mlp"))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad_()))
    [logits] = model(torch.tensor([lora_cases.IDS])).logits
    [[gradient]] = torch.autograd.grad(logits[-1, 0], seen)
    return logits[::4, ::5].detach().numpy(), gradient[::4].numpy()


def main(converter):
    frozen = {}
    for name, (model, settings) in lora_cases.CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            base, adapter = tiny.write_checkpoint(model, Path(scratch, "base")), Path(scratch, name)
            saved = as_peft_saves_it(base, settings, adapter)
            tensors = lora_cases.weights(saved, model)
            lora_cases.write_adapter(adapter, tensors, saved["config"])
            frozen[f"{name}.saved"] = np.array(json.dumps(saved), "S")
            frozen[f"{name}.logits"], frozen[f"{name}.gradient"] = results(base, adapter)
            if name in FOR_LLAMA_CPP:
                base_model(base).save_pretrained(base)  # The converter wants its "architectures".
                options = ["--base", base, "--outtype", FOR_LLAMA_CPP[name], "--outfile"]
                output = tiny.FROZEN / f"adapter-{name}.gguf"
                subprocess.run([sys.executable, converter, adapter, *options, output], check=True)
    np.savez_compressed(tiny.FROZEN / "adapters.npz", **frozen)


if __name__ == "__main__":
    main(sys.argv[1])
