"""Edge attribution patching: each sender's change, times each receiver's gradient."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from ember import Run, Site
from ember.experiments import Add, PerPrompt
from ember.plan.values import Doubles, Floats
from ember.research.circuits.graph import Graph
from ember.research.circuits.pairs import EMBEDDING, Group
from ember.research.circuits.pieces import Pieces, carried
from ember.research.measures import Sloped, SlopedMetric, reaching, with_answer

_STEPS_AT_ONCE = 5
_LOGIT_ROWS = 128
_CHANGES_AT_ONCE = 1 << 24  # So many values of all the senders' changes take 64 MB.

#: A pair's number, and some of its rows among the group's live rows.
Block = tuple[int, range]


def _shared_starts(group: Group) -> list[Run | None] | None:
    """Runs of the rows before the live ones, if gradients gain by skipping those.

    Every row that is not skipped then gets logits, which can cost more than the skipping saves.
    """
    pairs = group.pairs
    ends = [min(pair.start, pair.end - pair.measure.n_rows) for pair in pairs]
    n_rows = sum(pair.end for pair in pairs)
    measures = [pair.measure for pair in pairs]
    has_few_logits = all(each.site or each.ids is not None for each in measures)
    if not any(ends) or not (has_few_logits or n_rows - sum(ends) <= min(n_rows / 2, _LOGIT_ROWS)):
        return None
    starts = [pair.clean[:end] for pair, end in zip(pairs, ends, strict=True) if end]
    sites = reaching(group.model, group.model.expand_sites(["*:key", "*:value"]), measures)
    runs = iter(group.model.run_batch(starts, sites, logits="none"))
    return [next(runs) if end else None for end in ends]


def _gradient_run(
    graph: Graph, pieces: Pieces, group: Group, after: list[Run | None] | None, corruption: float
) -> dict[str, Floats]:
    """The stream at each receiver's start and the gradient at its end, by site, for live rows.

    The run's embedding is moved from the clean one toward the corrupt one by `corruption`.
    Heads that pass through a norm are kept too.
    """
    experiment = None
    if corruption:
        moves = np.float32(corruption) * (group.corrupt[EMBEDDING] - group.clean[EMBEDDING])
        each = zip(np.split(moves, group.offsets[1:-1]), group.pairs, strict=True)
        padded = [np.pad(move, [(pair.start, 0), (0, 0)]) for move, pair in each]
        experiment = Add(EMBEDDING, PerPrompt(padded), axes="all")
    normed = [f"{layer}:heads" for layer in graph.head_layers if pieces.norms]
    starts = group.model.expand_sites([*graph.readers, *normed])
    ends = list(dict.fromkeys(each.end for each in graph.receivers))
    prompts = [pair.clean for pair in group.pairs]
    metric = SlopedMetric(
        list(map(Sloped, (pair.measure for pair in group.pairs), group.clean_logits))
    )
    results = group.model.gradients_batch(
        prompts, metric, ends, experiment=experiment, capture=starts, after=after
    )
    kinds = dict.fromkeys(starts, "activations") | dict.fromkeys(ends, "captures")
    return {
        site: group.live_rows([with_answer(each, Site(site), kind) for each in results])
        for site, kind in kinds.items()
    }


def _changes(
    graph: Graph,
    pieces: Pieces,
    group: Group,
    steps: list[dict[str, Floats]],
    rows: slice,
    own: dict[int, slice],
) -> dict[int, Floats]:
    """The senders' changes in each pair's `own` rows of `rows`: [senders, copies * rows * hidden].

    That is what each sender writes in the corrupt run, less what it writes in the clean one. If the
    heads pass through a norm, there is a copy for each step, with the norm's slope in that step.
    """

    def change(site: str) -> Floats:
        return group.corrupt[site][rows] - group.clean[site][rows]

    embedding = change(EMBEDDING)
    # The pairs share one array, since a large one gets huge pages, and so far fewer page faults.
    n_senders, hidden = len(graph.senders), graph.info.hidden_size
    n_copies = len(steps) if pieces.norms else 1
    memory = np.empty((len(embedding), n_senders * n_copies * hidden), np.float32)
    by_pair = [(at, memory[at].reshape(n_senders, n_copies, -1, hidden)) for at in own.values()]
    for at, changes in by_pair:
        changes[0] = embedding[at]
    for layer in graph.mlp_layers:
        of_mlp = change(f"{layer}:after_mlp")
        for at, changes in by_pair:
            changes[graph.mlp(layer)] = of_mlp[at]
    for layer in graph.head_layers:
        site = f"{layer}:heads"
        totals = [pieces.summed(layer, step[site][rows]).copy() for step in steps if pieces.norms]
        written, bias = pieces.written(layer, change(site), range(graph.n_heads(layer)))
        first, mlp = graph.first_head(layer), graph.mlp(layer)
        for at, changes in by_pair:
            plain = np.subtract(written[:, at], bias, out=changes[first:mlp, -1])
            for step, total in enumerate(totals):
                changes[first:mlp, step] = carried(pieces.norms[layer], total[at], plain)
    return {pair: x.reshape(n_senders, -1) for pair, (_, x) in zip(own, by_pair, strict=True)}


def _stream_gradients(
    graph: Graph, pieces: Pieces, steps: list[dict[str, Floats]], group: Group, rows: slice
) -> Iterator[tuple[list[int], Floats]]:
    """The receivers at one site, and their gradients, [receivers, copies, rows, hidden].

    Each step goes back through the norm by itself, because the norm's slope differs between them.
    The steps are then summed, unless `_changes` has a copy for each.
    """
    positions, shape = np.tile(group.positions[rows], len(steps)), steps[0][EMBEDDING][rows].shape

    def stacked(site: str) -> Floats:
        return np.concatenate([step[site][rows] for step in steps])

    for start, numbers in graph.readers.items():
        stream, receivers = stacked(start), [graph.receivers[number] for number in numbers]
        at_ends = {end: stacked(end) for end in {receiver.end for receiver in receivers}}
        totals = np.empty((len(numbers), len(steps) if pieces.norms else 1, *shape), np.float32)
        # The heads of one end share a plan, so they go together.
        for total, receiver in sorted(zip(totals, receivers, strict=True), key=lambda x: x[1].end):
            at_end = at_ends[receiver.end]
            own = at_end if receiver.head is None else at_end[:, receiver.head]
            gradient = pieces.gradient(receiver, stream, positions, own)
            np.add.reduce(gradient.reshape(-1, *total.shape), out=total)
        yield numbers, totals


def _batches(group: Group, most_rows: int) -> Iterator[list[Block]]:
    """Cuts the live rows into batches.

    A pair's cuts depend on that pair alone, so its sums have the same bits in any group.
    """
    batch: list[Block] = []
    for pair, (start, end) in enumerate(pairwise(group.offsets)):
        for first in range(start, end, most_rows):
            rows = range(first, min(first + most_rows, end))
            if batch and rows.stop - batch[0][1].start > most_rows:
                yield batch
                batch = []
            batch.append((pair, rows))
    yield batch


def _add_products(
    scores: Doubles, graph: Graph, pieces: Pieces, group: Group, steps: list[dict[str, Floats]]
) -> None:
    width = len(graph.senders) * graph.info.hidden_size * (len(steps) if pieces.norms else 1)
    most_rows = max(1, _CHANGES_AT_ONCE // width)
    for batch in _batches(group, most_rows):
        rows = slice(batch[0][1].start, batch[-1][1].stop)
        own = {pair: slice(r.start - rows.start, r.stop - rows.start) for pair, r in batch}
        by_pair = _changes(graph, pieces, group, steps, rows, own)
        for numbers, gradients in _stream_gradients(graph, pieces, steps, group, rows):
            n_senders = graph.receivers[numbers[0]].n_senders
            for pair, flat in by_pair.items():
                slopes = gradients[:, :, own[pair]].reshape(len(numbers), -1)
                scores[pair, numbers, :n_senders] += group.model.matmul(slopes, flat[:n_senders])


def _add_last_heads(scores: Doubles, site: str, group: Group, step: dict[str, Floats]) -> None:
    """Add the scores of a sink that reads the heads at `site`, the last senders, directly."""
    terms = (group.corrupt[site] - group.clean[site]).astype(np.float64) * step[site]
    for own, rows in zip(scores, np.split(terms, group.offsets[1:-1]), strict=True):
        own[-1, -rows.shape[1] :] += rows.sum(axis=0).sum(axis=1)


def edge_scores(
    graph: Graph,
    pieces: Pieces,
    group: Group,
    corruptions: Sequence[float],
    advance: Callable[[int], object],
) -> Doubles:
    """The edges' scores, [pairs, receivers, senders], as means over a run for each corruption."""
    scores = np.zeros((len(group.pairs), *graph.all_edges.shape))
    # Convolutions read every row, so a model with them skips none.
    after = None if graph.convolutions else _shared_starts(group)
    for first in range(0, len(corruptions), _STEPS_AT_ONCE):
        steps = []
        for corruption in corruptions[first : first + _STEPS_AT_ONCE]:
            steps.append(_gradient_run(graph, pieces, group, after, corruption))
            advance(len(group.pairs))
        _add_products(scores, graph, pieces, group, steps)
        for step in steps if graph.ends_at_heads else ():
            _add_last_heads(scores, graph.receivers[-1].start, group, step)
    scores /= len(corruptions)
    return scores
