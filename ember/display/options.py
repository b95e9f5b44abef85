"""Checks and applies the options that a figure and a page have in common."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ember.display.views import Limits, Maps, Scaled, Texts, View, limits_of
from ember.errors import EmberError, flag, is_many, require_instance
from ember.extras import require
from ember.formats.output import check_writable

_FORMATS = ("png", "svg", "pdf")


def check_figure_path(path: Path) -> None:
    """Fail before the work, and not after it."""
    require("matplotlib", "plot", "a plot")
    if path.suffix[1:].lower() not in _FORMATS:
        raise EmberError(f"cannot draw {path}: its name must end in .{', .'.join(_FORMATS)}")
    check_writable(path)


def _without_first_position(view: View) -> View:
    """An attention map gets a scale of its own, since its other weights may be far below 1."""
    note = f"{view.note} Position 0 is left out.".strip()
    if isinstance(view, Maps) and view.columns.positions is not None:
        if columns := view.columns.after_first_position():
            view = view.only(view.rows.after_first_position(), columns)
            if view.causal:
                note += " The other weights are as they were, so a row adds up to less than 1."
            return replace(view, note=note, shares=view.shares and not view.causal)
    elif isinstance(view, Texts):
        lines = [line.only(line.tokens.after_first_position()) for line in view.lines]
        if all(len(line.tokens) for line in lines):
            return replace(view, note=note, lines=lines)
    else:
        raise EmberError("skip_first leaves out position 0, but this result is not by position")
    raise EmberError("skip_first leaves out position 0, and this result has no other")


def adjusted(views: Sequence[View], skip_first: bool, title: str | None) -> list[View]:
    """The views, with `skip_first` and `title` applied to the first."""
    first, *others = views
    if flag("skip_first", skip_first):
        first = _without_first_position(first)
    if title is not None:
        require_instance("title", title, str, "text")
        first = replace(first, title=title)
    return [first, *others]


def checked_limits(view: View, limits: Any) -> Limits | None:
    """`limits` is None, two numbers, or the views that share a scale with `view`."""
    if limits is None:
        return None
    given = list(limits) if is_many(limits) else []
    sharing = [view, *(each for each in given if isinstance(each, View))]
    scaled = [each for each in sharing if isinstance(each, Scaled)]
    if len(scaled) < len(sharing):
        raise EmberError("limits go with heat maps, bars, curves and coloured text, and no other")
    if given and len(scaled) == 1 + len(given):
        return limits_of(*scaled)
    are_numbers = len(given) == 2 and all(isinstance(each, Real) for each in given)
    if not are_numbers or not np.isfinite(given).all() or given[0] >= given[1]:
        raise EmberError(
            "limits must be a lower and a higher number, such as (-1, 1), or a list of the "
            f"results that share a scale, not {limits!r:.100}"
        )
    return float(given[0]), float(given[1])
