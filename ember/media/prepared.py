"""An image or a clip as one projector reads it."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ember.formats.json_files import Json
from ember.formats.metadata import Metadata
from ember.formats.recorded_paths import recorded_path
from ember.formats.tensors import Floats
from ember.media.medium import Medium


@dataclass(frozen=True, eq=False)
class Prepared:
    """`keys` is the projector's metadata under `clip.vision` or `clip.audio`."""

    medium: Medium
    keys: Metadata

    def layout(self) -> list[str | None]:
        """The medium's place in a prompt: its marks as text, and None for each piece's rows."""
        return self.medium._layout(self.keys)

    def pieces(self) -> Iterator[Floats]:
        """The encoder's input for each piece: a tile of an image, or 30 seconds of a clip."""
        return self.medium._pieces(self.keys)

    def rows(self, encoder: Hashable, encode: Callable[[], Floats]) -> Floats:
        """The medium keeps each encoder's rows for as long as both live."""
        if encoder not in (known := self.medium._encoded):
            known[encoder] = encode()
        return known[encoder]

    @cached_property
    def description(self) -> Json:
        """A manifest's entry. It hashes the encoder's input, which depends on Pillow or soxr."""
        running, medium = hashlib.sha256(), self.medium
        for piece in self.pieces():
            running.update(piece.tobytes())
        return {
            "kind": type(medium).__name__.lower(),
            "path": medium.path and recorded_path(medium.path),
            "sha256": medium.sha256,
            "input_sha256": running.hexdigest(),
            "options": medium._options(),
        }
