"""llama.cpp's control-vector GGUF: `direction.N` is added to the output of layer N, from 1 up."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.gguf_reader import open_gguf
from ember.formats.gguf_writer import write_gguf
from ember.formats.suffixes import check_suffix

Directions = dict[int, NDArray[np.float32]]

_ARCHITECTURE = "controlvector"


def read_control_vector(path: Path) -> tuple[Directions, str]:
    """The file's directions, and the family that it says they are for.

    As in llama.cpp, `direction.3.0` and `direction.3.1` are added together for layer 3. Only ember
    reads a direction with a row for each stream.
    """
    file, directions = open_gguf(path), Directions()
    for name, tensor in file.tensors.items():
        match = re.fullmatch(r"direction\.([1-9]\d{0,5})(\D.*)?", name)
        if not match or len(tensor.shape) > 2:
            raise EmberError(f"{path} is not a control vector: it has a tensor {name!r}")
        layer, direction = int(match[1]), tensor.vector().reshape(tensor.shape).copy()
        if directions.get(layer, direction).shape != direction.shape:
            raise EmberError(f"{path} has directions of two widths for layer {layer}")
        directions[layer] = directions[layer] + direction if layer in directions else direction
    file.require_unchanged()
    return directions, file.metadata.text(f"{_ARCHITECTURE}.model_hint", "")


def write_control_vector(path: Path, directions: Directions, family: str) -> None:
    import gguf

    check_suffix(path, ".gguf")
    if 0 in directions:
        raise EmberError("a control-vector file cannot hold a direction for layer 0")
    writer = gguf.GGUFWriter(None, _ARCHITECTURE)
    writer.add_string(f"{_ARCHITECTURE}.model_hint", family)
    writer.add_int32(f"{_ARCHITECTURE}.layer_count", len(directions))
    for layer, direction in directions.items():
        writer.add_tensor_info(
            f"direction.{layer}", direction.shape, direction.dtype, direction.nbytes
        )
    tensors = ([np.ascontiguousarray(direction)] for direction in directions.values())
    write_gguf(path, writer, tensors, holds_control_vector(path))


def holds_control_vector(path: Path) -> bool:
    """Whether this file is a control vector, which another may replace, unlike a model."""
    try:
        return path.is_file() and bool(read_control_vector(path)[0])
    except EmberError:
        return False
