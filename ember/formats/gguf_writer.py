"""Writes a GGUF file whole or not at all."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ember.formats.output import whole_file

if TYPE_CHECKING:
    import gguf


def write_gguf(
    path: Path,
    header: "gguf.GGUFWriter",
    tensors: Iterable[Iterable[NDArray[Any]]],
    replaces_gguf: bool,
) -> None:
    """Write `header`, which has the keys and an entry for each tensor, and then the tensors.

    Each comes in pieces. The gguf package would write them with `ndarray.tofile`, which can miss
    that the disk is full.
    """
    with whole_file(path, is_model=replaces_gguf) as draft:
        try:
            header.write_header_to_file(draft)
            header.write_kv_data_to_file()
            header.write_ti_data_to_file()
        finally:
            header.close()
        with draft.open("ab") as file:
            header.write_padding(file, file.tell())
            for pieces in tensors:
                header.write_padding(file, sum(file.write(piece.data) for piece in pieces))
