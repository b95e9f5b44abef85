"""The colours of a page, which needs no matplotlib. They follow the figures' colour maps."""

import numpy as np

from ember.display.views import Cells, Limits

_SIGNED = ["67001f", "c43c3c", "f6b293", "f7f7f7", "a7d0e4", "327cb8", "053061"]
_SHARES = ["f7fbff", "c6dbef", "6baed6", "2171b5", "08306b"]
_MISSING = 0xBF
_DARK = 140  # Below this brightness, of 255, text is white.


def styles(values: Cells, limits: Limits, shares: bool) -> list[str]:
    """For each value, the CSS of a cell with that value's colour, and text that can be read."""
    return [
        f"background:{colour}" + (";color:#fff" if is_dark else "")
        for colour, is_dark in zip(*_shades(values, limits, shares), strict=True)
    ]


def ramp(limits: Limits, shares: bool, steps: int) -> list[str]:
    """Colours at equal steps from one limit to the other."""
    return _shades(np.linspace(*limits, steps), limits, shares)[0]


def _shades(values: Cells, limits: Limits, shares: bool) -> tuple[list[str], list[bool]]:
    largest = max(map(abs, limits))
    stops = np.array([list(bytes.fromhex(each)) for each in (_SHARES if shares else _SIGNED)])
    places = np.linspace(*(limits if shares else (-largest, largest)), len(stops))
    within = np.clip(np.ravel(values), *limits)
    channels = np.column_stack([np.interp(within, places, stop) for stop in stops.T])
    rgb = np.nan_to_num(channels, nan=_MISSING).round().astype(np.uint8)
    return [f"#{bytes(each).hex()}" for each in rgb], list(rgb @ [0.3, 0.59, 0.11] < _DARK)
