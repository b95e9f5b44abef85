"""A tensor of the GGUF file, in the form in which the converter writes it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray


class RowBlocks(NamedTuple):
    """A tensor that is read one block of rows at a time, since it may be far larger than memory.

    A block is an expert's matrix, a table's shard, or the whole of an ordinary tensor.
    """

    #: The name by which messages call the tensor.
    name: str
    shape: tuple[int, ...]
    #: NumPy's names for the types of the blocks.
    dtypes: set[str]
    blocks: Callable[[], Iterable[NDArray[Any]]]
    #: If set, the blocks are bytes of this type, and stay quantized as they were published.
    packed_as: Type | None = None

    @classmethod
    def of_views(cls, name: str, shape: tuple[int, ...], views: list[NDArray[Any]]) -> "RowBlocks":
        return cls(name, shape, {view.dtype.name for view in views}, lambda: views)
