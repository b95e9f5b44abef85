"""Rewrites tape/*.npz from PyTorch's autograd. It does not import ember.

In the environment of regenerate.py:

    USE_HUB_KERNELS=0 python tests/frozen/regenerate_tape.py [NAME ...]
"""

import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from regenerate import REAL, load_real, make_tiny, save
from regenerate_gradients import held_norms, relp
from taps_inkling import taps_of

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import tape_cases as cases
import tiny

HELD_STAGES = {"norms": [], "patterns": ["pattern"], "mlps": ["neurons", "expert_weights"]}


def hold_the_input(module, inputs):
    return inputs[0].detach(), *inputs[1:]


@contextmanager
def held_without_a_site(model):
    """The experts' inputs, a shared expert's gate, and Gemma 4's per-layer gate."""
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith((".experts", ".shared_expert_gate", ".per_layer_input_gate")):
                stack.enter_context(module.register_forward_pre_hook(hold_the_input))
        yield


def linearize(model, ids, rule, holds):
    with ExitStack() as stack:
        if rule == "relp":
            stack.enter_context(relp(model))
        elif "norms" in holds:
            stack.enter_context(held_norms(model))
        if "mlps" in holds:
            stack.enter_context(held_without_a_site(model))
        return taps_of(model, ids, held=[stage for hold in holds for stage in HELD_STAGES[hold]])


def without_unseen_keys(taps, site, seeds):
    """A key that a row cannot see has no score or weight, and so it takes no seed."""
    layer, _, stage = site.rpartition(":")
    if stage not in ("scores", "pattern"):
        return seeds
    if layer in taps.indexed:  # A key that an indexer dropped has both: the score is a constant.
        return seeds * np.tri(seeds.shape[-1], dtype=bool)[:, None]
    return seeds * np.isfinite(taps.values[f"{layer}:scores"])


def vjp(taps, seeds, at):
    """For each site of `at`, the gradients of all the seeds. Each seed has a pass of its own."""
    seeds = {site: without_unseen_keys(taps, site, each) for site, each in seeds.items()}
    outputs, inputs = [taps.tensors[site] for site in seeds], [taps.zeros[site] for site in at]
    passes = [
        torch.autograd.grad(
            outputs,
            inputs,
            list(map(torch.tensor, each)),
            retain_graph=True,
            materialize_grads=True,
        )
        for each in zip(*seeds.values(), strict=True)
    ]
    return [torch.stack(each).numpy() for each in zip(*passes, strict=True)]


def freeze(name):
    if name in REAL:
        model, ids = load_real(REAL[name]), tiny.frozen(name)["ids"].tolist()
    else:
        model, ids = make_tiny(name), tiny.IDS
    model.requires_grad_(False)
    arrays = {}
    for setting, (rule, holds) in cases.settings(name).items():
        taps = linearize(model, ids, rule, holds)
        shapes = {site: values.shape for site, values in taps.values.items()}
        for question, (seeds, at) in cases.questions(name, shapes).items():
            projections = [cases.project(each) for each in vjp(taps, seeds, at)]
            arrays[f"{setting}.{question}"] = np.array(projections, np.float32)
    return arrays


if __name__ == "__main__":
    for name in sys.argv[1:] or [*tiny.ALL_CONFIGS, *cases.REAL]:
        save(f"tape/{name}", freeze(name))
