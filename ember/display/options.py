"""Checks and applies the options that a figure and a page have in common."""

from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ember.display.views import (
    CORRUPTED_NOTE,
    MOST_WORD_COLUMNS,
    Bars,
    Limits,
    Maps,
    View,
    limits_of,
)
from ember.errors import EmberError, is_many
from ember.extras import require
from ember.formats.output import check_writable

_FORMATS = ("png", "svg", "pdf")


def check_figure_path(path: Path) -> None:
    """Fail before the work, and not after it."""
    require("matplotlib", "plot", "a plot")
    if path.suffix[1:].lower() not in _FORMATS:
        raise EmberError(f"cannot draw {path}: its name must end in .{', .'.join(_FORMATS)}")
    check_writable(path)


def without_first_position(view: View) -> View:
    if isinstance(view, Maps) and view.columns.positions is not None:
        if columns := view.columns.after_first_position():
            return view.only(view.rows.after_first_position(), columns)
    elif isinstance(view, Bars) and view.axis.positions is not None:
        if kept := view.axis.after_first_position():
            return replace(view, axis=view.axis.only(kept), values=view.values[kept])
    else:
        raise EmberError("skip_first leaves out position 0, but this result is not by position")
    raise EmberError("skip_first leaves out position 0, and this result has no other")


def checked_limits(view: View, limits: Any) -> Limits | None:
    """`limits` is None, two numbers, or the views that share a scale with `view`."""
    if limits is None:
        return None
    given = list(limits) if is_many(limits) else []
    scaled = [view]
    if given and all(isinstance(each, View) for each in given):
        scaled += given
    ends = [limits_of(each) for each in scaled if isinstance(each, Maps | Bars)]
    if len(ends) < len(scaled):
        raise EmberError("limits go with heat maps, bars and coloured text, and with nothing else")
    if len(scaled) > 1:
        return min(low for low, _ in ends), max(high for _, high in ends)
    are_numbers = len(given) == 2 and all(isinstance(each, Real) for each in given)
    if not are_numbers or not np.isfinite(given).all() or given[0] >= given[1]:
        raise EmberError(
            "limits must be a lower and a higher number, such as (-1, 1), or a list of the "
            f"results that share a scale, not {limits!r:.100}"
        )
    return float(given[0]), float(given[1])


def notes_on(view: View) -> list[str]:
    """What a reader of the figure must be told."""
    notes = []
    if isinstance(view, Maps):
        if any(map(view.columns.is_corrupted, range(len(view.columns)))):
            notes.append(CORRUPTED_NOTE)
        if view.guesses and len(view.columns) > MOST_WORD_COLUMNS:
            notes.append(f"The tokens are written in for up to {MOST_WORD_COLUMNS} positions.")
    return notes
