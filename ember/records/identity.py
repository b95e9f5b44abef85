"""Which model file a run used."""

import re
import zlib
from functools import cached_property
from typing import Any

from ember.convert.sources import describe_origin, ollama_name
from ember.formats.gguf_reader import GGUFFile
from ember.formats.mapped_file import sha256_of
from ember.formats.recorded_paths import recorded_path
from ember.formats.vocabulary import CARRIED_KEY
from ember.readings import reading_version

_LONGEST_ARRAY = 256  # No model has this many layers, and every model has more tokens.
_FOLDERS = re.compile(r"\A(/|[A-Z]:\\).+[/\\](?=.)")


def _is_bulky(key: str, value: list[object] | str) -> bool:
    return key == CARRIED_KEY if isinstance(value, str) else len(value) > _LONGEST_ARRAY


def without_folders(metadata: dict[str, Any]) -> dict[str, Any]:
    """A key can hold a path on the file's maker's machine, as `quantize.imatrix.file` does."""
    return {
        key: _FOLDERS.sub(".../", value) if isinstance(value, str) else value
        for key, value in metadata.items()
    }


class ModelIdentity:
    """A model file's hash and description. Each is computed when first asked for, and kept."""

    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        self.path = file.path.absolute()
        self.stamps = tuple(mapping.stamp for mapping in file.mappings)
        #: The version under which the file's keys were read.
        self.reading_version = reading_version()

    @cached_property
    def sha256(self) -> str:
        return sha256_of(self._file.mappings)

    @property
    def location(self) -> dict[str, Any]:
        """The file's `path` and `sha256`, and `hub` or `ollama_name` if it came from there."""
        origin, name = describe_origin(self.path, self.sha256), ollama_name(self.path)
        location = {"path": recorded_path(self.path), "sha256": self.sha256}
        return location | ({"hub": origin} if origin else {"ollama_name": name} if name else {})

    @property
    def in_brief(self) -> dict[str, Any]:
        return self.location | {"file_size_bytes": sum(stamp.size for stamp in self.stamps)}

    @cached_property
    def description(self) -> dict[str, Any]:
        """A manifest's `model`. The hash proves a match; the checksums locate a mismatch."""
        metadata = {
            key: {"length": len(value)}
            if isinstance(value, list | str) and _is_bulky(key, value)
            else value
            for key, value in self._file.metadata.items()
        }
        self._file.require_unchanged()
        tensors = self._file.tensors.items()
        checksums = {name: f"{zlib.crc32(tensor.data.data):08x}" for name, tensor in tensors}
        factors = {
            name.removesuffix("weight") + "scale": f"{zlib.crc32(tensor.factors.data):08x}"
            for name, tensor in tensors
            if tensor.factors is not None
        }
        self._file.require_unchanged()  # A file that is cut short meanwhile reads as zeros.
        return {
            **self.in_brief,
            "architecture": metadata["general.architecture"],
            "gguf_metadata": without_folders(metadata),
            "tensor_crc32": checksums,
            **({"factor_crc32": factors} if factors else {}),
        }
