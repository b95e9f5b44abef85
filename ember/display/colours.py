"""The colours of values, which are the same in a figure and on a page."""

import numpy as np
from numpy.typing import NDArray

from ember.display.views import Cells, Limits

NEGATIVE, POSITIVE = "#b2182b", "#2166ac"
#: For corrupted positions and changed signs.
MARKED = "#c24e00"
#: For a cell that has no value.
MISSING = "#bfbfbf"

# ColorBrewer's RdBu, which readers with the common kinds of colour blindness can tell apart.
_STOPS = "67001f b2182b d6604d f4a582 fddbc7 f7f7f7 d1e5f0 92c5de 4393c3 2166ac 053061"
_CHANNELS = np.array([list(bytes.fromhex(stop)) for stop in _STOPS.split()]).T
_LUMA = [0.3, 0.59, 0.11]
_DARK = 130  # Below this brightness, of 255, text is white.


def shades(values: Cells, limits: Limits) -> NDArray[np.uint8]:
    """[values, 3] of red, green and blue. Red is below zero and blue above.

    Zero is white even if the limits are not symmetric. A value beyond a limit has its colour.
    """
    largest = max(map(abs, limits))
    places = np.linspace(-1, 1, _CHANNELS.shape[1])
    within = np.clip(np.ravel(values).astype(np.float64), *limits) / largest
    rgb = np.column_stack([np.interp(within, places, channel) for channel in _CHANNELS])
    rgb[np.isnan(within)] = list(bytes.fromhex(MISSING[1:]))
    return rgb.round().astype(np.uint8)


def are_dark(values: Cells, limits: Limits) -> list[bool]:
    return list(shades(values, limits) @ _LUMA < _DARK)


def _codes(values: Cells, limits: Limits) -> list[str]:
    return [f"#{bytes(rgb).hex()}" for rgb in shades(values, limits)]


def styles(values: Cells, limits: Limits) -> list[str]:
    """For each value, the CSS of a cell with that value's colour, and text that can be read."""
    return [
        f"background:{code};color:#fff" if is_dark else f"background:{code}"
        for code, is_dark in zip(_codes(values, limits), are_dark(values, limits), strict=True)
    ]


def ramp(limits: Limits, steps: int) -> list[str]:
    """Colours at equal steps from one limit to the other."""
    return _codes(np.linspace(*limits, steps), limits)
