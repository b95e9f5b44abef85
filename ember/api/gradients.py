"""Gradients of a metric with respect to sites."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from ember.api.calls import InUse
from ember.api.prompts import Prompt, fitting
from ember.api.reader import HasAnswers
from ember.api.results import Gradients, Run, captures_of
from ember.copies import are_finite
from ember.errors import EmberError, NotFinite, is_many, one_of
from ember.experiments.lineup import AnyExperiment
from ember.experiments.protocol import Outcome
from ember.levels import Team
from ember.plan.ops.op import RULES
from ember.plan.ops.op import Rule as Rule
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.later_rows import cached_sites, earlier, why_all_rows
from ember.plan.values import Floats
from ember.records.result import with_origin
from ember.runtime.call import expand_sites, lineup_for
from ember.runtime.gradients import ending_with, run_gradients
from ember.runtime.spans import Span

_MOST_IDS = 1024


class Measure(Protocol):
    """A metric for one prompt. Its arrays are [n_rows, ids or vocabulary].

    With a `site`, that site's flat rows take the place of the logits, and `ids` are its columns.
    """

    @property
    def site(self) -> Site | None: ...

    @property
    def ids(self) -> tuple[int, ...] | None: ...

    @property
    def continuation(self) -> tuple[int, ...]: ...

    @property
    def n_rows(self) -> int: ...

    @staticmethod
    def to_slopes(cases: Sequence[tuple[Any, Floats]], team: Team | None) -> list[float]:
        """Return each measure's value, and overwrite its logits with that value's gradient."""


@runtime_checkable
class Differentiable(Protocol):
    """A built-in metric. It is handed the `Model` that was called, which is opaque here."""

    def differentiable(
        self, model: Any, prompts: list[list[int]], clean: Any
    ) -> Sequence[Measure]: ...


@dataclass(frozen=True)
class _Weighted:
    """A weighted sum of the last logits."""

    ids: tuple[int, ...]
    weights: Floats
    site, continuation, n_rows = None, (), 1

    @staticmethod
    def to_slopes(cases: Sequence[tuple[Any, Floats]], team: Team | None) -> list[float]:
        values = [math.fsum(logits[0].astype(np.float64) * x.weights) for x, logits in cases]
        for measure, logits in cases:
            logits[0] = measure.weights
        return values


def _weighted(metric: Any, n_prompts: int, vocab_size: int) -> list[Measure]:
    if callable(metric) or (isinstance(metric, list | tuple) and any(map(callable, metric))):
        raise EmberError(
            "ember cannot differentiate a function of yours: give one built-in metric, or weights "
            "on the last logits"
        )
    try:
        weights = np.array(metric, np.float32)
    except (TypeError, ValueError):
        weights = np.zeros(0, np.float32)
    if weights.shape not in ((vocab_size,), (n_prompts, vocab_size)):
        raise EmberError(
            f"a metric is a built-in one, or {vocab_size} weights on the last logits, "
            f"not {metric!r:.80}"
        )
    if not (np.isfinite(weights).all() and weights.any(axis=-1).all()):
        raise EmberError("a metric's weights must be finite, and not all zero")
    rows = np.broadcast_to(weights, (n_prompts, vocab_size))
    return [_Weighted(tuple(np.flatnonzero(row).tolist()), row[row != 0]) for row in rows]


def _is_plus_zero(row: Floats) -> bool:
    return not (row.any() or np.signbit(row).any())


class Seeding:
    """Starts backward passes from each prompt's measure, and keeps those measures' `values`."""

    def __init__(self, measures: Sequence[Measure], team: Team | None) -> None:
        self._measures, self._team, self.values = measures, team, [0.0] * len(measures)
        self.site = measures[0].site if measures else None
        each = [measure.ids for measure in measures]
        ids = sorted({token for own in each for token in own or ()})
        # For more ids than this, copying their rows of the head would not pay.
        self.ids = None if None in each or len(ids) > _MOST_IDS else tuple(ids)
        #: By prompt, how many last rows have a seed of +0. The first that is read never counts.
        self.n_unseeded = [0] * len(measures)
        self._column_of = {token: column for column, token in enumerate(self.ids or ())}

    def _columns(self, ids: tuple[int, ...]) -> list[int]:
        return [self._column_of.get(token, token) for token in ids]

    def __call__(self, logits: dict[int, Floats]) -> None:
        cases = []
        for number, rows in logits.items():
            read = rows[-(measure := self._measures[number]).n_rows :]
            rows[: -measure.n_rows] = 0
            cases.append(
                (measure, read if measure.ids is None else read[:, self._columns(measure.ids)])
            )
        try:
            values = cases[0][0].to_slopes(cases, self._team)
        except MemoryError:
            raise EmberError("not enough memory for the metric's gradient on its logits") from None
        for (number, rows), (measure, slope), value in zip(
            logits.items(), cases, values, strict=True
        ):
            if not math.isfinite(value):
                raise NotFinite(
                    f"the metric of prompt {number} is not finite, so it has no gradient"
                )
            self.values[number] = value
            self.n_unseeded[number] = len(list(takewhile(_is_plus_zero, slope[:0:-1])))
            if measure.ids is not None:  # A token may be listed twice.
                rows[...] = 0
                np.add.at(rows[-measure.n_rows :].T, self._columns(measure.ids), slope.T)


def _resume(owner: object, plan: Plan, span: Span, run: Run | None, cached: list[Site]) -> None:
    """Choose only the rows after those of `run`, and give the span that run's keys and values."""
    start, name = 0, f"the run that prompt {span.number} comes after"
    if run is not None:
        if not isinstance(run, Run) or run.model is not owner or run.captured_positions is not None:
            raise EmberError(f"{name} must be a run of this model, captured at all positions")
        if span.tokens[: (start := len(run.tokens))] != run.tokens or any(span.chosen[:start]):
            raise EmberError(
                f"{name} must be of its first tokens, before any that the metric reads"
            )
    span.chosen = [position >= start for position in range(span.end)]
    given = {}
    for site in cached:
        values = given[earlier(site)] = np.zeros(
            (span.end, *plan.at[site].out.shape(0)), np.float32
        )
        if run is not None:
            values[:start] = run[site]
    span.given = given


def gradients_of(
    model: InUse,
    owner: object,
    given: Iterable[Prompt],
    metric: Differentiable | ArrayLike,
    at: Iterable[str],
    rule: Rule,
    experiment: AnyExperiment,
    capture: Iterable[str],
    clean: object,
    after: Iterable[Run | None] | None,
) -> list[Gradients]:
    """`Model.gradients_batch`. `owner` is the `Model` that was called."""
    backend, encoded = model.parts.backend, model.parts.reader.many(given)
    prompts = [each.ids for each in encoded]
    if isinstance(metric, HasAnswers):
        cases, metric = metric.read(model.parts.reader, [[each] for each in encoded])
        prompts = [own for [own] in cases]
    plan, info = backend.plan, backend.plan.info
    one_of("rule", rule, RULES)
    if not (sites := expand_sites(plan, at)):
        raise EmberError("at must name at least one site")
    if isinstance(metric, Differentiable):
        measures = metric.differentiable(owner, prompts, clean)
    else:
        measures = _weighted(metric, len(prompts), info.vocab_size)
    spans, output = [], measures[0].site if measures else None
    for number, (prompt, measure) in enumerate(zip(prompts, measures, strict=True)):
        tokens = fitting([*prompt, *measure.continuation], info)
        chosen = [False] * (len(tokens) - measure.n_rows) + [True] * measure.n_rows
        spans.append(Span(number, 0, tokens, chosen, len(prompt)))
    lineup, capture = lineup_for(plan, experiment), expand_sites(plan, capture)
    if after is not None:
        if not is_many(after) or len(runs := list(after)) != len(spans):
            raise EmberError("after must be a list with a run, or None, for each of the prompts")
        ending = ending_with(plan, output, heard := {*sites, *capture, *lineup.sites})
        if reason := why_all_rows(ending, heard):
            raise EmberError(f"after= does not go with {reason}: leave it out")
        for span, run in zip(spans, runs, strict=True):
            _resume(owner, plan, span, run, cached_sites(ending))
    seed = Seeding(measures, backend.team)
    lineup.begin(prompts, [measure.continuation for measure in measures])
    results = run_gradients(backend, spans, seed, sites, rule, lineup, capture)
    lineup.finish(Outcome(sum(span.end for span in spans), 0, 0))
    each = [(n, *x) for n, (found, _) in enumerate(results) for x in reversed(found.items())]
    finite = are_finite([gradient for _, _, gradient in each], backend.team)
    for (number, site, gradient), is_finite in zip(each, finite, strict=True):
        if not is_finite:
            raise EmberError(f"the gradient of prompt {number} is not finite, from {site} back")
        if n_unseeded := seed.n_unseeded[number]:
            gradient[len(gradient) - n_unseeded :] = 0  # Not -0: a tape skips these.
    origin = model.origin("gradients_batch", prompts, {}, experiment)
    return [
        with_origin(
            _split(plan, span.tokens, len(prompt), value, *found), origin.of_item(span.number)
        )
        for span, prompt, value, found in zip(spans, prompts, seed.values, results, strict=True)
    ]


def _split(
    plan: Plan,
    tokens: list[int],
    prompt_length: int,
    value: float,
    gradients: dict[Site, Floats],
    activations: dict[Site, Floats],
) -> Gradients:
    """Part the answer's rows from the prompt's. Every array ends with the last token's row."""

    def part(rows: slice, own: slice, answer: Gradients | None) -> Gradients:
        def cut(arrays: dict[Site, Floats]) -> dict[Site, Floats]:
            kept = {
                site: each[rows, ..., : own.stop] if plan.at[site].out.by_key else each[rows]
                for site, each in arrays.items()
            }
            return captures_of(kept, plan.info.n_layers)

        return Gradients(tokens[own], value, cut(gradients), cut(activations), answer)

    if not (n_later := len(tokens) - prompt_length):
        return part(slice(None), slice(None), None)
    answer = part(slice(-n_later, None), slice(prompt_length, None), None)
    return part(slice(-n_later), slice(prompt_length), answer)
