"""Scores that find the known kinds of attention head."""

from __future__ import annotations

import random
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated, Self

import numpy as np

from ember import EmberError, Event, hook
from ember.api.access import reader_of
from ember.backends.capacity import claim_memory
from ember.display import About, Axis, Labelled, Table, View, counted
from ember.intervals import Sample
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading
from ember.records.fields import AtLeast, Axes, Count, DamagedResult, RandomSeed
from ember.records.origin import Origin
from ember.records.result import Result, origin_of
from ember.research.runner.declaration import Prompts, job, replays
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage

_LISTED = 3  # The heads of each kind that a page lists.
_KINDS = ("induction", "previous_token", "duplicate_token")

_ByHead = Annotated[Doubles, Axes("layer", "head")]


@dataclass(frozen=True, eq=False)
class HeadScores(Result):
    """Each head's mean attention on random tokens that are then repeated.

    Each array is [layers, heads]. A recurrent layer has no pattern, so its scores are NaN. A query
    whose key is position 0 is left out, since most heads park their attention there.

    Attributes:
        induction: In the second half, the attention to the token after the query's earlier copy.
        previous_token: The attention to the position before the query.
        duplicate_token: In the second half, the attention to the query's earlier copy.

    `interval()` is over the random prompts, and is [3, layers, heads], in this order.
    """

    induction: _ByHead
    previous_token: _ByHead
    duplicate_token: _ByHead
    _by_prompt: Annotated[Doubles, Axes("prompt", "kind", "layer", "head")] | None = field(
        default=None, metadata={"since": 2}
    )

    def _completed(self, origin: Origin) -> Self:
        if self._by_prompt is not None and self._by_prompt.shape[1] != len(_KINDS):
            raise DamagedResult("by_prompt", f"it is not of {len(_KINDS)} kinds")
        return self

    def _samples(self) -> dict[str, Sample]:
        if self._by_prompt is None:
            raise EmberError("this file has only the means, and so no interval: run the job again")
        kinds = zip(_KINDS, self._by_prompt.swapaxes(0, 1), strict=True)
        return {"scores": Sample(self._by_prompt)} | {kind: Sample(x) for kind, x in kinds}

    def _sampled(self, scores: Labelled, name: str) -> Labelled:
        sample = None if self._by_prompt is None else self._samples()[name]
        return replace(scores.named("score", "mean attention", shares=True), sample=sample)

    def _effect(self) -> Labelled:
        names = [kind.replace("_", " ") for kind in _KINDS]
        axes = [Axis("", names, own_columns={"kind": _KINDS}), *self._labelled(_KINDS[0]).axes]
        scores = np.stack([getattr(self, kind) for kind in _KINDS])
        return self._sampled(Labelled(scores, axes), "scores")

    def _about(self) -> About:
        if (origin := origin_of(self)) is None:
            return self._source()
        prompts, length = counted(origin.settings["samples"], "prompt"), origin.settings["length"]
        return self._source(f"{prompts} of {length} random tokens, repeated", prompts=False)

    def _views(self) -> list[View]:
        clearest = self._top(_LISTED).titled("The clearest of each kind")
        return [self._effect().view("Kinds of head"), clearest]

    def _top(self, k: int) -> Table:
        """The k clearest heads of each kind."""
        each = ((kind, self._sampled(self._labelled(kind), kind)) for kind in _KINDS)
        return Table.joined(scores.top(k).under("kind", kind) for kind, scores in each)


def _scores(work: Work) -> list[Arrays]:
    """The patterns are read as they come, so that only one layer's is held."""
    [item], info = work.items, work.model.info
    means, n = np.zeros((len(_KINDS), info.n_layers, info.n_heads)), item.data

    def read(event: Event, values: Floats) -> None:
        again, later = np.arange(len(values) - n, len(values)), np.arange(1, len(values))
        for kind, (rows, back) in enumerate([(again, n - 1), (later, 1), (again, n)]):
            own = rows if is_first_reading() else rows[rows > back]
            means[kind, event.site.layer] = values[own, :, own - back].mean(0, np.float64)

    work.model.run(item.tokens, (), "none", hook("*:pattern", read, observation_only=True))
    return [{"scores": means}]


@job()
def head_scores(
    run: Runner,
    length: Annotated[int, AtLeast(2)] = 100,
    *,
    samples: Count = 4,
    seed: RandomSeed = 0,
    add_bos: bool | None = None,
) -> HeadScores:
    """Score every head as an induction, a previous-token and a duplicate-token head.

    Args:
        model: A loaded model.
        length: How many random ordinary tokens a prompt has, before they are repeated.
        samples: How many such prompts the mean is over.
        seed: The seed of the random tokens.
        add_bos: Whether a prompt starts with the BOS token. None does as the model was loaded.
    """
    model, draw = run.model, random.Random(seed)
    ordinary = [i for i in model.tokenizer.ordinary_ids() if i < model.info.vocab_size]
    ordinary = ordinary or list(range(model.info.vocab_size))
    start = reader_of(model).tokenize("", add_bos)
    if (n_tokens := len(start) + 2 * length) > (limit := model.info.context_length):
        raise EmberError(f"{n_tokens} tokens do not fit the context of {limit}: lower the length")
    claim_memory(24 * samples * n_tokens, f"the ids of {samples:,} prompts")
    drawn = (
        [ordinary[int(draw.random() * len(ordinary))] for _ in range(length)]
        for _ in range(samples)
    )
    prompts = run.prompts([start + 2 * tokens for tokens in drawn])
    items = run.items(prompts, data=[length] * samples)
    stage, info = Stage(_scores, "scoring heads", rows=1, sharing=False), model.info
    scores = run.stacked(stage, items, {"scores": [3, info.n_layers, info.n_heads]})["scores"]
    recurrent = [f"{layer}:pattern" not in model.sites for layer in range(info.n_layers)]
    scores[:, :, recurrent] = np.nan
    induction, previous, duplicate = reduce(np.add, scores) / samples
    return HeadScores(induction, previous, duplicate, scores)


@replays("head_scores")
def _again(
    run: Runner,
    prompts: Prompts,
    length: Annotated[int, AtLeast(2)],
    samples: Count,
    seed: RandomSeed,
    add_bos: bool | None,
) -> HeadScores:
    """A file also has the prompts that were drawn, which a replay draws again."""
    return head_scores.__wrapped__(run, length, samples=samples, seed=seed, add_bos=add_bos)
