"""Edge attribution patching: each sender's change, times each receiver's gradient."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ember import Model
from ember.experiments import Add, PerPrompt
from ember.research.arrays import Doubles, Floats
from ember.research.circuits.graph import Graph
from ember.research.circuits.pairs import EMBEDDING, Baselines
from ember.research.circuits.parts import Parts
from ember.research.measures import Sloped

_STEPS_AT_ONCE = 5
_CHANGES_AT_ONCE = 1 << 24  # Values, of all senders: 64 MB.


@dataclass(frozen=True)
class _GroupMetric:
    """A group's measures, as `Model.gradients` takes a metric."""

    runs: Baselines

    def differentiable(self, model: Model, prompts: list[list[int]], clean: Any) -> list[Sloped]:
        return list(map(Sloped, self.runs.pairs.measures, self.runs.clean_logits))


def sender_sites(graph: Graph) -> list[str]:
    layers = range(graph.info.n_layers)
    return [f"{layer}:{stage}" for layer in layers for stage in ("heads", "after_mlp")]


def _gradient_run(graph: Graph, runs: Baselines, corruption: float) -> dict[str, Floats]:
    """The stream at each receiver's start and the gradient at its end, by site, for live rows.

    The run's embedding is moved from the clean one toward the corrupt one by `corruption`.
    """
    pairs, experiment = runs.pairs, None
    if corruption:
        moves = np.float32(corruption) * (runs.corrupt[EMBEDDING] - runs.clean[EMBEDDING])
        each = zip(np.split(moves, runs.offsets[1:]), runs.starts, strict=True)
        padded = [np.pad(move, [(start, 0), (0, 0)]) for move, start in each]
        experiment = Add(EMBEDDING, PerPrompt(padded), axes="all")
    starts, ends = list(graph.readers), list(dict.fromkeys(each.end for each in graph.receivers))
    results = runs.model.gradients_batch(
        pairs.clean, _GroupMetric(runs), ends, experiment=experiment, capture=starts
    )

    def all_rows(gradient: Floats, n_tokens: int) -> Floats:
        """The logits' input has only the rows that the metric reads."""
        missing = n_tokens - len(gradient)
        return np.pad(gradient, [(missing, 0), (0, 0)]) if missing else gradient

    found = {site: runs.live_rows(g.activations[site] for g in results) for site in starts}
    for site in ends:
        found[site] = runs.live_rows(all_rows(g[site], len(g.tokens)) for g in results)
    return found


def _changes(graph: Graph, parts: Parts, runs: Baselines, rows: slice) -> Floats:
    """[senders, rows * hidden]: what each writes in the corrupt run, less in the clean one."""

    def change(site: str) -> Floats:
        return runs.corrupt[site][rows] - runs.clean[site][rows]

    embedding, heads = change(EMBEDDING), list(range(graph.info.n_heads))
    changes = np.empty((len(graph.senders), *embedding.shape), np.float32)
    changes[0] = embedding
    for layer in range(graph.info.n_layers):
        written = parts.written(layer, change(f"{layer}:heads"), heads)
        changes[graph.first_head(layer) : graph.mlp(layer)] = written
        changes[graph.mlp(layer)] = change(f"{layer}:after_mlp")
    return changes.reshape(len(changes), -1)


def _stream_gradients(
    graph: Graph, parts: Parts, steps: list[dict[str, Floats]], runs: Baselines, rows: slice
) -> Iterator[tuple[list[int], Floats]]:
    """The receivers at one site, and their [receivers, rows * hidden] summed over the steps.

    Each step goes back through the norm by itself, because the norm's slope differs between them.
    """
    positions = np.tile(runs.positions[rows], len(steps))

    def stacked(site: str) -> Floats:
        return np.concatenate([step[site][rows] for step in steps])

    for start, numbers in graph.readers.items():
        stream, receivers = stacked(start), [graph.receivers[number] for number in numbers]
        at_ends = {end: stacked(end) for end in {receiver.end for receiver in receivers}}
        totals = np.empty((len(numbers), stream.size // len(steps)), np.float32)
        for total, receiver in zip(totals, receivers, strict=True):
            at_end = at_ends[receiver.end]
            own = at_end if receiver.head is None else at_end[:, receiver.head]
            gradient = parts.branch(receiver).gradient(stream, positions, own)
            np.sum(gradient.reshape(len(steps), -1), axis=0, out=total)
        yield numbers, totals


def summed_scores(
    graph: Graph,
    parts: Parts,
    runs: Baselines,
    corruptions: Sequence[float],
    after_step: Callable[[], object],
) -> Doubles:
    """[receivers, senders], summed over a group's pairs and over a run for each corruption."""
    scores = np.zeros(graph.all_edges.shape)
    n_rows = max(1, _CHANGES_AT_ONCE // (len(graph.senders) * graph.info.hidden_size))
    for first_step in range(0, len(corruptions), _STEPS_AT_ONCE):
        steps = []
        for corruption in corruptions[first_step : first_step + _STEPS_AT_ONCE]:
            steps.append(_gradient_run(graph, runs, corruption))
            after_step()
        for first in range(0, len(runs.positions), n_rows):
            rows = slice(first, first + n_rows)
            changes = _changes(graph, parts, runs, rows)
            for numbers, gradients in _stream_gradients(graph, parts, steps, runs, rows):
                n_senders = graph.receivers[numbers[0]].n_senders
                scores[numbers, :n_senders] += runs.model.matmul(gradients, changes[:n_senders])
    return scores
