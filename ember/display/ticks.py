"""Labels the axes of a figure with as much text as they have room for."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from ember.display.canvas import PLAIN, drawable
from ember.display.colours import MARKED
from ember.display.labels import Axis, spaced

_LONGEST_TOKEN = 14
_LONGEST_LEVEL_LABEL = 5  # A longer one is turned on its side.
# These three are in units of the font's size.
_LINE_HEIGHT, _LETTER_WIDTH, _GAP = 1.15, 0.56, 0.6
_WORD_LETTERS = 8
_ROUND_STEPS = (1, 2, 5)


def inches_for(axis: Axis) -> float:
    """The inches that the axis's longest label takes."""
    return 0.06 * max((len(drawable(each)) for each in axis.all_labels(_LONGEST_TOKEN)), default=0)


def points_along(axes: Any, across: bool) -> float:
    return float((axes.bbox.width if across else axes.bbox.height) * 72 / axes.figure.dpi)


def wrapped(text: str, points: float, font_size: float) -> str:
    """The text in lines of about equal length, which is at most `points`."""
    text, most = drawable(text), max(20, int(points / (font_size * _LETTER_WIDTH)))
    even = len(text) // max(1, math.ceil(len(text) / most)) + _WORD_LETTERS
    return textwrap.fill(text, min(most, even), break_on_hyphens=False, break_long_words=False)


def name_axis(axis: Any, name: str) -> None:
    room = 0.85 * points_along(axis.axes, axis.axis_name == "x")
    axis.set_label_text(wrapped(name, room, axis.label.get_fontsize()), **PLAIN)


def _round_step(least: int) -> int:
    """The first of 1, 2, 5, 10, 20, 50 and so on that is not smaller."""
    power: int = 10 ** (len(str(least)) - 1)
    return next(step * power for step in (*_ROUND_STEPS, 10) if step * power >= least)


def _labelled(axis: Axis, step: int) -> list[int]:
    """Every `step`-th index, and those that a reader will look for, none nearer than `step`."""
    wanted = axis.corrupted_indices()
    if axis.positions is not None or not axis.labels[-1].isdigit():
        wanted.append(len(axis) - 1)  # A reader cannot count on to a last label that is no number.
    shown: list[int] = []
    for index in [*wanted, *range(0, len(axis), step)]:
        if all(abs(index - other) >= step for other in shown):
            shown.append(index)
    return sorted(shown)


def label_places(ticks: Any, axis: Axis, values: Sequence[int], shares: Sequence[float]) -> None:
    """Labels at unequal steps across. `shares` say where the `values` are, from 0 to 1."""
    font_size = ticks.get_major_ticks(1)[0].label1.get_fontsize()
    each = font_size * (_LETTER_WIDTH * max(map(len, axis.labels), default=0) + _GAP)
    shown = spaced(shares, each / points_along(ticks.axes, across=True))
    ticks.set_ticks([values[i] for i in shown], [drawable(axis.labels[i]) for i in shown], **PLAIN)
    ticks.set_ticks(values, [""] * len(values), minor=True)


def label_axis(ticks: Any, axis: Axis, with_text: bool = True) -> None:
    """`ticks` is matplotlib's x or y axis. Corrupted positions are the first to get a label."""
    if not len(axis):
        return
    across = ticks.axis_name == "x"
    font_size = ticks.get_major_ticks(1)[0].label1.get_fontsize()
    longest = max(map(len, axis.labels))
    turned = across and (axis.positions is not None or longest > _LONGEST_LEVEL_LABEL)
    each = font_size * (_LETTER_WIDTH * longest + _GAP if across and not turned else _LINE_HEIGHT)
    step = math.ceil(len(axis) * each / max(points_along(ticks.axes, across), each))
    shown = _labelled(axis, _round_step(step) if axis.positions is None else step)
    labels = [drawable(axis.label(i, _LONGEST_TOKEN)) if with_text else "" for i in shown]
    ticks.set_ticks(shown, labels, rotation=90 if turned else 0, **PLAIN)
    if axis.corrupted:
        usual = ticks.label.get_color()
        for index, text in zip(shown, ticks.get_ticklabels(), strict=False):
            is_marked = axis.is_corrupted(index)
            text.set(color=MARKED if is_marked else usual, weight="bold" if is_marked else "normal")
    if with_text:
        name = axis.name if axis.positions is None else f"“{axis.name}” [position]"
        ticks.set_label_text(drawable(name), **PLAIN)
