"""The prompts and kinds of result that the tests of tables, figures and pages share."""

import numpy as np
import tiny

from ember.display import About, Axis, Bars, Curve, Curves, Maps
from ember.display.showing import Shown
from ember.intervals import Interval
from ember.research import logit_difference

AWKWARD = ["<img src=x>", '"></script><script>alert(1)//', r"$\bad{$", "=1+1", "{{7*7}}", "12"]
AWKWARD_IDS = list(range(tiny.VOCAB_SIZE - len(AWKWARD), tiny.VOCAB_SIZE))
PROMPT = [70, *AWKWARD_IDS]
CLEAN = [PROMPT, [71, *reversed(AWKWARD_IDS)]]
CORRUPTED = 2
CORRUPT = [[*ids[:CORRUPTED], 80, *ids[CORRUPTED + 1 :]] for ids in CLEAN]
METRIC = logit_difference(90, 91)

KINDS = """
    sweep heads residual estimates ablation paths attribution head_scores circuit survey vector
    strengths lens patterns saliency own run completion score gradients runs scores comparison
    two_models graph
""".split()  # noqa: SIM905


class Viewed(Shown):
    """A view that was built by hand, with the methods of a result."""

    def __init__(self, view):
        self.view = view

    def _about(self):
        return About()

    def _views(self):
        return [self.view]

    def _tables(self, mean):
        return []


def bounds(low, high):
    return Interval(np.array(low, float), np.array(high, float))


SIZES = [0, 10, 100, 110, 1000]
BY_SIZE = Curves(
    "Faithfulness",
    "faithfulness",
    Axis.numbered("edges", SIZES),
    [
        Curve(
            "<b>$circuit$",
            np.array([0, 0.25, 0.5, 2 / 3, 1]),
            bounds([0, np.nan, 0.4, -np.inf, 0.9], [0, np.nan, 0.6, np.inf, 1.25]),
            "95% interval",
        ),
        Curve(
            "random",
            np.array([0, 0, 0.05, 0.05, 0.125]),
            bounds([0, -0.1, -0.1, -0.1, 0], [0, 0.1, 0.2, 0.2, 0.3]),
            "range of 20",
            is_control=True,
        ),
    ],
    SIZES,
    {"whole model": 1},
)
BY_SITE = Curves(
    "Probe",
    "accuracy",
    Axis("site", [f"{layer}:after_layer" for layer in range(300)]),
    [Curve("probe", np.linspace(0.5, 0.9, 300)), Curve("", np.full(300, 0.52), is_control=True)],
    guides={"chance": 0.5},
)
BOUNDED_BARS = Bars(
    "Bars",
    "change",
    Axis("variant", ["a", "b", "c", "d"]),
    np.array([2, -1, 0.5, 1 / 3]),
    bounds=bounds([1, -1.5, -np.inf, np.nan], [3, 0.25, 0.75, np.nan]),
)
#: Only the intervals in row 0, column 0, and in row 1, column 1 exclude zero.
BOUNDED_MAP = Maps(
    "Map",
    "change",
    {"": np.array([[2, 1, 0], [1, -1, 1.0]])},
    Axis.numbered("layer", range(2)),
    Axis.numbered("head", range(3)),
    bounds={"": bounds([[1 / 3, -1, 0], [np.nan, -np.inf, 0]], [[3, 3, 0], [np.nan, -0.5, 2]])},
)


def tip_of(page):
    """The lines of the tip that a page in the browser shows."""
    assert page.locator("#tip").is_visible()
    return page.locator("#tip").inner_text().split("\n")


def tip_over(page, element, **options):
    element.hover(force=True, **options)
    return tip_of(page)
