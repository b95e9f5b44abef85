"""Finds a checkpoint's experts, which transformers has stored one by one and also stacked."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ember.convert.checkpoint import StoredTensor
from ember.convert.family import Family
from ember.errors import EmberError

_NAME = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.((mlp|feed_forward|block_sparse_moe)\.)?experts\."
    r"((?P<expert>\d+)\.)?((?P<part>gate_up|gate|up|down)_proj|(?P<numbered>w[123]))"
    r"(\.weight|_(?P<kind>bias|blocks|scales))?"
)
_NUMBERED = {"w1": "gate", "w3": "up", "w2": "down"}
_PARTS = ("gate", "up", "down")


@dataclass(frozen=True)
class ExpertTensor:
    """One of GGUF's stacked tensors, as a view of each expert's part of the checkpoint."""

    name: str
    parts: list[NDArray[Any]]
    #: For MXFP4: each part's [rows, blocks] exponents. A part is then [rows, blocks, 16] bytes.
    scales: list[NDArray[np.uint8]] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.scales:
            n_rows, n_blocks = self.scales[0].shape
            return len(self.parts), n_rows, 32 * n_blocks
        return len(self.parts), *self.parts[0].shape

    @property
    def dtypes(self) -> set[str]:
        return {part.dtype.name for part in self.parts}

    @property
    def packed_as(self) -> Type | None:
        """The type of `packed`, for experts that stay quantized as they were published."""
        return Type.MXFP4 if self.scales else None

    def each_part(self) -> Iterator[NDArray[Any]]:
        return iter(self.parts)

    def packed(self) -> NDArray[np.uint8]:
        """A checkpoint's byte j has a block's values 2j and 2j + 1, and GGUF's has j and j + 16."""
        assert self.scales
        blocks = np.empty((len(self.parts), *self.scales[0].shape, 17), np.uint8)
        for own, part, scales in zip(blocks, self.parts, self.scales, strict=True):
            first, second = part[..., :8], part[..., 8:]
            own[..., 0] = scales
            own[..., 1::2] = (first & 0x0F) | (second << 4)
            own[..., 2::2] = (first >> 4) | (second & 0xF0)
        return blocks


def is_expert(family: Family, name: str) -> bool:
    return "expert_count" in family.keys and bool(_NAME.fullmatch(family.source_name(name) or ""))


def _views(family: Family, tensor: StoredTensor) -> Iterator[tuple[str, int, NDArray[Any]]]:
    """Each expert's array in a stored tensor, as (GGUF name, expert, view).

    The name ends in the array's kind: weight, bias, blocks or scales.
    """
    found = _NAME.fullmatch(family.source_name(tensor.name) or "")
    assert found is not None
    parts = (found["part"] or _NUMBERED[found["numbered"]]).split("_")
    expert, kind = found["expert"], found["kind"] or "weight"
    hidden, width = family.size("hidden_size"), family.expert_size
    n_out, n_in = (hidden, width) if parts == ["down"] else (len(parts) * width, hidden)
    is_transposed = family.interleaved_experts and kind == "weight"
    shape = (() if expert else (family.n_experts,)) + {
        "weight": (n_in, n_out) if is_transposed else (n_out, n_in),
        "bias": (n_out,),
        "blocks": (n_out, n_in // 32, 16),
        "scales": (n_out, n_in // 32),
    }[kind]
    if tensor.shape != shape:
        raise EmberError(
            f"tensor {tensor.name!r} has shape {tensor.shape}, but config.json implies {shape}"
        )
    array = tensor.codes() if kind in ("blocks", "scales") else tensor.array()
    for number, stored in [(int(expert), array)] if expert else enumerate(array):
        whole = stored.T if is_transposed else stored
        if family.interleaved_experts:
            views = [whole[i :: len(parts)] for i in range(len(parts))]
        else:
            views = np.split(whole, len(parts))
        for part, view in zip(parts, views, strict=True):
            yield f"blk.{int(found['layer'])}.ffn_{part}_exps.{kind}", number, view


def _collect(
    family: Family, stored: list[StoredTensor], names: list[str]
) -> dict[str, ExpertTensor]:
    """Every expert's part of each of `names`, which must be all that the checkpoint has."""
    views: dict[str, dict[int, NDArray[Any]]] = {name: {} for name in names}
    sources = {}
    for tensor in stored:
        if not is_expert(family, tensor.name):
            continue
        for name, expert, view in _views(family, tensor):
            if name not in views or expert >= family.n_experts:
                raise EmberError(f"tensor {tensor.name!r} has no place in config.json's model")
            if expert in views[name]:
                raise EmberError(f"the checkpoint has expert {expert} of {name} twice")
            views[name][expert], sources[name] = view, tensor.name
    for name, found in views.items():
        if len(found) < family.n_experts:
            expert = min(set(range(len(found) + 1)) - found.keys())
            raise EmberError(f"the checkpoint has no tensor for expert {expert} of {name}")
    experts = range(family.n_experts)
    return {name: ExpertTensor(sources[name], [views[name][i] for i in experts]) for name in names}


def expert_tensors(family: Family, stored: list[StoredTensor]) -> dict[str, ExpertTensor]:
    """By GGUF name. Gate and up are kept apart, which llama.cpp reads in every family."""
    if "expert_count" not in family.keys:
        return {}
    layers = family.expert_layers
    stacks = [f"blk.{layer}.ffn_{part}_exps" for layer, part in product(layers, _PARTS)]
    kinds = ["blocks", "scales"] if family.mxfp4_experts else ["weight"]
    if family.interleaved_experts:
        kinds.append("bias")
    found = _collect(family, stored, [f"{stack}.{kind}" for stack, kind in product(stacks, kinds)])
    if family.mxfp4_experts:
        for stack in stacks:
            blocks, scales = found.pop(f"{stack}.blocks"), found.pop(f"{stack}.scales")
            found[f"{stack}.weight"] = replace(blocks, scales=scales.parts)
    return found
