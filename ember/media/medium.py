"""What an image and a clip have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.formats.metadata import Metadata
from ember.formats.output import as_input
from ember.formats.tensors import Floats

IMAGE_SLOT = "<image>"

_MAX_FILE_BYTES = 1 << 30


class Medium(ABC):
    """An image or a clip. `sha256` is of the file at `path`, or of the values if that is None."""

    _tower: ClassVar[str]
    path: Path | None = None
    sha256: str

    def __init__(self) -> None:
        #: The embedding rows that each encoder has made of it.
        self._encoded: WeakKeyDictionary[Any, Floats] = WeakKeyDictionary()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_encoded"}

    def __setstate__(self, state: dict[str, object]) -> None:
        Medium.__init__(self)
        vars(self).update(state)

    @property
    def _name(self) -> str:
        return str(self.path or self.sha256[:12])

    def _read(self, path: str | os.PathLike[str]) -> bytes:
        self.path = as_input(Path(path).absolute())
        try:
            if self.path.stat().st_size > _MAX_FILE_BYTES:
                raise EmberError(f"{path} is larger than 1 GiB: save a smaller version of it")
            with self.path.open("rb") as file:
                data = file.read(_MAX_FILE_BYTES)
        except OSError as error:
            raise EmberError(f"cannot read {path}: {error.strerror or error}") from error
        self.sha256 = hex_sha256(data)
        return data

    def _identify(self, values: NDArray[Any]) -> None:
        self.sha256 = hex_sha256(f"{values.shape}".encode() + values.tobytes())

    @abstractmethod
    def _options(self) -> Json:
        """The arguments, besides the source, that would make the same medium again."""

    @abstractmethod
    def _layout(self, keys: Metadata) -> list[str | None]:
        """The medium's place in a prompt: its marks as text, and None for each piece's rows."""

    @abstractmethod
    def _pieces(self, keys: Metadata) -> Iterator[Floats]:
        """The encoder's input for each piece: a tile of an image, or 30 seconds of a clip."""


def tower_of(medium: Medium) -> str:
    """The kind of encoder that reads the medium: "vision" or "audio"."""
    return medium._tower
