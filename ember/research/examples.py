"""Cuts a corpus into passages, and keeps each feature's strongest examples in fixed memory."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from ember import EmberError
from ember.formats.json_files import Json
from ember.research.arrays import Floats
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


def passages_of(sample: int, read: Encoded, window: int) -> Iterator[Passage]:
    """Every token but the first is in one passage, at a row from 1.

    Windows overlap by one token only, so that each row counts, as it did when the SAE was trained.
    """
    for start, ids, _ in Windows(window, window - 1).over(read.ids, read.has_bos):
        if len(ids) > 1:
            yield Passage(sample, start, ids)


class TopExamples:
    """A passage gives a feature at most one example. Of equally strong ones, the first are kept."""

    def __init__(self, features: list[int], count: int) -> None:
        self.features = features
        self._columns = np.array(features)
        shape = len(features), count
        try:
            self._activations = np.zeros(shape, np.float32)
            self._places = np.zeros((*shape, 2), np.int64)
            self._tokens = np.zeros((*shape, EXAMPLE_TOKENS), np.int32)
        except (MemoryError, ValueError):
            raise EmberError(
                f"there is no memory for {count} examples of each of {len(features)} features"
            ) from None

    def values(self) -> Json:
        """For a result file. `places` has each example's sample and position."""
        arrays = {"activations": self._activations, "places": self._places, "tokens": self._tokens}
        return {"features": self.features} | arrays

    @classmethod
    def restored(cls, values: Json) -> Self:
        top = cls(values["features"], values["activations"].shape[1])
        top._activations, top._places = values["activations"], values["places"]
        top._tokens = values["tokens"]
        return top

    def token_ids(self) -> list[int]:
        """Those that any example shows."""
        ids: list[int] = np.unique(self._tokens[self._activations != 0]).tolist()
        return [token for token in ids if token != _NO_TOKEN]

    def add(self, passage: Passage, features: Floats) -> None:
        """`features` has the passage's rows from 1."""
        sizes = np.abs(features)
        weakest = np.abs(self._activations[:, -1])
        better = np.flatnonzero(sizes.max(axis=0)[self._columns] > weakest)
        columns = self._columns[better]
        rows = sizes[:, columns].argmax(axis=0)
        padded = np.pad(passage.tokens, (_BEFORE, _AFTER), constant_values=_NO_TOKEN)
        around = np.lib.stride_tricks.sliding_window_view(padded, EXAMPLE_TOKENS)
        self._activations[better, -1] = features[rows, columns]
        self._places[better, -1, 0] = passage.sample
        self._places[better, -1, 1] = passage.offset + rows + 1
        self._tokens[better, -1] = around[rows + 1]
        order = np.argsort(-np.abs(self._activations[better]), axis=1, kind="stable")
        for kept in (self._activations, self._places, self._tokens):
            kept[better] = kept[better[:, None], order]

    def of(self, feature: int) -> Iterator[tuple[float, int, int, list[list[int]]]]:
        """Each example's activation, sample and position, and its ids before, at and after that."""
        if feature not in self.features:
            raise EmberError(f"no examples of feature {feature} were kept: list it in features")
        row = self.features.index(feature)
        for slot in np.flatnonzero(self._activations[row]):
            parts = np.split(self._tokens[row, slot], [_BEFORE, _BEFORE + 1])
            sample, position = self._places[row, slot].tolist()
            ids = [part[part != _NO_TOKEN].tolist() for part in parts]
            yield float(self._activations[row, slot]), sample, position, ids
