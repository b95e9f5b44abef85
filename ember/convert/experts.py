"""Finds a checkpoint's experts, which transformers has stored one by one and also stacked."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.convert.checkpoint import StoredTensor
from ember.convert.family import Family
from ember.errors import EmberError

_NAME = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.(mlp\.)?experts\.((?P<expert>\d+)\.)?"
    r"(?P<part>gate_up|gate|up|down)_proj(\.weight|(?P<bias>_bias))?"
)
_PARTS = ("gate", "up", "down")


@dataclass(frozen=True)
class ExpertTensor:
    """One of GGUF's stacked tensors, as a view of each expert's part of the checkpoint."""

    name: str
    parts: list[NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.parts), *self.parts[0].shape


def is_expert(family: Family, name: str) -> bool:
    return "expert_count" in family.keys and bool(_NAME.fullmatch(family.source_name(name) or ""))


def _views(family: Family, tensor: StoredTensor) -> Iterator[tuple[str, int, NDArray[Any]]]:
    """Each matrix or bias that the tensor holds, with its GGUF name and its expert."""
    found = _NAME.fullmatch(family.source_name(tensor.name) or "")
    assert found is not None
    parts, expert, is_bias = found["part"].split("_"), found["expert"], bool(found["bias"])
    hidden, width = family.size("hidden_size"), family.expert_size
    n_out, n_in = (hidden, width) if parts == ["down"] else (len(parts) * width, hidden)
    matrix = (n_in, n_out) if family.interleaved_experts else (n_out, n_in)
    shape = (*(() if expert else [family.n_experts]), *([n_out] if is_bias else matrix))
    if tensor.shape != shape:
        raise EmberError(
            f"tensor {tensor.name!r} has shape {tensor.shape}, but config.json implies {shape}"
        )
    each = {int(expert): tensor.array()} if expert else dict(enumerate(tensor.array()))
    for number, whole in each.items():
        if family.interleaved_experts:
            views = [whole.T[i :: len(parts)] for i in range(len(parts))]
        else:
            views = np.split(whole, len(parts))
        for part, view in zip(parts, views, strict=True):
            suffix = "bias" if is_bias else "weight"
            yield f"blk.{int(found['layer'])}.ffn_{part}_exps.{suffix}", number, view


def expert_tensors(family: Family, stored: list[StoredTensor]) -> dict[str, ExpertTensor]:
    """By GGUF name. Gate and up are kept apart, which every version of llama.cpp can read."""
    if "expert_count" not in family.keys:
        return {}
    layers = range(family.size("num_hidden_layers"))
    suffixes = ("weight", "bias") if family.interleaved_experts else ("weight",)
    names = dict.fromkeys(
        "blk.{}.ffn_{}_exps.{}".format(*each) for each in product(layers, _PARTS, suffixes)
    )
    views, sources = defaultdict[str, dict[int, NDArray[Any]]](dict), {}
    for tensor in stored:
        for name, expert, view in _views(family, tensor) if is_expert(family, tensor.name) else ():
            if name not in names or expert >= family.n_experts:
                raise EmberError(f"tensor {tensor.name!r} has no place in config.json's model")
            if expert in views[name]:
                raise EmberError(f"the checkpoint has expert {expert} of {name} twice")
            views[name][expert], sources[name] = view, tensor.name
    for name in names:
        if len(views[name]) < family.n_experts:
            expert = min(set(range(len(views[name]) + 1)) - views[name].keys())
            raise EmberError(f"the checkpoint has no tensor for expert {expert} of {name}")
    experts = range(family.n_experts)
    return {name: ExpertTensor(sources[name], [views[name][i] for i in experts]) for name in names}
