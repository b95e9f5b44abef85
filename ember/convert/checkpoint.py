"""A transformers checkpoint: config.json and mapped safetensors files."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.convert.families import family_of
from ember.convert.inputs import SETTINGS
from ember.errors import EmberError
from ember.formats import hub
from ember.formats.hub_names import parse_name
from ember.formats.json_files import Json, read_json
from ember.formats.mapped_file import MappedFile
from ember.formats.safetensors_reader import safetensors_in

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8]

    def array(self) -> NDArray[Any]:
        """A view of the stored values. BF16 comes as uint16, so `widen` whatever is read of it."""
        if self.dtype not in _DTYPES:
            raise EmberError(f"tensor {self.name!r} has the unsupported type {self.dtype}")
        return self.data.view(_DTYPES[self.dtype]).reshape(self.shape)

    def require_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise EmberError(
                f"tensor {self.name!r} has shape {self.shape}, but config.json implies {shape}"
            )

    def codes(self) -> NDArray[np.uint8]:
        """A view of a tensor whose bytes are not numbers, such as MXFP4's blocks."""
        if self.dtype != "U8":
            raise EmberError(f"tensor {self.name!r} has the type {self.dtype}, and must have U8")
        return self.data.reshape(self.shape)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Json

    def tensors(self) -> list[StoredTensor]:
        return [StoredTensor(*entry) for file in self.files for entry in safetensors_in(file)]

    @cached_property
    def files(self) -> list[MappedFile]:
        return [MappedFile(path, is_gguf=False) for path in self._weight_files()]

    def resolve(self, type: str) -> str:
        """Turns "auto" into the type of all the matrices, if they have only one. NVFP4 counts."""
        if type != "auto" or any(each.name.endswith("_weight_amax") for each in self.tensors()):
            return type
        stored = {tensor.dtype for tensor in self.tensors() if len(tensor.shape) > 1}
        floats = {"F32" if dtype == "F64" else dtype for dtype in stored & _DTYPES.keys()}
        return floats.pop().lower() if len(floats) == 1 else type

    def _weight_files(self) -> list[Path]:
        """The weights, as transformers chooses: config.json's file, the whole, then the index."""
        if (named := self.config.get("transformers_weights")) is not None:
            return self._files_of(str(named))
        for name in ("model.safetensors", _INDEX):
            if (self.folder / name).exists():
                return self._files_of(name)
        paths = sorted(self.folder.glob("model*.safetensors"))
        if not paths:
            raise EmberError(f"{self.folder} holds no model.safetensors")
        if len({re.sub(r"-\d+-of-", "-of-", path.name) for path in paths}) > 1:
            raise EmberError(
                f"{self.folder} holds {', '.join(path.name for path in paths):.300}, which are "
                "not one model's parts: name the one to convert model.safetensors"
            )
        return paths

    def _files_of(self, name: str) -> list[Path]:
        if not name.endswith(".json"):
            return [self.folder / name]
        shards = read_json(self.folder / name).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise EmberError(f"{self.folder / name} has no weight_map")
        return [self.folder / shard for shard in sorted(set(map(str, shards.values())))]


def find_checkpoint(source: str) -> Checkpoint:
    """The checkpoint in a folder or on the hub. An unknown model is refused before its download."""
    folder = Path(source)
    if folder.is_dir():
        if not (folder / "config.json").exists():
            if (folder / "adapter_config.json").exists():
                raise EmberError(f"{folder} is an adapter: give it to with_adapter, or with --lora")
            raise EmberError(
                f"{folder} is a folder without config.json: name a checkpoint or a GGUF file"
            )
        return Checkpoint(folder.resolve().name, folder, read_json(folder / "config.json"))
    if folder.exists() or (name := parse_name(source)) is None or name.file:
        raise EmberError(f"{source} is neither a folder nor a hub id such as owner/repo")
    try:
        config = hub.download_latest(name._replace(file="config.json"))
        family_of(read_json(config))
        commit = (hub.origin_of(config) or name).revision  # The weights must be that config's.
        folder = hub.download_matching(name.repo, [*SETTINGS, "model*.safetensors*"], commit)
        if not any(folder.glob("*.safetensors")):
            raise EmberError(f"{source} holds no model.safetensors")
    except EmberError:
        hub.refuse_gguf_repository(name)
        raise
    return Checkpoint(name.repo.partition("/")[2], folder, read_json(folder / "config.json"))
