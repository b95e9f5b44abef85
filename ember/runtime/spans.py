"""The tokens that a call appends to its sequences, and the tree of what they have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.row_tokens import RowToken

Logits = Literal["last", "all", "none"]
LOGITS = ("last", "all", "none")

# What sharing costs, in rows: one more pass reads the weights again, and a fork copies a page.
_PASS_COST, _FORK_COST = 8, 2


@dataclass(eq=False)
class Span:
    """Tokens to append to a sequence at position `start`. The `chosen` ones get logits."""

    sequence: int
    start: int
    tokens: list[int]
    chosen: list[bool]
    #: Where the sequence's prompt ends, if that is known.
    prompt_length: int | None = None
    #: The only positions to capture. None is all.
    captured: Sequence[int] | None = None
    #: For a plan that starts at a site: its inputs, for every position from 0 on.
    given: Mapping[Site, Floats] = field(default_factory=dict)
    #: Whether no tokens will follow, so that the recurrent states at its end need not be stored.
    is_last: bool = field(default=False, kw_only=True)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def number(self) -> int:
        """What experiments are told the sequence is."""
        return self.sequence


def chosen_rows(n_rows: int, logits: Logits) -> list[bool]:
    return [logits == "all"] * (n_rows - 1) + [logits != "none"]


def prompt_span(sequence: int, tokens: list[int], logits: Logits) -> Span:
    return Span(sequence, 0, tokens, chosen_rows(len(tokens), logits), len(tokens))


class Branch(NamedTuple):
    """Positions `start` to `end` - 1, computed once for all of `spans`, in the first one's cache.

    The children go on from `end`.
    """

    spans: list[Span]
    start: int
    end: int
    children: list[Branch]

    @property
    def own(self) -> slice:
        """Its part of the first span's lists."""
        offset = self.spans[0].start
        return slice(self.start - offset, self.end - offset)

    def walk(self) -> Iterator[Branch]:
        waiting = [self]
        while waiting:
            yield (branch := waiting.pop())
            waiting += branch.children


def alone(span: Span) -> Branch:
    return Branch([span], span.start, span.end, [])


class RowKeys:
    """Numbers rows so that two get the same number only if they are the same input."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of_other(self, row: Hashable) -> int:
        return self._numbers.setdefault(row, -1 - len(self._numbers))

    def of_tokens(self, tokens: Sequence[int], chosen: Sequence[bool]) -> list[int]:
        return [
            self.of_other((int(token), token.source, token.index, flag))
            if type(token) is RowToken
            else 2 * token + flag
            for token, flag in zip(tokens, chosen, strict=False)
        ]


def share_prefixes(spans: Sequence[Span], keys: Sequence[list[int]]) -> list[Branch]:
    """Trees in which spans share the first rows that they have in common, wherever that pays.

    `keys` has each span's RowKeys from position 0, as far as its rows may be shared.
    """
    alike = defaultdict[Hashable, list[int]](list)
    for i, (span, own) in enumerate(zip(spans, keys, strict=True)):
        alike[tuple(own[: span.start]) if len(own) > span.start else span].append(i)
    roots: list[Branch] = []
    for members in alike.values():
        members.sort(key=keys.__getitem__)
        in_common = [_common_length(keys[a], keys[b]) for a, b in pairwise(members)]
        _grow(roots, [spans[i] for i in members], in_common)
    place = {span: i for i, span in enumerate(spans)}
    return sorted(roots, key=lambda root: place[root.spans[0]])


def _common_length(first: list[int], second: list[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _grow(roots: list[Branch], spans: list[Span], in_common: list[int]) -> None:
    """`spans` are sorted by their keys. Span i shares `in_common[i]` positions with the next."""
    waiting = [(roots, 0, len(spans), spans[0].start)]
    while waiting:
        siblings, first, last, start = waiting.pop()
        if last - first == 1:
            if start < spans[first].end:
                siblings.append(Branch([spans[first]], start, spans[first].end, []))
            continue
        end, n_others = min(in_common[first : last - 1]), last - first - 1
        if n_others * (end - start) > _PASS_COST + n_others * _FORK_COST:
            siblings.append(Branch(spans[first:last], start, end, []))
            siblings, start = siblings[-1].children, end
        cuts = [first, *(i + 1 for i in range(first, last - 1) if in_common[i] == end), last]
        waiting += [(siblings, a, b, start) for a, b in reversed(list(pairwise(cuts)))]
