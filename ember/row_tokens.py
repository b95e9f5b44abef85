"""Token ids that stand for embedding rows, so that a prompt with media is still a list of ids."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class RowSource(Hashable, Protocol):
    """An image, a clip or an array: anything that can give embedding rows, [rows, hidden]."""

    def rows(self) -> NDArray[np.float32]: ...


class GivenRows:
    def __init__(self, values: NDArray[np.float32]) -> None:
        self.values = values

    def rows(self) -> NDArray[np.float32]:
        return self.values


class RowToken(int):
    """A placeholder's id that also says which embedding to use: row `index` of `source`."""

    source: RowSource
    index: int

    def __new__(cls, token: int, source: RowSource, index: int) -> "RowToken":
        self = super().__new__(cls, token)
        self.source, self.index = source, index
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Another process gets the row itself, and needs no encoder."""
        row = self.source.rows()[self.index : self.index + 1]
        return RowToken, (int(self), GivenRows(row), 0)


def _row_of(token: int) -> tuple[RowSource, int] | None:
    return (token.source, token.index) if isinstance(token, RowToken) else None


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens are the same, and stand for the same rows."""
    for i, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b or _row_of(a) != _row_of(b):
            return i
    return min(len(first), len(second))


def media_positions(tokens: Iterable[int]) -> list[list[int]]:
    """The positions of the rows of each image, clip or array, in order."""
    found: list[list[int]] = []
    last: RowToken | None = None
    for position, token in enumerate(tokens):
        if isinstance(token, RowToken):
            if last is None or (last.source, last.index + 1) != (token.source, token.index):
                found.append([])
            found[-1].append(position)
            last = token
    return found


def count_repeats(prompts: Iterable[Hashable]) -> list[int]:
    """For each prompt, how many earlier ones are equal to it."""
    seen, repeats = Counter[Hashable](), []
    for prompt in prompts:
        repeats.append(seen[prompt])
        seen[prompt] += 1
    return repeats
