"""The one rule by which a long text is cut into windows."""

from collections.abc import Iterator
from typing import NamedTuple

from ember.errors import EmberError, whole_number


class Window(NamedTuple):
    """The model reads `ids` in place of the text's positions from `start` on.

    `new` has the positions, counted in the whole text, that no earlier window has read.
    """

    start: int
    ids: list[int]
    new: range


class Windows(NamedTuple):
    size: int
    stride: int

    @classmethod
    def of(cls, size: object, stride: object, n_ctx: int) -> "Windows":
        """Check a caller's arguments. Without a stride, each window overlaps half of the last."""
        size = whole_number("window", size, 1)
        stride = max(size // 2, 1) if stride is None else whole_number("stride", stride, 1)
        if not stride <= size <= n_ctx:
            raise EmberError(
                f"the stride ({stride}) must not exceed the window ({size}), "
                f"nor that the context ({n_ctx})"
            )
        return cls(size, stride)

    def over(self, ids: list[int], has_bos: bool) -> Iterator[Window]:
        """If the text begins with a BOS, so does every window.

        The BOS takes the place of a later window's first token, so those windows always overlap.
        """
        stride = min(self.stride, self.size - 1) if has_bos else self.stride
        if not stride and len(ids) > 1:
            raise EmberError("a window of one token has room only for the BOS: give a larger one")
        start = done = 0
        while done < len(ids):
            end = min(start + self.size, len(ids))
            first = ids[0] if has_bos else ids[start]
            yield Window(start, [first, *ids[start + 1 : end]], range(done, end))
            start, done = start + stride, end
