"""The tokens that a call appends to its sequences, and the tree of what they have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from ember.plan.sites import Site
from ember.plan.values import Floats, Kept
from ember.row_tokens import RowToken

Logits = Literal["last", "all", "none"]
LOGITS = ("last", "all", "none")

# What it costs to share a prefix, counted in rows. The prefix needs a pass of its own, which reads
# all the weights again, and each span that forks from it copies a page of the cache.
PASS_COST, _FORK_COST = 8, 2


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
    #: The inputs of a plan that starts at a site, for every position from 0 on.
    given: Mapping[Site, Floats] = field(default_factory=dict)
    #: Whether no tokens will follow, so that the recurrent states at its end need not be stored.
    is_last: bool = field(default=False, kw_only=True)
    #: The records of every position from 0 on, for a plan that writes or reads a tape.
    kept: Kept | None = field(default=None, kw_only=True)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def number(self) -> int:
        """The sequence's number as experiments see it. A variant shows its prompt's instead."""
        return self.sequence

    def given_rows(self, site: Site, start: int, end: int) -> Floats:
        """The input at a site, for positions `start` to `end` - 1. It must not be changed."""
        return self.given[site][start:end]


def extremes_of(spans: Sequence[Span]) -> tuple[int, float]:
    """What bounds a pass's memory: the most rows in a span, and the largest share chosen."""
    return max(x.end for x in spans), max(sum(x.chosen) / x.end for x in spans)


def chosen_rows(n_rows: int, logits: Logits) -> list[bool]:
    """For each of `n_rows` rows, whether it gets logits."""
    return [logits == "all"] * (n_rows - 1) + [logits != "none"]


def prompt_span(sequence: int, tokens: list[int], logits: Logits) -> Span:
    return Span(sequence, 0, tokens, chosen_rows(len(tokens), logits), len(tokens))


class Branch(NamedTuple):
    """Positions `start` to `end` - 1, which all of `spans` have in common.

    They are computed once, in the cache of the first span. The `children` go on from `end`.
    """

    spans: list[Span]
    start: int
    end: int
    children: list[Branch]

    @property
    def own(self) -> slice:
        """The branch's rows, as a slice of the first span's `tokens` and `chosen`."""
        offset = self.spans[0].start
        return slice(self.start - offset, self.end - offset)

    def walk(self) -> Iterator[Branch]:
        waiting = [self]
        while waiting:
            yield (branch := waiting.pop())
            waiting += branch.children


def alone(span: Span) -> Branch:
    """A branch for a whole span that shares nothing."""
    return Branch([span], span.start, span.end, [])


def in_steps(span: Span) -> Branch:
    """A branch for a span's prompt, and then one for each token of its answer, as in generation."""
    length = span.end if span.prompt_length is None else span.prompt_length
    first_step = min(max(length, span.start + 1), span.end)
    later: list[Branch] = []
    for position in reversed(range(first_step, span.end)):
        later = [Branch([span], position, position + 1, later)]
    return Branch([span], span.start, first_step, later)


class RowKeys:
    """Numbers rows so that two get the same number only if they are the same input."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of_other(self, row: Hashable) -> int:
        """A negative number for a row that is not just a token, such as an image's."""
        return self._numbers.setdefault(row, -1 - len(self._numbers))

    def of_tokens(self, tokens: Sequence[int], chosen: Sequence[bool]) -> list[int]:
        """A number for each row. A token that gets logits differs from one that does not."""
        return [
            self.of_other((int(token), token.source, token.index, is_chosen))
            if type(token) is RowToken
            else 2 * token + is_chosen
            for token, is_chosen in zip(tokens, chosen, strict=False)
        ]


def share_prefixes(spans: Sequence[Span], keys: Sequence[list[int]]) -> list[Branch]:
    """Trees in which spans share the first rows that they have in common, wherever that pays.

    `keys` has each span's RowKeys from position 0, as far as its rows may be shared.
    """
    alike = defaultdict[Hashable, list[int]](list)
    for i, (span, own) in enumerate(zip(spans, keys, strict=True)):
        # Only spans with the same history can share. One with no row to share is a group of one.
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
    """Add to `roots` the trees of `spans`, which are sorted by their keys.

    Span i has `in_common[i]` positions in common with the next. A range of spans gets a branch for
    what they all share, if that saves enough rows, and is then cut wherever neighbours share no
    more.
    """
    # Each entry: the list to add branches to, a range of spans, and the position to go on from.
    waiting = [(roots, 0, len(spans), spans[0].start)]
    while waiting:
        siblings, first, last, start = waiting.pop()
        if last - first == 1:
            if start < spans[first].end:
                siblings.append(Branch([spans[first]], start, spans[first].end, []))
            continue
        end, n_others = min(in_common[first : last - 1]), last - first - 1
        if n_others * (end - start) > PASS_COST + n_others * _FORK_COST:
            siblings.append(Branch(spans[first:last], start, end, []))
            siblings, start = siblings[-1].children, end
        cuts = [first, *(i + 1 for i in range(first, last - 1) if in_common[i] == end), last]
        waiting += [(siblings, a, b, start) for a, b in reversed(list(pairwise(cuts)))]
