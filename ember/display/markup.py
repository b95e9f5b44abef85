"""The templates that pages are made from, which escape all text."""

import math
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from ember.display import colours, labels
from ember.display.views import Limits

_RAMP_STEPS = 21


class Cell(NamedTuple):
    """A token or a cell of a map. `tip` is what hovering over it shows."""

    text: str
    style: str = ""
    tip: str = ""


@cache
def source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


@cache
def macros(is_page: bool) -> Any:
    """Those of page.html. A page's script shows a tip at once, and a notebook has only titles."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"printable": labels.printable, "exact": exact}
    names = {"is_page": is_page, "tip": "data-tip" if is_page else "title"}
    return environment.from_string(source("page.html"), names).module


def size_of(html: str) -> int:
    return len(html.encode(errors="backslashreplace"))


def exact(value: float) -> str:
    """The shortest digits that give back the same number."""
    return "no value" if math.isnan(value) else repr(float(value))


def colour_scale(legend: str, limits: Limits) -> str:
    return str(macros(is_page=False).scale(legend, *limits, colours.ramp(limits, _RAMP_STEPS)))
