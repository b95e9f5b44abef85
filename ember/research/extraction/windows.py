"""Cuts a long sample into windows, as `Model.score` does."""

from collections.abc import Iterator
from typing import NamedTuple


class Window(NamedTuple):
    """The model reads the positions `read`. Those of them that no earlier window read are `new`."""

    read: range
    new: range


class Windows(NamedTuple):
    size: int
    stride: int

    def over(self, n_tokens: int) -> Iterator[Window]:
        first = done = 0
        while done < n_tokens:
            end = min(first + self.size, n_tokens)
            yield Window(range(first, end), range(done, end))
            first, done = first + self.stride, end

    def restarts_at(self, position: int) -> bool:
        """Whether a later window reads this position with nothing before it."""
        return self.stride == self.size and position > 0 and position % self.size == 0
