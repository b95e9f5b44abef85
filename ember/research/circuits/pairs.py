"""Pairs of prompts, cut into groups, and the clean and corrupt runs of a group."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ember import EmberError, Model
from ember.experiments import AnyExperiment
from ember.research.arrays import Doubles, Floats
from ember.research.measures import Measure, Reading, wanted_ids
from ember.research.metrics import AnyMetric, measures_for, name_of
from ember.research.prompts import Prompts, common_length, token_pairs

EMBEDDING = "0:before_layer"

_GROUP_ROWS = 256  # One pass's worth.
_GROUP_VALUES = 1 << 22  # Of the stream, in all layers. A group's arrays are some tens of that.


@dataclass(frozen=True)
class Pairs:
    clean: list[list[int]]
    corrupt: list[list[int]]
    measures: list[Measure]
    metric: str

    def __len__(self) -> int:
        return len(self.clean)

    def n_tokens(self, pair: int) -> int:
        """With the part of an answer that the model must read."""
        return len(self.clean[pair]) + len(self.measures[pair].continuation)

    def groups(self, model: Model) -> Iterator["Pairs"]:
        most = min(_GROUP_ROWS, _GROUP_VALUES // (model.info.n_layers * model.info.hidden_size))
        first = n_rows = 0
        for pair in range(len(self)):
            if pair > first and n_rows + self.n_tokens(pair) > most:
                yield self._part(slice(first, pair))
                first, n_rows = pair, 0
            n_rows += self.n_tokens(pair)
        yield self._part(slice(first, None))

    def _part(self, own: slice) -> "Pairs":
        return Pairs(self.clean[own], self.corrupt[own], self.measures[own], self.metric)


def read_pairs(model: Model, clean: Prompts, corrupt: Prompts, metric: AnyMetric) -> Pairs:
    good, bad = token_pairs(model, clean, corrupt)
    for number, (first, second) in enumerate(zip(good, bad, strict=True)):
        if first == second:
            raise EmberError(f"pair {number}: the clean and the corrupt prompt have the same tokens")
    return Pairs(good, bad, measures_for(model, metric, good), name_of(metric))


class Baselines:
    """A group's clean and corrupt runs.

    Up to its first differing token, a pair's two runs are the same, and so no edge carries any
    change. Only the rows from there on, the live rows, are kept: those of all pairs in one array.
    """

    def __init__(self, model: Model, pairs: Pairs, capture: Sequence[str]) -> None:
        self.model, self.pairs = model, pairs
        self.starts = np.array(list(map(common_length, pairs.clean, pairs.corrupt)))
        live = [np.arange(start, pairs.n_tokens(pair)) for pair, start in enumerate(self.starts)]
        #: Of each live row.
        self.positions = np.concatenate(live)
        #: The number of each pair's first live row.
        self.offsets = np.cumsum([0, *map(len, live[:-1])])

        both = Reading(pairs.measures * 2, wanted_ids(pairs.measures))
        runs = both.runs(model, pairs.clean + pairs.corrupt, [], None, [EMBEDDING, *capture])
        in_order = sorted(runs, key=lambda run: run.prompt)
        good, bad = in_order[: len(pairs)], in_order[len(pairs) :]
        self.clean_logits = [run.logits for run in good]
        self.clean_values = self._values(self.clean_logits)
        self.corrupt_values = self._values(run.logits for run in bad)
        #: By site, [live rows, ...].
        self.clean, self.corrupt = (
            {site: self.live_rows(run.captures[site] for run in side) for site in (EMBEDDING, *capture)}
            for side in (good, bad)
        )

    def live_rows(self, arrays: Iterable[Floats]) -> Floats:
        """From an array of all rows for each pair."""
        return np.concatenate([each[i:] for each, i in zip(arrays, self.starts, strict=True)])

    def _values(self, logits: Iterable[Floats]) -> Doubles:
        reading = Reading(self.pairs.measures, wanted_ids(self.pairs.measures))
        each = enumerate(zip(logits, self.clean_logits, strict=True))
        return np.array([reading.value(pair, own, clean) for pair, (own, clean) in each])

    def corrupt_values_under(self, experiment: AnyExperiment) -> Doubles:
        reading = Reading(self.pairs.measures, wanted_ids(self.pairs.measures))
        runs = reading.runs(self.model, self.pairs.corrupt, [], experiment)
        return self._values(run.logits for run in sorted(runs, key=lambda run: run.prompt))
