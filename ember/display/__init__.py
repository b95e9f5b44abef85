"""Shows numbers as figures, pages and tables. It knows nothing of a model or a result.

The names here are imported on first use, since a run that shows nothing should not wait for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ember.display.labelled import Labelled
    from ember.display.labels import Axis, counted, quoted
    from ember.display.tables import Table
    from ember.display.views import About, Bars, Histogram, Line, Maps, Scatter, Texts, View

__all__ = [
    "About",
    "Axis",
    "Bars",
    "Histogram",
    "Labelled",
    "Line",
    "Maps",
    "Scatter",
    "Table",
    "Texts",
    "View",
    "counted",
    "quoted",
]


def __getattr__(name: str) -> object:
    for module in ("labels", "views", "labelled") if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(name)
