"""Finds a checkpoint's experts, which transformers has stored one by one and also stacked."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ember.convert.checkpoint import StoredTensor
from ember.convert.family import Family
from ember.errors import EmberError

_NAME = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.(mlp\.)?experts\.((?P<expert>\d+)\.)?"
    r"(?P<part>gate_up|gate|up|down)_proj(\.weight)?"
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
    """Each matrix that the tensor holds, with its GGUF name and its expert."""
    found = _NAME.fullmatch(family.source_name(tensor.name) or "")
    assert found is not None
    parts, expert = found["part"].split("_"), found["expert"]
    hidden, width = family.size("hidden_size"), family.expert_size
    shape: tuple[int, ...] = (hidden, width) if parts == ["down"] else (len(parts) * width, hidden)
    shape = shape if expert else (family.n_experts, *shape)
    if tensor.shape != shape:
        raise EmberError(
            f"tensor {tensor.name!r} has shape {tensor.shape}, but config.json implies {shape}"
        )
    each = {int(expert): tensor.array()} if expert else dict(enumerate(tensor.array()))
    for number, whole in each.items():
        n_rows = len(whole) // len(parts)
        for i, part in enumerate(parts):
            name = f"blk.{int(found['layer'])}.ffn_{part}_exps.weight"
            yield name, number, whole[i * n_rows : (i + 1) * n_rows]


def expert_tensors(family: Family, stored: list[StoredTensor]) -> dict[str, ExpertTensor]:
    """By GGUF name. Gate and up are kept apart, which every version of llama.cpp can read."""
    if "expert_count" not in family.keys:
        return {}
    layers = range(family.size("num_hidden_layers"))
    names = dict.fromkeys(f"blk.{i}.ffn_{part}_exps.weight" for i in layers for part in _PARTS)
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
