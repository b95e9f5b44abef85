"""An image or a clip as one projector reads it."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ember.formats.json_files import Json
from ember.formats.metadata import Metadata
from ember.media.medium import Floats, Medium

IMAGE_SLOT = "<image>"


def tower_of(medium: Medium) -> str:
    return medium._tower


@dataclass(frozen=True, eq=False)
class Prepared:
    """`keys` are the projector's, under its tower."""

    medium: Medium
    keys: Metadata

    def layout(self) -> list[str | None]:
        """Text, and None wherever the rows of a piece go."""
        return self.medium._layout(self.keys)

    def pieces(self) -> Iterator[Floats]:
        """The input of each pass of the encoder."""
        return self.medium._pieces(self.keys)

    def rows(self, encoder: Hashable, encode: Callable[[], Floats]) -> Floats:
        """The medium keeps each encoder's rows for as long as both live."""
        if encoder not in (known := self.medium._encoded):
            known[encoder] = encode()
        return known[encoder]

    @cached_property
    def description(self) -> Json:
        """For a manifest. What the encoder reads depends on the libraries that prepared it."""
        running, medium = hashlib.sha256(), self.medium
        for piece in self.pieces():
            running.update(piece.tobytes())
        return {
            "kind": type(medium).__name__.lower(),
            "path": medium.path and str(medium.path),
            "sha256": medium.sha256,
            "input_sha256": running.hexdigest(),
            "options": medium._options(),
        }
