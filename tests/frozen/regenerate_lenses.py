"""Rewrites lenses/: files that torch, TransformerLens and tuned-lens write, and what they compute.

It does not import ember. In the environment of regenerate.py, with transformer-lens 4.5 and
tuned-lens 0.2:

    python tests/frozen/regenerate_lenses.py
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from regenerate import save
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import JacobianLens
from transformers import AutoModelForCausalLM
from tuned_lens import TunedLens, model_surgery

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import lens_cases as cases
import tiny

TYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool"


def write_tensors():
    grid = torch.tensor(cases.values(3, 4))
    linear = torch.nn.Linear(4, 3)
    linear.load_state_dict({"weight": grid, "bias": grid[:, 0]})
    saved = {
        "types": {name: (4 * grid + 5).to(getattr(torch, name)) for name in TYPES.split()},
        "views": [grid, grid.T, grid[1:, ::2], grid[2, 1], grid[0].expand(2, 4), grid[:0]],
        "transposed_bfloat16": grid.bfloat16().T,
        "state": linear.state_dict(),
        "parameter": linear.weight,
        "plain": {7: None, -(2**40): (True, 1.5, "é"), "nested": {"list": [1, [2]]}},
    }
    torch.save(saved, cases.FOLDER / "tensors.pt")
    torch.save(saved, cases.FOLDER / "protocol-4.pt", pickle_protocol=4)
    torch.save(grid, cases.FOLDER / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(linear, cases.FOLDER / "module.pt")
    torch.save(grid._neg_view(), cases.FOLDER / "negated.pt")
    torch.serialization.set_crc32_options(False)
    torch.save(grid, cases.FOLDER / "no-checksums.pt")
    torch.serialization.set_crc32_options(True)


def fitted(folder):
    model = TransformerBridge.boot_transformers(str(folder), device="cpu")
    model.to_tokens = lambda ids: torch.tensor([ids])
    prompts, length = cases.PROMPTS, cases.MAX_TOKENS
    return model, JacobianLens.fit(model, prompts, corpus="ids", max_seq_len=length)


def matrices_of(lens):
    return torch.stack(list(lens.jacobians.values())).numpy()


def jacobian_logits(model, path):
    options = {"positions": cases.POSITIONS, "return_full_logits": True}
    read = JacobianLens.load(path).readout(model, torch.tensor([cases.READ]), **options)
    return np.stack([read.lens_logits[layer] for layer in range(cases.N_LAYERS)])


@torch.no_grad()
def tuned_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model_surgery._transformer_lens_available = False  # It looks for a class that 4.0 removed.
    lens = TunedLens.from_model(model)
    for name, array in lens.layer_translators.state_dict().items():
        array.copy_(torch.tensor(tiny.weight(name, array.shape)))
    lens.save(cases.FOLDER / "tuned")
    streams = model(torch.tensor([cases.READ]), output_hidden_states=True).hidden_states[:-1]
    return np.stack([lens(h, layer)[0, cases.POSITIONS] for layer, h in enumerate(streams)])


if __name__ == "__main__":
    cases.FOLDER.mkdir(exist_ok=True)
    write_tensors()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder = cases.write_checkpoint(Path("tiny-gpt2"))
        model, lens = fitted(folder)
        lens.save(path := str(cases.FOLDER / "jacobian.pt"))
        arrays = {"gpt2": matrices_of(lens), "jacobian_logits": jacobian_logits(model, path)}
        arrays["llama"] = matrices_of(fitted(tiny.write_checkpoint("llama", Path("llama")))[1])
        save("lenses/expected", arrays | {"tuned_logits": tuned_logits(folder)})
