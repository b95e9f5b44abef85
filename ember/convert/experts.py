"""Finds a checkpoint's experts, which transformers has stored one by one and also stacked."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ember.convert.checkpoint import StoredTensor
from ember.convert.family import Family
from ember.convert.row_blocks import RowBlocks
from ember.errors import EmberError

_NAME = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.((mlp|feed_forward|block_sparse_moe)\.)?experts\."
    r"((?P<expert>\d+)\.)?((?P<part>gate_up|gate|up|down)_proj|(?P<numbered>w[123]))"
    r"(\.weight|_(?P<kind>bias|blocks|scales))?"
)
_NUMBERED = {"w1": "gate", "w3": "up", "w2": "down"}
_PARTS = ("gate", "up", "down")


def in_gguf_order(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Reorder blocks of 4-bit values, where the last axis has the n bytes of one block.

    A checkpoint's byte j has the values 2j and 2j + 1, and GGUF's has j and j + n.
    """
    first, second = np.split(codes, 2, axis=-1)
    moved = np.empty(codes.shape, np.uint8)
    moved[..., 0::2] = (first & 0x0F) | (second << 4)
    moved[..., 1::2] = (first >> 4) | (second & 0xF0)
    return moved


def _as_mxfp4(codes: RowBlocks, scales: RowBlocks) -> RowBlocks:
    """Put each block's exponent before the 16 bytes that hold its 32 values."""

    def packed() -> Iterator[NDArray[np.uint8]]:
        for values, exponents in zip(codes.blocks(), scales.blocks(), strict=True):
            yield np.concatenate([exponents[..., None], in_gguf_order(values)], axis=-1)

    n_experts, n_rows, n_blocks = scales.shape
    shape = n_experts, n_rows, 32 * n_blocks
    return RowBlocks(codes.name, shape, codes.dtypes, packed, Type.MXFP4)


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
    tensor.require_shape(shape)
    array = tensor.codes() if kind in ("blocks", "scales") else tensor.array()
    for number, stored in [(int(expert), array)] if expert else enumerate(array):
        whole = stored.T if is_transposed else stored
        if family.interleaved_experts:
            views = [whole[i :: len(parts)] for i in range(len(parts))]
        else:
            views = np.split(whole, len(parts))
        for part, view in zip(parts, views, strict=True):
            yield f"blk.{int(found['layer'])}.ffn_{part}_exps.{kind}", number, view


def _collect(family: Family, stored: list[StoredTensor], names: list[str]) -> dict[str, RowBlocks]:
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
    stacks = {}
    for name, found in views.items():
        if len(found) < family.n_experts:
            expert = min(set(range(len(found) + 1)) - found.keys())
            raise EmberError(f"the checkpoint has no tensor for expert {expert} of {name}")
        parts = [found[expert] for expert in range(family.n_experts)]
        stacks[name] = RowBlocks.of_views(sources[name], (len(parts), *parts[0].shape), parts)
    return stacks


def expert_tensors(family: Family, stored: list[StoredTensor]) -> dict[str, RowBlocks]:
    """The experts, by GGUF name. Gate and up stay apart, which llama.cpp reads in any family."""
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
            found[f"{stack}.weight"] = _as_mxfp4(blocks, scales)
    return found
