"""Cuts a run's samples into shards, and computes a shard's rows of every array."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from ember import Model, Site
from ember.api.access import team_of
from ember.backends.capacity import budget_of
from ember.copies import joined
from ember.experiments import Job, PerPrompt
from ember.plan.values import Doubles, Floats
from ember.research.runner.items import Item, batches, cache_bytes
from ember.research.runner.runner import Arrays, added
from ember.row_tokens import shared_length
from ember.text.roles import with_turns
from ember.text.windows import Windows

LOGITS = "logits"

# A shard is what a kill can lose, and what is held in memory.
SHARD_TOKENS = 2048
_SHARD_VALUES = 1 << 23


class Excerpt(NamedTuple):
    """A sample, or one window of it. `positions` are the rows to keep, counted within `tokens`."""

    sample: int
    tokens: list[int]
    positions: list[int]
    is_last: bool
    has_bos: bool
    #: The position in the sample at which `tokens` begin.
    start: int = 0


class Shard(NamedTuple):
    first_sample: int
    first_row: int
    excerpts: list[Excerpt]

    def part_of(self, job: Job) -> Job.Part:
        """The experiment, which sees each sample's number, and positions in the whole sample."""
        numbers, *_, has_bos, starts = zip(*self.excerpts, strict=True)
        return job.part(numbers, starts, has_bos)

    @property
    def n_finished(self) -> int:
        """How many samples end in this shard."""
        return sum(excerpt.is_last for excerpt in self.excerpts)


class Spec(NamedTuple):
    """What each shard computes. `shapes` has a row's shape for each site, and for any LOGITS."""

    shapes: dict[str, tuple[int, ...]]
    pooling: str
    windows: Windows | None
    memory: int | None


def read_samples(work: IO[str]) -> Iterator[Excerpt]:
    """Each sample as one whole excerpt."""
    work.seek(0)
    for sample, (ids, chosen, has_bos, turns) in enumerate(map(json.loads, work)):
        yield Excerpt(sample, with_turns(ids, turns), chosen, True, has_bos)


def _excerpts(whole: Excerpt, spec: Spec) -> list[Excerpt]:
    """The windows of a sample that some array needs."""
    if spec.windows is None:
        return [whole]
    excerpts, chosen = [], whole.positions
    for start, ids, new in spec.windows.over(whole.tokens, whole.has_bos):
        own = chosen[bisect_left(chosen, new.start) : bisect_left(chosen, new.stop)]
        if own or (LOGITS in spec.shapes and new.stop == len(whole.tokens)):
            rows = [at - start for at in own]
            excerpts.append(Excerpt(whole.sample, ids, rows, False, whole.has_bos, start))
    return [*excerpts[:-1], excerpts[-1]._replace(is_last=True)]


def read_shards(work: IO[str], spec: Spec) -> Iterator[Shard]:
    """Cut the samples into shards. The cuts depend on the job alone, so a resumed run has them."""
    row_values = sum(map(math.prod, spec.shapes.values()))
    shard, n_tokens, n_rows = Shard(0, 0, []), 0, 0
    for whole in read_samples(work):
        for index, excerpt in enumerate(_excerpts(whole, spec)):
            n_values = (n_rows - shard.first_row) * row_values
            is_full = n_tokens >= SHARD_TOKENS or n_values >= _SHARD_VALUES
            if is_full and (not index or spec.pooling == "none"):  # A pooled row has one shard.
                yield shard
                shard, n_tokens = Shard(excerpt.sample, n_rows, []), 0
            # Tokens that a sample shares with the one before it cost nothing.
            before = shard.excerpts[-1].tokens if shard.excerpts else []
            n_tokens += max(1, len(excerpt.tokens) - shared_length(before, excerpt.tokens))
            n_rows += len(excerpt.positions) if spec.pooling == "none" else excerpt.is_last
            shard.excerpts.append(excerpt)
    yield shard


def _items(model: Model, spec: Spec, excerpts: list[Excerpt]) -> Iterator[Item]:
    """An item for each excerpt. Two windows of a sample get different kinds, and so batches.

    An experiment would take them for one.
    """
    cache, row_bytes = cache_bytes(model), 4 * sum(map(math.prod, spec.shapes.values()))
    n_cuts = 0
    for index, excerpt in enumerate(excerpts):
        n_bytes = cache(len(excerpt.tokens)) + row_bytes * len(excerpt.positions)
        yield Item(index, excerpt.tokens, n_bytes, excerpt, kind=n_cuts)
        n_cuts += not excerpt.is_last


class _SiteRows:
    """A site's rows of one shard."""

    def __init__(self, spec: Spec, site: Site) -> None:
        self._spec, self._site = spec, site
        self.rows: list[Floats] = []
        self._sum: Doubles | None = None
        self._count = 0

    def add(self, excerpt: Excerpt, rows: Floats) -> None:
        rows = rows[: len(excerpt.positions)]
        if self._spec.pooling == "mean":
            # Row by row, so that the sum does not depend on where windows end.
            terms = rows if self._sum is None else np.concatenate([self._sum, rows])
            self._sum = terms.sum(axis=0, dtype=np.float64, keepdims=True)
            self._count += len(rows)
            if not excerpt.is_last:
                return
            rows = (self._sum / self._count).astype(np.float32)
            self._sum, self._count = None, 0
        if missing := self._spec.shapes[self._site][-1] - rows.shape[-1]:
            unseen = -np.inf if self._site.stage == "scores" else 0  # Keys past a prompt's end.
            rows = np.pad(rows, [(0, 0), (0, 0), (0, missing)], constant_values=unseen)
        self.rows.append(rows)


def compute_shard(
    spec: Spec, model: Model, work: tuple[Shard, Job.Part]
) -> tuple[Arrays, list[int]]:
    """One shard's rows of every array, and how often each edit fired."""
    shard, whole = work
    sites = {name: _SiteRows(spec, Site(name)) for name in spec.shapes if name != LOGITS}
    logits, firings = [], list[int]()
    with budget_of(spec.memory):
        cut = list(batches(_items(model, spec, shard.excerpts)))
    for batch in cut:
        excerpts, part = [item.data for item in batch], whole.part(item.number for item in batch)
        runs = model.run_batch(
            [excerpt.tokens for excerpt in excerpts],
            sites,
            "last" if LOGITS in spec.shapes else "none",
            part,
            # A window that is read for its logits alone must still name a row.
            positions=PerPrompt([excerpt.positions or [-1] for excerpt in excerpts]),
        )
        firings = added(firings, part.firings)
        for excerpt, run in zip(excerpts, runs, strict=True):
            for site, values in run.captures.items():
                sites[site].add(excerpt, values)
            if LOGITS in spec.shapes and excerpt.is_last:
                logits.append(run.logits)
    arrays = {name: joined(each.rows, team_of(model)) for name, each in sites.items()}
    if logits:
        arrays[LOGITS] = joined(logits, team_of(model))
    return arrays, firings


def count_non_finite(name: str, rows: Floats) -> int:
    """Count the values that are not finite, but for the scores of unseen keys, which are -inf."""
    proper = rows < np.inf if Site(name).stage == "scores" else np.isfinite(rows)
    return rows.size - int(np.count_nonzero(proper))
