"""A picture, and its tiles as SmolVLM's processor cuts them."""

import io
import math
import os
import warnings
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ember.errors import EmberError, flag
from ember.extras import require
from ember.formats.json_files import Json
from ember.formats.metadata import Metadata
from ember.formats.tensors import Floats
from ember.media.medium import Medium
from ember.readings import is_first_reading

_MAX_PIXELS = 80_000_000
_MAX_TILES_ACROSS = 6  # The vocabulary names no more.
_FENCE = "<fake_token_around_image>"


def _pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "image", "an image")


def _with_8_bits(picture: Any) -> Any:
    """Pillow's own conversion would clip 16-bit grey, and not scale it."""
    values = np.asarray(picture)
    grey = np.rint(values / 257)
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return _pillow().fromarray(grey.astype(np.uint8))


def _upright_rgb(picture: Any) -> Any:
    """The picture as a viewer shows it on a white page: upright, and in 8-bit RGB."""
    if not 0 < picture.width * picture.height <= _MAX_PIXELS:
        raise ValueError(
            f"it has {picture.width} x {picture.height} pixels, and the limit is 80 million"
        )
    # Pillow opens a 16-bit PGM, and before version 10.3 a 16-bit PNG, in the 32-bit mode I.
    has_16_bits = picture.mode.startswith("I;16") or (
        picture.mode == "I" and picture.format in ("PNG", "PPM")
    )
    picture = _pillow("ImageOps").exif_transpose(picture)
    if has_16_bits:
        picture = _with_8_bits(picture)
    elif picture.mode == "I" and picture.getextrema()[1] > 255 and not is_first_reading():
        raise EmberError(
            "this image has 32-bit values above 255, of no known range. If they have 16 bits, give "
            "it in the mode I;16. For 255 and above as white, give it in the mode L"
        )
    if picture.mode == "F":
        raise ValueError("its pixels are floats of no known range")
    if picture.has_transparency_data:
        page = _pillow().new("RGBA", picture.size, "white")
        picture = _pillow().alpha_composite(page, picture.convert("RGBA"))
    return picture.convert("RGB")


def _channels(keys: Metadata, key: str, least: float) -> Floats:
    values = keys.array(key, float, 3)
    if not all(least <= value <= 1e6 for value in values):
        raise keys.error(key, f"is {values}, but each should be from {least:g} to 1e+06")
    return np.array(values, np.float32)


class Image(Medium):
    """A picture, to use as a chunk of a prompt or in a chat message. It needs the `image` extra.

    It is turned upright by its EXIF tag, and transparent parts become white.

    Args:
        source: An image file, a Pillow image, or uint8 values of [height, width] or [height, width,
            3 or 4].
        tiles: If true, the model sees up to 16 tiles and then the whole picture. If false, it sees
            only the whole, which takes far fewer tokens.

    Attributes:
        path: The file, or None for pixels.
        sha256: Of the file, or else of the pixels.
    """

    _tower = "vision"

    def __init__(self, source: str | os.PathLike[str] | Any, tiles: bool = True) -> None:
        super().__init__()
        pillow, self._tiles = _pillow(), flag("tiles", tiles)
        try:
            with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
                self._picture = _upright_rgb(self._opened(source))
        except EmberError:
            raise
        except pillow.UnidentifiedImageError:
            raise EmberError(
                f"{source} is not an image that Pillow reads: save it as PNG"
            ) from None
        except Exception as error:  # Pillow's decoders share no base class.
            name = self.path or "the image"
            raise EmberError(
                f"cannot use {name}: {error}. Save an ordinary, smaller PNG"
            ) from error
        if self.path is None:
            self._identify(np.asarray(self._picture))

    def __repr__(self) -> str:
        return f"<ember.Image {self._name}, {self._picture.width} x {self._picture.height}>"

    def _opened(self, source: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            picture = _pillow().open(io.BytesIO(self._read(source)))
            if picture.format == "EPS":
                raise ValueError("PostScript is a program")
            return picture
        if isinstance(source, np.ndarray) and source.dtype == np.uint8:
            return _pillow().fromarray(source)
        if not isinstance(source, _pillow().Image):
            raise EmberError(
                f"an image is a path, a Pillow image or a uint8 array, not {source!r:.60}"
            )
        return source

    def _options(self) -> Json:
        return {"tiles": self._tiles}

    def _sizes(self, keys: Metadata) -> list[tuple[int, int]]:
        """The two sizes that the picture is scaled to: by its long edge, then to whole tiles."""
        tile = keys.integer("image_size")
        longest = keys.integer("preproc_image_size", 4 * tile)
        if longest > _MAX_TILES_ACROSS * tile:
            raise keys.error("preproc_image_size", f"is more than {_MAX_TILES_ACROSS} tiles")

        def with_long_side(size: tuple[int, int], long: int) -> tuple[int, int]:
            aspect = size[0] / size[1]
            return (long, int(long / aspect)) if aspect >= 1 else (int(long * aspect), long)

        width, height = with_long_side(self._picture.size, longest)
        first = max(1, min(width + width % 2, longest)), max(1, min(height + height % 2, longest))
        if not (self._tiles and keys.flag("image_splitting", True)):
            return [first, (tile, tile)]
        across = with_long_side(first, math.ceil(longest / tile) * tile)
        n_columns, n_rows = (max(1, math.ceil(side / tile)) for side in across)
        return [first, (n_columns * tile, n_rows * tile)]

    def _grid(self, keys: Metadata) -> tuple[int, int]:
        """The numbers of rows and columns of tiles. Both are 0 if the picture is a single tile."""
        width, height = (side // keys.integer("image_size") for side in self._sizes(keys)[1])
        return (height, width) if height * width > 1 else (0, 0)

    def _layout(self, keys: Metadata) -> list[str | None]:
        n_rows, n_columns = self._grid(keys)
        layout: list[str | None] = []
        for row, column in product(range(1, n_rows + 1), range(1, n_columns + 1)):
            newline = "\n" if row > 1 and column == 1 else ""
            layout += [f"{newline}{_FENCE}<row_{row}_col_{column}>", None]
        gap = "\n\n" if layout else ""
        return [*layout, f"{gap}{_FENCE}<global-img>", None, _FENCE]

    def _pieces(self, keys: Metadata) -> Iterator[Floats]:
        tile, picture = keys.integer("image_size"), self._picture
        lanczos = _pillow().Resampling.LANCZOS
        mean, spread = _channels(keys, "image_mean", -1e6), _channels(keys, "image_std", 1e-6)
        for size in self._sizes(keys):
            picture = picture.resize(size, lanczos)
        parts = [
            picture.crop((x * tile, y * tile, (x + 1) * tile, (y + 1) * tile))
            for y, x in product(*map(range, self._grid(keys)))
        ]
        for part in [*parts, picture.resize((tile, tile), lanczos)]:
            values = (np.asarray(part) / 255).astype(np.float32)
            yield ((values - mean) / spread).transpose(2, 0, 1)
