"""Shows numbers as figures, pages and tables. It knows nothing of a model or a result."""

from typing import TYPE_CHECKING

from ember.lazy import lazy_names

if TYPE_CHECKING:
    from ember.display.labelled import Labelled
    from ember.display.labels import Axis, counted, quoted
    from ember.display.tables import Table
    from ember.display.views import (
        About,
        Bars,
        Curve,
        Curves,
        Histogram,
        Line,
        Maps,
        Scatter,
        Texts,
        View,
    )
else:  # A run that shows nothing should not wait for these.
    __getattr__ = lazy_names(__name__)

__all__ = [
    "About",
    "Axis",
    "Bars",
    "Curve",
    "Curves",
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
