"""The templates that pages are made from, which escape all text."""

import base64
import math
import re
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np

from ember.display import colours
from ember.display.running import legible
from ember.display.views import Limits

_RAMP_STEPS = 21
_RIGHT_TO_LEFT = r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]"
_QUOTED_RIGHT_TO_LEFT = re.compile(rf"(?<=“)[^“”]*?{_RIGHT_TO_LEFT}[^“”]*(?=”)")


class Cell(NamedTuple):
    """A token or a cell of a map. `tip` is what hovering over it shows, and `kind` its class."""

    text: str
    style: str = ""
    tip: str = ""
    kind: str = ""


@cache
def source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def isolated(text: str) -> str:
    """Keeps a quoted Hebrew or Arabic token from turning the position or the value after it."""
    return _QUOTED_RIGHT_TO_LEFT.sub("\u2068\\g<0>\u2069", text)


@cache
def macros(is_page: bool, name: str = "page.html") -> Any:
    """A template's macros. A page's script shows a tip at once, and a notebook has only titles."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"legible": legible, "isolated": isolated, "exact": exact}
    names = {"is_page": is_page, "tip": "data-tip" if is_page else "title"}
    return environment.from_string(source(name), names).module


def packed(array: Any, dtype: str) -> str:
    """An array's bytes as text, for a page's script."""
    return base64.b64encode(np.asarray(array, dtype).tobytes()).decode()


def exact(value: float) -> str:
    """The shortest digits that give back the same number."""
    return "no value" if math.isnan(value) else repr(float(value))


def exact_interval(low: float, high: float, name: str = "95% interval") -> str:
    if math.isnan(low) or math.isnan(high):
        return f"no {name}"
    return f"{name}: {exact(low)} to {exact(high)}"


def colour_scale(legend: str, limits: Limits) -> str:
    ramps = (colours.ramp(limits, _RAMP_STEPS, is_dark) for is_dark in (False, True))
    return str(macros(is_page=False).scale(legend, *limits, *ramps))
