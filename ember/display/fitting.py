"""Thins HTML until it fits the bytes that are left for it."""

from collections.abc import Callable
from typing import NamedTuple

LEAST_ITEM_BYTES = 50  # A cell, a token or a row takes at least this much HTML.


class TooLarge(Exception):
    """No thinning makes the view fit."""


class Section(NamedTuple):
    """`kept` says what a thinned view still shows, such as "the first 20 of 300 rows"."""

    html: str
    kept: str = ""


def size_of(html: str) -> int:
    return len(html.encode(errors="backslashreplace"))


def fitted(render: Callable[[int], str], most: int, room: int) -> tuple[str, int]:
    """The HTML of as many items as fit, which is `most` or fewer, and their number."""
    count = most
    while (size := size_of(html := render(count))) > room:
        if (count := min(count - 1, int(0.97 * count * room / size))) < 1:
            raise TooLarge
    return html, count


def thinned(render: Callable[[int], str], total: int, most: int, room: int, kept: str) -> Section:
    """A section with as many of `total` items as fit, and never more than `most`.

    `kept` has places for both numbers, as in "the first {:,} of {:,} rows".
    """
    html, count = fitted(render, min(total, most), room)
    return Section(html, kept.format(count, total) if count < total else "")
