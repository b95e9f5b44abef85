"""Pairs of prompts, and the runs of a group of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

import numpy as np

from ember import Batch, EmberError, Event, Model, Site
from ember.api.access import context_ending_at, decode_capturing, team_of
from ember.backends.capacity import how_many
from ember.copies import copy_arrays
from ember.experiments import AnyExperiment
from ember.plan.values import Doubles, Floats
from ember.research.measures import Measure, Reading, site_of, width_at
from ember.research.runner.items import PASS_ROWS, Item, cache_bytes
from ember.research.runner.runner import Ids
from ember.row_tokens import shared_length

EMBEDDING = "0:before_layer"

_PAGE = 64  # The positions in a page of the cache. A fork copies those before its start.
_STREAMS = 16  # A pair's runs and gradients hold about this many times the stream of every layer.

#: Each sequence's logits, and by its number its captures.
_Decoded = tuple[list[Floats], dict[int, dict[Site, Floats]]]


@dataclass(frozen=True)
class Pair:
    """A clean and a corrupt prompt. Before `start` their runs agree, so no edge carries a change.

    The rows from there on are the live rows. They include those of an answer of several tokens.
    """

    clean: list[int]
    corrupt: list[int]
    measure: Measure
    start: int

    @property
    def end(self) -> int:
        return len(self.clean) + len(self.measure.continuation)

    def tokens(self, side: str) -> list[int]:
        """The "clean" or the "corrupt" prompt, and the answer's tokens that are read after it."""
        return [*getattr(self, side), *self.measure.continuation]


def families(clean: Ids, corrupt: Ids) -> list[int]:
    """For each pair, the first of those that cannot be held out from it.

    Those are the pairs with its clean prompt, its mirror image, and so on from them. A corrupt
    prompt alone joins none, since one may be the baseline of a whole task.
    """
    pairs = [(tuple(good), tuple(bad)) for good, bad in zip(clean, corrupt, strict=True)]
    known, joined = set(pairs), dict[tuple[int, ...], tuple[int, ...]]()

    def root(prompt: tuple[int, ...]) -> tuple[int, ...]:
        while prompt in joined:
            prompt = joined[prompt]
        return prompt

    for good, bad in pairs:
        if (bad, good) in known and root(good) != root(bad):
            joined[root(good)] = root(bad)
    firsts: dict[tuple[int, ...], int] = {}
    return [firsts.setdefault(root(good), number) for number, (good, _) in enumerate(pairs)]


def _first_difference(clean: list[int], corrupt: list[int]) -> int:
    # The rows of any two images have the same ids, which are of a subclass of int.
    rows_of_media = (i for i, token in enumerate(clean) if type(token) is not int)
    return min(shared_length(clean, corrupt), next(rows_of_media, len(clean)))


def pairs_of(model: Model, good: Ids, bad: Ids, measures: list[Measure]) -> list[Pair]:
    pairs = list(map(Pair, good, bad, measures, map(_first_difference, good, bad)))
    for number, pair in enumerate(pairs):
        if pair.start == len(pair.clean):
            raise EmberError(f"pair {number}: the clean and corrupt prompts have the same tokens")
        if pair.end > (limit := model.info.context_length):
            raise EmberError(f"pair {number}: {pair.end} tokens do not fit the context of {limit}")
    return pairs


def items_of(model: Model, pairs: list[Pair], n_runs: int, n_bytes: int = 0) -> list[Item]:
    """An item for each pair, which is run `n_runs` times and holds `n_bytes` beside its runs."""
    row_bytes = 4 * _STREAMS * model.info.n_layers * model.info.hidden_size
    return [
        Item(number, pair.tokens("clean"), pair.end * row_bytes + n_bytes, pair, steps=n_runs)
        for number, pair in enumerate(pairs)
    ]


class Group:
    """Runs some pairs. Each pair's shared start runs once.

    Its arrays hold the live rows of all the pairs, one pair after another.
    """

    def __init__(
        self,
        model: Model,
        pairs: list[Pair],
        clean: Sequence[str],
        corrupt: Sequence[str],
        early: Sequence[str] = (),
    ) -> None:
        """Run both sides, and keep the embedding and the sites in `clean` and `corrupt`.

        The sites in `early` are kept for each pair's rows before the live ones, if it has any.
        """
        self.model, self.pairs = model, pairs
        site = site_of(pair.measure for pair in pairs)
        self._context = context_ending_at(model, site) if site else model.context()
        self._width = width_at(model, site)
        self._reading = Reading([pair.measure for pair in pairs], None)
        self._live = [range(pair.start, pair.end) for pair in pairs]
        #: The position of each live row.
        self.positions = np.concatenate(self._live)
        #: The number of each pair's first live row, and then the number of rows.
        self.offsets: list[int] = np.cumsum([0, *map(len, self._live)]).tolist()
        starts = [range(pair.start) for pair in pairs]
        self._early_logits, self.early = self._decode("clean", starts, None, early)
        self.clean_logits, self.clean = self._captured("clean", clean)
        corrupt_logits, self.corrupt = self._captured("corrupt", corrupt)
        self.clean_values = self._values(self.clean_logits)
        self.corrupt_values = self._values(corrupt_logits)

    def copies_in(self, event: Event) -> Iterator[tuple[int, slice, slice]]:
        """Each copy of the group that an event has: its number, its rows there, and the live ones.

        An event has whole sequences, in order.
        """
        copy, pair = divmod(int(event.sequences[0]), len(self.pairs))
        at, first = 0, self.offsets[pair]
        while count := min(len(event.positions) - at, len(self.positions) - first):
            yield copy, slice(at, at + count), slice(first, first + count)
            copy, at, first = copy + 1, at + count, 0

    def most_copies(self, wanted: int) -> int:
        """How many copies of the group fit one pass, and half of the memory budget.

        Each holds every sender's change, its logits, and its own end of each pair's cache.
        """
        info, n_rows, cache = self.model.info, len(self.positions), cache_bytes(self.model)
        row_values = info.hidden_size * info.n_layers * (info.n_heads + 1) + self._width
        n_bytes = 4 * n_rows * row_values
        n_bytes += sum(2 * cache(pair.end - pair.start // _PAGE * _PAGE) for pair in self.pairs)
        return how_many(2 * n_bytes, min(wanted, PASS_ROWS // n_rows))

    def live_rows(self, by_site: list[list[Floats]]) -> list[Floats]:
        """Join each site's arrays of the pairs' last rows into live rows. Absent rows are zeros."""
        pairs, joined = [], []
        for arrays in by_site:
            joined.append(live := np.empty((len(self.positions), *arrays[0].shape[1:]), np.float32))
            for x, (start, end) in zip(arrays, pairwise(self.offsets), strict=True):
                if (first := end - len(x)) > start:
                    live[start:first] = 0
                pairs.append((live[max(start, first) : end], x[start - end :]))
        copy_arrays(pairs, team_of(self.model))
        return joined

    def corrupt_values_under(self, experiment: AnyExperiment, n_copies: int) -> Doubles:
        """Each pair's metric in copies of its corrupt run under the experiment: [copies, pairs]."""
        (logits, _), count = self._run("corrupt", n_copies, experiment, ()), len(self.pairs)
        return np.array([self._values(logits[x : x + count]) for x in range(0, len(logits), count)])

    def _decode(
        self, side: str, spans: list[range], experiment: AnyExperiment, sites: Sequence[str]
    ) -> _Decoded:
        """For each span, of the pairs in turn, the logits that the pair's measure reads in it."""
        tokens, sequences, wanted, counts = [], [], [], []
        for number, (pair, span) in enumerate(zip(cycle(self.pairs), spans)):
            is_read = [position >= pair.end - pair.measure.n_rows for position in span]
            tokens += pair.tokens(side)[span.start : span.stop]
            sequences += [number] * len(span)
            wanted += is_read
            counts.append(sum(is_read))
        logits, captures = np.zeros((0, self._width), np.float32), dict[int, dict[Site, Floats]]()
        if tokens:
            batch = Batch(tokens, sequences=sequences, logits=wanted)
            logits, captures = decode_capturing(self._context, batch, experiment, sites)
        return np.split(logits, np.cumsum(counts[:-1], dtype=int)), captures

    def _run(
        self, side: str, n_copies: int, experiment: AnyExperiment, sites: Sequence[str]
    ) -> _Decoded:
        held = self._context.sequences
        for number, pair in enumerate(self.pairs * n_copies):
            if pair.start and number not in held:
                self._context.fork(number % len(self.pairs), number)
            self._context.truncate(pair.start, number)
        late, captures = self._decode(side, self._live * n_copies, experiment, sites)
        return list(map(np.concatenate, zip(cycle(self._early_logits), late))), captures

    def _captured(self, side: str, sites: Sequence[str]) -> tuple[list[Floats], dict[str, Floats]]:
        logits, captures = self._run(side, 1, None, [EMBEDDING, *sites])
        by_site = [[each[site] for each in captures.values()] for site in captures[0]]
        return logits, dict(zip(captures[0], self.live_rows(by_site), strict=True))

    def _values(self, logits: list[Floats]) -> Doubles:
        cases = zip(range(len(logits)), logits, self.clean_logits, strict=True)
        return np.array(self._reading.values(cases, team_of(self.model)))
