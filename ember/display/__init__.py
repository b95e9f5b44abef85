"""Shows numbers as figures, pages and tables. It knows nothing of a model or a result."""

from typing import TYPE_CHECKING

from ember.lazy import lazy_names

if TYPE_CHECKING:
    from ember.display.labelled import Labelled as Labelled
    from ember.display.labels import Axis as Axis
    from ember.display.labels import counted as counted
    from ember.display.labels import quoted as quoted
    from ember.display.tables import Table as Table
    from ember.display.views import About as About
    from ember.display.views import Bars as Bars
    from ember.display.views import Curve as Curve
    from ember.display.views import Curves as Curves
    from ember.display.views import Histogram as Histogram
    from ember.display.views import Line as Line
    from ember.display.views import Maps as Maps
    from ember.display.views import Scatter as Scatter
    from ember.display.views import Texts as Texts
    from ember.display.views import View as View
else:  # A run that shows nothing should not wait for these.
    __getattr__ = lazy_names(__name__)
