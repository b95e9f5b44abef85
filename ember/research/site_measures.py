"""Measures of one row of a site, whose flat values stand where the logits do for the others."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ember import EmberError, Model, Site
from ember.errors import NotFinite
from ember.formats.json_files import Json
from ember.levels import Team
from ember.plan.values import Doubles, Floats
from ember.research.measures import Measure


class OfSite(Measure):
    """A weighted sum of a row's values."""

    site: Site

    @classmethod
    def of_each(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        with np.errstate(all="ignore"):
            values = super().of_each(cases, team)
        if not np.isfinite(values).all():
            raise NotFinite(f"the values at {cases[0][0].site} are not finite")
        return values


@dataclass(frozen=True)
class Activation(OfSite):
    """One value of a row. `index` has a number for each axis, and `ids` its flat place."""

    index: tuple[int, ...]
    site: Site
    ids: tuple[int]

    def _of(self, logits: Floats) -> float:
        return float(logits[0, 0])

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Doubles:
        return np.ones((1, 1))

    def describe(self) -> Json:
        return {"kind": "activation", "site": str(self.site), "index": list(self.index)}


@dataclass(frozen=True, eq=False)
class Projection(OfSite):
    """The dot product of a row with a flat `direction`."""

    direction: Doubles
    site: Site

    def _of(self, logits: Floats) -> float:
        # The products are summed in order, in float64, so that every machine has the same bits.
        return float(np.cumsum(logits[0] * self.direction)[-1])

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Doubles:
        return self.direction[None]

    def describe(self) -> Json:
        return {"kind": "projection", "site": str(self.site), "direction": self.direction}


def is_function_of(model: Model, site: str, start: str) -> bool:
    """Whether each row of `site` follows from the same row of `start` alone."""
    try:
        model.piece(start, site)
    except EmberError:
        return False
    return True
