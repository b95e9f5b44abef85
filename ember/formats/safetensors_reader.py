"""Finds the tensors in a mapped safetensors file. The library's own loader lacks bfloat16."""

import json
from collections.abc import Iterator

import numpy as np
import safetensors
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.mapped_file import MappedFile


def safetensors_in(
    file: MappedFile,
) -> Iterator[tuple[str, str, tuple[int, ...], NDArray[np.uint8]]]:
    """Each tensor's name, type, shape and bytes."""
    try:
        safetensors.safe_open(file.path, "numpy")  # Checks the offsets, shapes and types.
    except (OSError, safetensors.SafetensorError) as error:
        raise EmberError(f"cannot read {file.path}: {error}") from error
    start = 8 + int.from_bytes(file.data[:8], "little")
    text, data = file.data[8:start], np.frombuffer(file.data, np.uint8)[start:]
    file.require_unchanged()
    for name, entry in json.loads(text).items():
        if name != "__metadata__":
            yield name, entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])]
