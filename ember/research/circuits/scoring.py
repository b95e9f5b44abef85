"""Edge attribution patching: each sender's change, times each receiver's gradient."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise, starmap

import numpy as np

from ember import EmberError, Model, Run, Site
from ember.api.access import parts_of, run_with, team_of
from ember.api.piece import products
from ember.copies import add_arrays, copy_arrays, copy_ranges, joined
from ember.experiments import Add, PerPrompt
from ember.levels import Team
from ember.plan.values import Doubles, Floats
from ember.research.circuits.graph import Graph
from ember.research.circuits.pairs import EMBEDDING, Group, Pair
from ember.research.circuits.pieces import Pieces, carried
from ember.research.measures import Sloped, SlopedMetric, reaching, with_answer
from ember.research.runner.items import GRADIENT_ROWS

_STEPS_AT_ONCE = 5
_LOGIT_ROWS = 128
_CHANGES_AT_ONCE = 1 << 24  # So many values of all the senders' changes take 64 MB.

#: A pair's number, and some of its rows among the group's live rows.
Block = tuple[int, range]


def _n_skipped(pair: Pair) -> int:
    return min(pair.start, pair.end - pair.measure.n_rows)


def early_sites(model: Model, graph: Graph, pairs: list[Pair]) -> list[Site]:
    """What gradients need of the rows before the live ones, if they gain by skipping those.

    Every row that is not skipped then gets logits, which can cost more than the skipping saves.
    Convolutions read every row, so a model with them skips none.
    """
    n_rows, n_skipped = sum(pair.end for pair in pairs), sum(map(_n_skipped, pairs))
    measures = [pair.measure for pair in pairs]
    has_few_logits = all(each.site or each.ids is not None for each in measures)
    gains = has_few_logits or n_rows - n_skipped <= min(n_rows / 2, _LOGIT_ROWS)
    if graph.convolutions or not n_skipped or not gains:
        return []
    return reaching(model, model.expand_sites(["*:key", "*:value"]), measures)


def _shared_starts(group: Group) -> list[Run | None]:
    """For each pair, the run of the rows that gradients skip."""

    def start_of(number: int, pair: Pair) -> Run | None:
        if not (end := _n_skipped(pair)):
            return None
        captures = {site: rows[:end] for site, rows in group.early[number].items()}
        return run_with(group.model, pair.clean[:end], captures)

    return list(starmap(start_of, enumerate(group.pairs)))


def _gradient_runs(
    graph: Graph,
    pieces: Pieces,
    group: Group,
    after: list[Run | None] | None,
    corruptions: Sequence[float],
) -> list[dict[str, Floats]]:
    """The stream at each receiver's start and the gradient at its end, by site, for live rows.

    Each run's embedding is moved from the clean one toward the corrupt one by its corruption. A
    corruption of 0 comes alone. Heads that pass through a norm are kept too.
    """
    experiment, count = None, len(corruptions)
    if any(corruptions):
        change, padded = group.corrupt[EMBEDDING] - group.clean[EMBEDDING], []
        for share in map(np.float32, corruptions):
            each = zip(np.split(share * change, group.offsets[1:-1]), group.pairs, strict=True)
            padded += [np.pad(move, [(pair.start, 0), (0, 0)]) for move, pair in each]
        experiment = Add(EMBEDDING, PerPrompt(padded), axes="all")
    normed = [f"{layer}:heads" for layer in graph.head_layers if pieces.norms]
    starts = group.model.expand_sites([*graph.readers, *normed])
    ends = list(dict.fromkeys(each.end for each in graph.receivers))
    prompts = [pair.clean for pair in group.pairs]
    sloped = list(map(Sloped, (pair.measure for pair in group.pairs), group.clean_logits))
    metric, before = SlopedMetric(sloped * count), after and after * count
    try:
        results = group.model.gradients_batch(
            prompts * count, metric, ends, experiment=experiment, capture=starts, after=before
        )
    except EmberError:
        for corruption in corruptions if count > 1 else ():  # Alone, it names the right pair.
            _gradient_runs(graph, pieces, group, after, [corruption])
        raise
    kinds, runs = dict.fromkeys(starts, "activations") | dict.fromkeys(ends, "captures"), []
    for first in range(0, len(results), len(prompts)):
        own = results[first : first + len(prompts)]
        found = [[with_answer(x, Site(site), kind) for x in own] for site, kind in kinds.items()]
        runs.append(dict(zip(kinds, group.live_rows(found), strict=True)))
    return runs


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
    whole = {0: embedding} | {graph.mlp(x): change(f"{x}:after_mlp") for x in graph.mlp_layers}
    copies = ((x, at, changes[sender]) for sender, x in whole.items() for at, changes in by_pair)
    copy_arrays([(out, x[at]) for x, at, outs in copies for out in outs], team_of(group.model))
    for layer in graph.head_layers:
        site = f"{layer}:heads"
        totals = [pieces.summed(layer, step[site][rows]).copy() for step in steps if pieces.norms]
        heads, first, mlp = change(site), graph.first_head(layer), graph.mlp(layer)
        each = ((at, enumerate(changes[first:mlp, -1])) for at, changes in by_pair)
        pieces.write_alone(layer, [(h, heads[at, h], x) for at, outs in each for h, x in outs])
        for at, changes in by_pair:
            plain = changes[first:mlp, -1]  # The last step overwrites it.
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
    team = team_of(group.model)

    def stacked(site: str) -> Floats:
        return joined([step[site][rows] for step in steps], team)

    for start, numbers in graph.readers.items():
        stream, receivers = stacked(start), [graph.receivers[number] for number in numbers]
        totals = np.empty((len(numbers), len(steps) if pieces.norms else 1, *shape), np.float32)
        unset = iter(totals)
        for end, own in groupby(receivers, lambda each: each.end):
            at_end = stacked(end)
            for some in pieces.together(list(own), len(stream)):
                gradients = pieces.gradients(some, stream, positions, at_end)
                by_step = gradients.reshape(len(some), -1, *totals.shape[1:])
                add_arrays([(next(unset), list(terms)) for terms in by_step], team)
        yield numbers, totals


def _by_pair(gradients: Floats, own: Iterable[slice], team: Team | None) -> list[Floats]:
    """Each pair's `own` rows of [receivers, copies, rows, hidden], with a flat row a receiver."""
    rows, n_rows = gradients.reshape(-1, gradients.shape[-1]), gradients.shape[2]
    blocks = np.arange(len(rows) // n_rows)[:, None]
    starts, ends = np.array([(x.start, x.stop) for x in own]).T
    firsts, counts = len(blocks) * starts, ends - starts
    ranges = np.broadcast_arrays(firsts + blocks * counts, blocks * n_rows + starts, counts)
    moved = np.empty_like(rows)
    copy_ranges([(moved, rows)], np.stack(ranges, -1, dtype=np.int64).reshape(-1, 3), team)
    return [x.reshape(len(gradients), -1) for x in np.split(moved, firsts[1:])]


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
    most_rows, backend = max(1, _CHANGES_AT_ONCE // width), parts_of(group.model).backend
    for batch in _batches(group, most_rows):
        rows = slice(batch[0][1].start, batch[-1][1].stop)
        own = {pair: slice(r.start - rows.start, r.stop - rows.start) for pair, r in batch}
        by_pair = _changes(graph, pieces, group, steps, rows, own)
        for numbers, gradients in _stream_gradients(graph, pieces, steps, group, rows):
            n_senders = graph.receivers[numbers[0]].n_senders
            slopes = _by_pair(gradients, own.values(), backend.team)
            changes = [flat[:n_senders] for flat in by_pair.values()]
            for pair, product in zip(own, products(backend, slopes, changes), strict=True):
                scores[pair, numbers, :n_senders] += product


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
    """The edges' scores, [pairs, receivers, senders], as means over a run for each corruption.

    The group must have kept the `early_sites`.
    """
    scores = np.zeros((len(group.pairs), *graph.all_edges.shape))
    after = _shared_starts(group) if any(group.early.values()) else None
    n_fitting = GRADIENT_ROWS // sum(pair.end for pair in group.pairs)
    together = 1 if 0 in corruptions else group.most_copies(n_fitting)
    for first in range(0, len(corruptions), _STEPS_AT_ONCE):
        steps, own = [], corruptions[first : first + _STEPS_AT_ONCE]
        for some in (own[at : at + together] for at in range(0, len(own), together)):
            steps += _gradient_runs(graph, pieces, group, after, some)
            advance(len(group.pairs) * len(some))
        _add_products(scores, graph, pieces, group, steps)
        for step in steps if graph.ends_at_heads else ():
            _add_last_heads(scores, graph.receivers[-1].start, group, step)
    scores /= len(corruptions)
    return scores
