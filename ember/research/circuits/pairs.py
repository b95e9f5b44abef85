"""Pairs of prompts, and the runs of a group of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ember import Batch, EmberError, Event, Model, hook
from ember.api.access import context_ending_at, team_of
from ember.experiments import AnyExperiment
from ember.plan.values import Doubles, Floats
from ember.research.measures import Measure, Reading, site_of, width_at
from ember.research.runner.items import Item
from ember.research.runner.runner import Ids
from ember.row_tokens import shared_length

EMBEDDING = "0:before_layer"

_STREAMS = 16  # A pair's runs and gradients hold about this many times the stream of every layer.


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
        self, model: Model, pairs: list[Pair], clean: Sequence[str], corrupt: Sequence[str]
    ) -> None:
        """Run both sides, and keep the embedding and the sites in `clean` and `corrupt`."""
        self.model, self.pairs = model, pairs
        site = site_of(pair.measure for pair in pairs)
        self._context = context_ending_at(model, site) if site else model.context()
        self._width = width_at(model, site)
        self._live = [range(pair.start, pair.end) for pair in pairs]
        #: The position of each live row.
        self.positions = np.concatenate(self._live)
        #: The number of each pair's first live row, and then the number of rows.
        self.offsets: list[int] = np.cumsum([0, *map(len, self._live)]).tolist()
        self._early_logits = self._decode("clean", [range(pair.start) for pair in pairs], None)
        self.clean_logits, self.clean = self._captured("clean", clean)
        corrupt_logits, self.corrupt = self._captured("corrupt", corrupt)
        self.clean_values = self._values(self.clean_logits)
        self.corrupt_values = self._values(corrupt_logits)

    def rows_of(self, event: Event) -> slice:
        """The live rows that an event has. It has whole sequences, in order."""
        first = self.offsets[event.sequences[0]]
        return slice(first, first + len(event.positions))

    def live_rows(self, arrays: list[Floats]) -> Floats:
        """Join an array of each pair's last rows into live rows, with zeros for those it lacks."""
        live = np.zeros((len(self.positions), *arrays[0].shape[1:]), np.float32)
        for x, (start, end) in zip(arrays, pairwise(self.offsets), strict=True):
            live[max(start, end - len(x)) : end] = x[start - end :]
        return live

    def corrupt_values_under(self, experiment: AnyExperiment) -> Doubles:
        """Each pair's metric in its corrupt run, under the experiment."""
        return self._values(self._run("corrupt", experiment))

    def _decode(self, side: str, spans: list[range], experiment: AnyExperiment) -> list[Floats]:
        """For each pair, the logits that its measure reads among the positions of its span."""
        tokens, sequences, wanted, counts = [], [], [], []
        for number, (pair, span) in enumerate(zip(self.pairs, spans, strict=True)):
            is_read = [position >= pair.end - pair.measure.n_rows for position in span]
            tokens += pair.tokens(side)[span.start : span.stop]
            sequences += [number] * len(span)
            wanted += is_read
            counts.append(sum(is_read))
        logits = np.zeros((0, self._width), np.float32)
        if tokens:
            batch = Batch(tokens, sequences=sequences, logits=wanted)
            logits = self._context.decode(batch, experiment=experiment)
        return np.split(logits, np.cumsum(counts[:-1], dtype=int))

    def _run(self, side: str, experiment: AnyExperiment) -> list[Floats]:
        for number, pair in enumerate(self.pairs):
            self._context.truncate(pair.start, number)
        late = self._decode(side, self._live, experiment)
        return list(map(np.concatenate, zip(self._early_logits, late, strict=True)))

    def _captured(self, side: str, sites: Sequence[str]) -> tuple[list[Floats], dict[str, Floats]]:
        found: dict[str, Floats] = {}

        def keep(event: Event, values: Floats) -> None:
            if event.site not in found:
                found[event.site] = np.empty((len(self.positions), *values.shape[1:]), np.float32)
            found[event.site][self.rows_of(event)] = values

        return self._run(side, hook([EMBEDDING, *sites], keep, observation_only=True)), found

    def _values(self, logits: list[Floats]) -> Doubles:
        reading = Reading([pair.measure for pair in self.pairs], None)
        cases = zip(range(len(logits)), logits, self.clean_logits, strict=True)
        return np.array(reading.values(cases, team_of(self.model)))
