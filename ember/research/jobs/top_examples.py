"""Cuts a corpus into passages, and keeps each feature's strongest examples in fixed memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ember import EmberError
from ember.backends.capacity import claim_memory
from ember.display.running import excerpt, stretches
from ember.plan.values import Floats
from ember.records.fields import Axes, DamagedResult
from ember.text.encoded import Encoded
from ember.text.windows import Windows

#: How many tokens an example has before its own, and after it.
_BEFORE, _AFTER = 10, 4
EXAMPLE_TOKENS = _BEFORE + 1 + _AFTER
_NO_TOKEN = -1


class Passage(NamedTuple):
    """A window of a sample. Row r, from 1, is the sample's position `offset` + r."""

    sample: int
    offset: int
    tokens: list[int]


class Example(NamedTuple):
    """A token on which a feature is active. `sample` and `position` count from 0."""

    activation: float
    sample: int
    position: int
    before: str
    token: str
    after: str


def bracketed(before: list[bytes], token: list[bytes], after: list[bytes]) -> str:
    """An example as text. The brackets hold all the characters of which the token is a part."""
    pieces = [*before, *token, *after]
    [own] = (each for each in stretches(pieces) if len(before) in each.tokens)
    return (
        f"{excerpt(pieces[: own.tokens.start])}[[{own.text}]]{excerpt(pieces[own.tokens.stop :])}"
    )


def passages_of(sample: int, read: Encoded, window: int) -> Iterator[Passage]:
    """Cut a sample into passages. Every token but the first is in one, at a row from 1.

    Windows overlap by one token only, so that each row counts, as it did when the SAE was trained.
    """
    for start, ids, _ in Windows(window, window - 1).over(read.ids, read.has_bos):
        if len(ids) > 1:
            yield Passage(sample, start, ids)


class Strongest(NamedTuple):
    """The features that are active in a passage: how often, and each one's first strongest row."""

    features: NDArray[np.intp]
    counts: NDArray[np.intp]
    rows: NDArray[np.intp]
    activations: Floats

    @classmethod
    def of(cls, values: Floats) -> Strongest:
        """Find the active features in `values`, [rows, features], nearly all of which are 0."""
        rows, columns = np.divmod(np.flatnonzero(values != 0), values.shape[1])
        sizes, largest = np.abs(values[rows, columns]), np.zeros(values.shape[1], np.float32)
        np.maximum.at(largest, columns, sizes)
        best = np.flatnonzero(sizes == largest[columns])
        features, first = np.unique(columns[best], return_index=True)
        own = rows[best[first]]
        return cls(features, np.bincount(columns)[features], own, values[own, features])


@dataclass(frozen=True, eq=False)
class TopExamples:
    """Each feature's strongest examples, at most one for a passage. Of equals, the first stay.

    `places` has each example's sample and position.
    """

    features: Annotated[list[int], Axes("kept")]
    activations: Annotated[Floats, Axes("kept", "example")]
    places: Annotated[NDArray[np.int64], Axes("kept", "example", "")]
    tokens: Annotated[NDArray[np.int32], Axes("kept", "example", "")]

    def __post_init__(self) -> None:
        if (self.places.shape[2], self.tokens.shape[2]) != (2, EXAMPLE_TOKENS):
            raise DamagedResult("tokens", f"an example has a place of 2, and {EXAMPLE_TOKENS} ids")

    @classmethod
    def empty(cls, features: list[int], count: int) -> Self:
        shape = len(features), count
        what = f"{count} examples of each of {len(features)} features"
        claim_memory(math.prod(shape) * 4 * (5 + EXAMPLE_TOKENS), what)
        places = np.zeros((*shape, 2), np.int64)
        tokens = np.zeros((*shape, EXAMPLE_TOKENS), np.int32)
        return cls(features, np.zeros(shape, np.float32), places, tokens)

    def token_ids(self) -> list[int]:
        """The tokens that any example shows."""
        ids: list[int] = np.unique(self.tokens[self.activations != 0]).tolist()
        return [token for token in ids if token != _NO_TOKEN]

    def add(self, passage: Passage, found: Strongest, slot_of: NDArray[np.intp]) -> None:
        """Add the features `found` in a passage's rows from 1. `slot_of` has their slots, or -1."""
        slots = slot_of[found.features]
        is_better = (slots >= 0) & (np.abs(found.activations) > np.abs(self.activations[slots, -1]))
        better, rows = slots[is_better], found.rows[is_better]
        padded = np.pad(passage.tokens, (_BEFORE, _AFTER), constant_values=_NO_TOKEN)
        around = np.lib.stride_tricks.sliding_window_view(padded, EXAMPLE_TOKENS)
        self.activations[better, -1] = found.activations[is_better]
        self.places[better, -1, 0] = passage.sample
        self.places[better, -1, 1] = passage.offset + rows + 1
        self.tokens[better, -1] = around[rows + 1]
        order = np.argsort(-np.abs(self.activations[better]), axis=1, kind="stable")
        for kept in (self.activations, self.places, self.tokens):
            kept[better] = kept[better[:, None], order]

    def of(self, feature: int) -> Iterator[tuple[float, int, int, list[list[int]]]]:
        """Each example's activation, sample and position, and its ids before, at and after that."""
        if feature not in self.features:
            raise EmberError(f"no examples of feature {feature} were kept: list it in features")
        row = self.features.index(feature)
        for slot in np.flatnonzero(self.activations[row]):
            parts = np.split(self.tokens[row, slot], [_BEFORE, _BEFORE + 1])
            sample, position = self.places[row, slot].tolist()
            ids = [part[part != _NO_TOKEN].tolist() for part in parts]
            yield float(self.activations[row, slot]), sample, position, ids
