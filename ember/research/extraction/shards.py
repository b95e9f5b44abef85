"""Cuts a run's samples into shards, and computes a shard's rows of every array."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ember.experiments import Edits
from ember.experiments.protocol import Experiment
from ember.api.model import Model
from ember.plan.sites import Site
from ember.research.prompts import groups
from ember.plan.values import Floats
from ember.runtime.batch import Span, evaluate
from ember.runtime.hooks import Hooks

LOGITS = "logits"

# A shard is what a kill can lose, and what is held in memory.
SHARD_TOKENS = 2048
_SHARD_VALUES = 1 << 23


class Sample(NamedTuple):
    tokens: list[int]
    positions: list[int]


class Shard(NamedTuple):
    first_sample: int
    first_row: int
    samples: list[Sample]


class Task(NamedTuple):
    """`shapes` has the shape of a row of each site, and of LOGITS if they are wanted."""

    shapes: dict[str, tuple[int, ...]]
    pooling: str
    experiment: Experiment | None

    @property
    def picks_rows(self) -> bool:
        """Then the deepest layer is computed for the chosen positions alone."""
        return all(":" in name and "pattern" not in name for name in self.shapes)


class Rows(NamedTuple):
    arrays: dict[str, Floats]
    firings: list[int]


def read_shards(folder: Path, task: Task) -> Iterator[Shard]:
    """The cuts depend on the job alone, so a resumed run finds the same."""
    row_values = sum(map(math.prod, task.shapes.values()))
    shard, n_tokens = Shard(0, 0, []), 0
    with (
        (folder / "tokenization.jsonl").open() as first,
        (folder / "positions.jsonl").open() as second,
    ):
        for tokens, positions in zip(map(json.loads, first), map(json.loads, second), strict=True):
            n_values = (positions["first_row"] - shard.first_row) * row_values
            if n_tokens >= SHARD_TOKENS or n_values >= _SHARD_VALUES:
                yield shard
                shard, n_tokens = Shard(positions["sample_index"], positions["first_row"], []), 0
            shard.samples.append(Sample(tokens["token_ids"], positions["selected_token_positions"]))
            n_tokens += tokens["token_count"]
    yield shard


def _span(task: Task, sequence: int, sample: Sample) -> Span:
    tokens = sample.tokens
    if LOGITS not in task.shapes and task.experiment is None:
        tokens = tokens[: sample.positions[-1] + 1]  # Later tokens cannot change these rows.
    marks = task.picks_rows or {"before_logits", "after_logits"} & {*task.shapes}
    wanted = set(sample.positions) if marks else set()
    if LOGITS in task.shapes:
        wanted.add(len(tokens) - 1)
    return Span(sequence, 0, tokens, [at in wanted for at in range(len(tokens))])


def _pooled(task: Task, site: Site, values: Floats, sample: Sample) -> Floats:
    # A logit site has only the rows with logits: the chosen ones, and then perhaps the last.
    picked = site.layer is None or task.picks_rows
    rows = values[: len(sample.positions)] if picked else values[sample.positions]
    if task.pooling == "mean":
        rows = rows.mean(axis=0, dtype=np.float64, keepdims=True).astype(np.float32)
    if site.stage == "pattern":
        rows = np.pad(rows, [(0, 0), (0, 0), (0, task.shapes[site][-1] - rows.shape[-1])])
    return rows


def compute_shard(task: Task, model: Model, shard: Shard) -> Rows:
    """The job is one call: an experiment was told of all prompts, and a sequence is a sample."""
    captured = task.shapes.keys() - {LOGITS}
    hooks = Hooks(model._backend.plan, task.experiment, captured, picked=task.picks_rows)
    firings: list[int] = []
    if type(hooks.experiment) is Edits:  # It is this shard's own copy.
        hooks.experiment.firings = firings = [0] * len(hooks.experiment.edits)
    session = model._backend.session()
    pieces: dict[str, list[Floats]] = {name: [] for name in task.shapes}
    for group in groups([sample.tokens for sample in shard.samples]):
        samples = {shard.first_sample + i: shard.samples[i] for i in group}
        spans = [_span(task, sequence, sample) for sequence, sample in samples.items()]
        results = evaluate(session, spans, hooks, "prefill", keep_cache=False)
        for (sequence, sample), logits in zip(samples.items(), results, strict=True):
            for site, values in hooks.take_captures(sequence).items():
                pieces[site].append(_pooled(task, site, values, sample))
            if LOGITS in pieces:
                pieces[LOGITS].append(logits[-1:].copy())
    return Rows({name: np.concatenate(parts) for name, parts in pieces.items()}, firings)
