"""GGUF tensors that a family makes of parts of stored ones, such as a table's shards."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ember.convert.checkpoint import StoredTensor
from ember.convert.family import Family


@dataclass(frozen=True)
class RowBlocks:
    """A matrix whose rows are those of its `parts`. It may be far larger than memory."""

    name: str
    parts: list[NDArray[Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.parts)), *self.parts[0].shape[1:]


def assembled(family: Family, stored: list[StoredTensor]) -> dict[str, RowBlocks]:
    """By GGUF name. This may add to the family's `keys`."""
    arrays = {
        source: tensor.data.view("<i8") if tensor.dtype == "I64" else tensor.array()
        for tensor in stored
        if (source := family.source_name(tensor.name)) and family.assembles(source)
    }
    return {name: RowBlocks(name, parts) for name, parts in family.assemble(arrays).items()}
