"""Cuts a run's samples into shards, and computes a shard's rows of every array."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ember import Model, Site
from ember.experiments import Job, PerPrompt
from ember.research.arrays import Floats
from ember.research.prompts import common_length, groups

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

    @property
    def numbers(self) -> range:
        return range(self.first_sample, self.first_sample + len(self.samples))


class Task(NamedTuple):
    """`shapes` has the shape of a row of each site, and of LOGITS if they are wanted."""

    shapes: dict[str, tuple[int, ...]]
    pooling: str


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
            # Tokens that a sample shares with the one before it cost nothing.
            ids, before = tokens["token_ids"], shard.samples[-1].tokens if shard.samples else []
            n_tokens += max(1, len(ids) - common_length(before, ids))
            shard.samples.append(Sample(ids, positions["selected_token_positions"]))
    yield shard


def _pooled(task: Task, site: Site, rows: Floats) -> Floats:
    if task.pooling == "mean":
        rows = rows.mean(axis=0, dtype=np.float64, keepdims=True).astype(np.float32)
    if missing := task.shapes[site][-1] - rows.shape[-1]:  # Keys past the end of a short prompt.
        unseen = -np.inf if site.stage == "scores" else 0
        rows = np.pad(rows, [(0, 0), (0, 0), (0, missing)], constant_values=unseen)
    return rows


def compute_shard(task: Task, model: Model, work: tuple[Shard, Job.Part]) -> Rows:
    """The job is one call: an experiment was told of all prompts, and a sequence is a sample."""
    shard, whole = work
    pieces: dict[str, list[Floats]] = {name: [] for name in task.shapes}
    firings = []
    for group in groups(model, [sample.tokens for sample in shard.samples]):
        prompts, positions = zip(*shard.samples[group.start : group.stop], strict=True)
        runs = model.run_batch(
            prompts,
            task.shapes.keys() - {LOGITS},
            "last" if LOGITS in task.shapes else "none",
            part := whole.part(group),
            positions=PerPrompt(positions),
        )
        firings.append(part.firings)
        for run in runs:
            for site, values in run.captures.items():
                pieces[site].append(_pooled(task, site, values))
            if LOGITS in pieces:
                pieces[LOGITS].append(run.logits)
    arrays = {name: np.concatenate(parts) for name, parts in pieces.items()}
    return Rows(arrays, list(map(sum, zip(*firings, strict=True))))
