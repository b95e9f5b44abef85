"""The colours of values, which are the same in a figure and on a page."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from ember.display.views import CellValues, Curve, Limits

NEGATIVE, POSITIVE = "#b2182b", "#2166ac"
#: An attribution graph's colours for a positive and a negative effect, and their names.
SIGNS = POSITIVE, NEGATIVE
SIGN_NAMES = {POSITIVE: "raises", NEGATIVE: "lowers"}
#: The colour of corrupted positions and of changed signs.
MARKED = "#c24e00"
#: The colour of a cell that has no value.
MISSING = "#bfbfbf"
_CONTROL = "#858585"
_CURVES = POSITIVE, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"

# ColorBrewer's RdBu, which readers with the common kinds of colour blindness can tell apart.
_STOPS = "67001f b2182b d6604d f4a582 fddbc7 f7f7f7 d1e5f0 92c5de 4393c3 2166ac 053061"
# On a dark page, zero is nearly the background. White text can be read on all of these.
_DARK_PAGE_STOPS = "dc3c32 7e3433 26282c 2b5085 2878e6"
_DARK_PAGE_MISSING = "#666666"
_LUMA = [0.3, 0.59, 0.11]
_DARK = 130  # Below this brightness, of 255, text is white.


def shades(values: CellValues, limits: Limits, on_dark: bool = False) -> NDArray[np.uint8]:
    """Each value's red, green and blue, [values, 3]. A negative value is red, a positive blue.

    Zero is white even if the limits are not symmetric. A value beyond a limit has its colour.
    """
    largest = max(map(abs, limits))
    stops, missing = (_DARK_PAGE_STOPS, _DARK_PAGE_MISSING) if on_dark else (_STOPS, MISSING)
    channels = np.frombuffer(bytes.fromhex(stops), np.uint8).reshape(-1, 3).T
    places = np.linspace(-1, 1, channels.shape[1])
    within = np.clip(np.ravel(values).astype(np.float64), *limits) / largest
    rgb = np.column_stack([np.interp(within, places, channel) for channel in channels])
    rgb[np.isnan(within)] = list(bytes.fromhex(missing[1:]))
    return rgb.round().astype(np.uint8)


def are_dark(values: CellValues, limits: Limits) -> list[bool]:
    return list(shades(values, limits) @ _LUMA < _DARK)


def _codes(values: CellValues, limits: Limits, on_dark: bool) -> list[str]:
    return [f"#{bytes(rgb).hex()}" for rgb in shades(values, limits, on_dark)]


def styles(values: CellValues, limits: Limits) -> list[str]:
    """For each value, the CSS of a cell with that value's colour, and text that can be read.

    `--d` is its colour on a dark page.
    """
    each = _codes(values, limits, False), _codes(values, limits, True), are_dark(values, limits)
    return [
        f"background:{light};--d:{dark};color:{'#fff' if is_dark else '#111'}"
        for light, dark, is_dark in zip(*each, strict=True)
    ]


def ramp(limits: Limits, steps: int, on_dark: bool) -> list[str]:
    """Colours at equal steps from one limit to the other."""
    return _codes(np.linspace(*limits, steps), limits, on_dark)


def of_curves(curves: Sequence[Curve]) -> list[str]:
    unused = cycle(_CURVES)
    return [_CONTROL if curve.is_control else next(unused) for curve in curves]
