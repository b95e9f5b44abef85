"""A LoRA adapter in the terms of a GGUF model, whichever format it came in."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.mapped_file import MappedFile, hex_sha256, sha256_of
from ember.formats.recorded_paths import recorded_path
from ember.formats.tensors import Tensor

#: The output head goes by this name even in a file that uses the embedding for it.
HEAD = "output.weight"
EMBEDDING = "token_embd.weight"

_ROWS_AT_ONCE = 32


class Update(NamedTuple):
    """What an adapter adds to one matrix, `factor` * `up` @ `down`. `up` is [out, rank].

    `down` is [rank, in]. For a table it is [entries, rank], and is looked up as the table is.
    """

    down: Tensor
    up: Tensor
    factor: float
    is_for_table: bool

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix that it is added to."""
        if self.is_for_table:
            return self.down.shape[0], self.up.shape[0]
        return self.up.shape[0], self.down.shape[1]

    def added_to(
        self, values: NDArray[np.float32], rows: slice | NDArray[np.int32]
    ) -> NDArray[np.float32]:
        """`values`, which are these `rows` of the matrix, with the update added.

        The ranks are summed one after another, and not by BLAS, so that every machine gets the same
        bits.
        """
        if self.is_for_table:
            left, right = self.down.dequantize(rows), self.up.dequantize(slice(None)).T
        else:
            left, right = self.up.dequantize(rows), self.down.dequantize(slice(None))
        scaled, out = right.astype(np.float64, order="C") * self.factor, np.empty_like(values)
        for first in range(0, len(values), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            total = values[part].astype(np.float64)
            for column, row in zip(left[part].T, scaled, strict=True):
                total += np.outer(column, row)
            out[part] = total
        return out


def stored_as(name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """The matrix of a model's file that an update of this name adds to."""
    return tensors.get(EMBEDDING if name == HEAD and HEAD not in tensors else name)


def ranked(down: Tensor, up: Tensor, is_for_table: bool, path: Path) -> int:
    """The rank of a pair of tensors, which must agree on it."""
    if (
        len(down.shape) != 2
        or len(up.shape) != 2
        or down.shape[1 if is_for_table else 0] != up.shape[1]
    ):
        raise EmberError(
            f"{path}: tensors {down.name!r} and {up.name!r} have the shapes {down.shape} and "
            f"{up.shape}, so they are no pair of matrices of one rank"
        )
    return up.shape[1]


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that was added to a model, as `Model.adapters` lists it.

    Attributes:
        path: Its GGUF file or its PEFT folder.
        strength: What its effect is multiplied by.
    """

    path: Path
    strength: float
    #: The update of each matrix, by its GGUF name. The updates' factors include the strength.
    updates: Mapping[str, Update] = field(repr=False)
    file: MappedFile = field(repr=False)
    #: The hash of a PEFT folder's adapter_config.json.
    config_sha256: str | None = field(default=None, repr=False)
    #: The model that it says it was trained on.
    base_name: str = field(default="", repr=False)

    @cached_property
    def sha256(self) -> str:
        """The SHA-256 of the file with the weights."""
        return sha256_of([self.file])

    @property
    def fingerprint(self) -> str:
        """A hash of its files and its strength: all that can change a result."""
        deciding = [self.sha256, self.config_sha256, self.strength]
        return hex_sha256(json.dumps(deciding).encode())

    def describe(self) -> Json:
        """The adapter's path, hashes and strength, as manifests and extractions record them."""
        from ember.formats import hub

        origin = hub.origin_of(self.path)
        return {
            "path": recorded_path(self.path),
            **({"hub_name": str(origin)} if origin else {}),
            "sha256": self.sha256,
            "config_sha256": self.config_sha256,
            "strength": self.strength,
        }
