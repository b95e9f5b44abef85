"""Measures over chosen positions of a prompt, such as a reply. Each is a mean over them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from ember import EmberError
from ember.errors import NotFinite
from ember.formats.json_files import Json
from ember.levels import Team
from ember.plan.values import Doubles, Floats
from ember.research.measures import Divergence, Measure, OfTokens
from ember.row_tokens import RowToken


def predicted(prompt: list[int], positions: list[int]) -> tuple[int, ...]:
    """The positions whose token the model predicts: not the first, and none of a medium."""
    if not (own := tuple(at for at in positions if at and not isinstance(prompt[at], RowToken))):
        raise EmberError(
            "nothing predicts the token at position 0, or the rows of an image or clip"
        )
    return own


@dataclass(frozen=True)
class Averaged(Measure):
    """A measure of one row of logits, taken at several positions of a prompt of some `length`."""

    of_row: Measure
    length: int
    positions: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", self.of_row.ids)
        object.__setattr__(self, "site", self.of_row.site)

    @staticmethod
    def of(of_row: Measure, length: int, positions: list[int]) -> "Averaged":
        kind = _AveragedDivergence if isinstance(of_row, Divergence) else Averaged
        return kind(of_row, length, tuple(positions))

    @property
    def n_rows(self) -> int:
        return self.length - min(self.positions)

    def _rows(self) -> list[slice]:
        first = min(self.positions)
        return [slice(at - first, at - first + 1) for at in self.positions]

    @classmethod
    def of_each(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        values = []
        for measure, logits, clean in cases:
            rows = [(measure.of_row, logits[row], clean[row]) for row in measure._rows()]
            values.append(math.fsum(measure.of_row.of_each(rows, team)) / len(rows))
        return values

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Floats:
        slope = np.zeros(logits.shape, np.float32)
        for row in self._rows():
            slope[row] = self.of_row.slope(logits[row], clean[row], team) / len(self.positions)
        return slope

    def describe(self) -> Json:
        return self.of_row.describe() | {"positions": list(self.positions)}


class _AveragedDivergence(Averaged, Divergence):
    """An averaged KL divergence, which jobs must know for one: it has no slope at the clean run."""


@dataclass(frozen=True)
class _OfOwnTokens(Measure):
    """A measure of the `tokens` at some `positions` of a prompt, each in the row before it."""

    tokens: tuple[int, ...]
    length: int
    positions: tuple[int, ...]

    @classmethod
    def of(cls, prompt: list[int], positions: list[int]) -> Self:
        own = predicted(prompt, positions)
        return cls(tuple(int(prompt[at]) for at in own), len(prompt), own)

    @property
    def n_rows(self) -> int:
        return self.length - min(self.positions) + 1

    def predictions(self) -> tuple[list[int], tuple[int, ...]]:
        first = min(self.positions)
        return [at - first for at in self.positions], self.tokens


class LossAt(_OfOwnTokens, OfTokens):
    @property
    def divisor(self) -> int:
        return -len(self.positions)

    def describe(self) -> Json:
        return {"kind": "loss", "positions": list(self.positions)}


class MeanLogit(_OfOwnTokens):
    def _of(self, logits: Floats) -> float:
        each = zip(*self.predictions(), strict=True)
        leads = [float(logits[row, t]) - logits[row].astype(np.float64).mean() for row, t in each]
        if not all(map(math.isfinite, leads)):
            raise NotFinite("the logits are not finite, so they have no mean")
        return math.fsum(leads) / len(leads)

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Doubles | Floats:
        (rows, tokens), slope = self.predictions(), np.zeros(logits.shape, np.float32)
        slope[rows] = -1 / (logits.shape[1] * len(rows))
        slope[rows, tokens] += 1 / len(rows)
        return slope

    def describe(self) -> Json:
        return {"kind": "mean_logit", "positions": list(self.positions)}
