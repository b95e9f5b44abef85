"""Many backward passes over the same prompts, each resumed where an edit can first change a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ember.api.access import parts_of
from ember.api.gradients import Measure, Seeding
from ember.api.model import Model
from ember.errors import EmberError
from ember.experiments.job import Job
from ember.experiments.lineup import AnyExperiment
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.later_rows import cached_sites, earlier, why_all_rows
from ember.plan.transforms.resume import can_resume_at, resume_at
from ember.plan.values import Floats
from ember.runtime.call import lineup_for
from ember.runtime.gradients import Step, ending_with, require_language_sites, run_gradients
from ember.runtime.spans import Span


class Resumed(NamedTuple):
    """A prompt in one step. `number` is its place among all, and `given` is from `kept_of`."""

    number: int
    tokens: list[int]
    measure: Measure
    given: Mapping[Site, Floats]


def _skipping_pays(plan: Plan, has_all_logits: bool, firsts: list[int], read: list[int]) -> bool:
    """Whether skipping the rows before `firsts` saves more work than it adds.

    It adds work because every row that is not skipped gets logits, even before the first `read`.
    """
    body = sum(op.flops(np.zeros(1, np.int32)) for op in plan.ops if op.layer is not None)
    head = 2 * plan.info.vocab_size * plan.info.hidden_size * has_all_logits
    return body * sum(firsts) > head * (sum(read) - sum(firsts))


class Stepper:
    """Runs the steps of a fit. It can be pickled for workers.

    Args:
        edits: The edits that the steps apply, already begun with `prompts`.
        learned: The sites of the edits whose arrays are learned.
        background: The sites of any other experiment.

    Attributes:
        captured: The sites that `kept_of` needs of each prompt's run without the edits.
    """

    def __init__(
        self,
        model: Model,
        edits: Job,
        learned: frozenset[Site],
        background: frozenset[Site],
        prompts: list[list[int]],
        measures: Sequence[Measure],
    ) -> None:
        require_language_sites(edits.sites)
        plan, output = parts_of(model).backend.on_host().plan, measures[0].site
        order = {site: place for place, site in enumerate(plan.sites)}
        if (
            output is not None
            and order[first := min(learned, key=order.__getitem__)] > order[output]
        ):
            raise EmberError(f"the metric reads {output}, so an edit at {first} cannot change it")
        before = plan.sites[: min(map(order.__getitem__, edits.sites))]
        self._start = next((site for site in reversed(before) if can_resume_at(plan, site)), None)
        plan = ending_with(plan, output, heard := edits.sites | background)
        plan = plan if self._start is None else plan.derive(resume_at, self._start)

        each = list(enumerate(zip(map(len, prompts), measures, strict=True)))
        read = [n + len(x.continuation) - x.n_rows for _, (n, x) in each]
        firsts = [min(read[at], edits.first_position(at, n)) for at, (n, _) in each]
        has_all_logits = output is None and any(measure.ids is None for measure in measures)
        self._skips_rows = not why_all_rows(plan, heard)
        self._skips_rows &= _skipping_pays(plan, has_all_logits, firsts, read)
        self._firsts = firsts if self._skips_rows else read
        self._given, self._cached = plan.given, cached_sites(plan) if self._skips_rows else []
        self._learned, self.captured = learned, {*self._given, *self._cached}
        #: One working memory serves every step, so only the first step has page faults.
        self._step: Step | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_step": None}

    def kept_of(self, number: int, captures: Mapping[Site, Floats]) -> dict[Site, Floats]:
        """All that the steps need of a prompt's run."""
        given = {site: captures[site] for site in self._given}
        for site in self._cached:
            given[earlier(site)] = captures[site].copy()
            given[earlier(site)][self._firsts[number] :] = 0
        return given

    def step(self, model: Model, prompts: list[Resumed], experiment: AnyExperiment) -> list[float]:
        """Each prompt's metric. Its gradient goes back through the edits, which may gather it."""
        backend, spans = parts_of(model).backend.on_host(), list[Span]()
        if self._step is None:
            self._step = Step(backend.session(), self._learned, self._start, self._skips_rows)
        for number, prompt, measure, given in prompts:
            tokens, first = [*prompt, *measure.continuation], self._firsts[number]
            chosen = [False] * first + [True] * (len(tokens) - first)
            spans.append(Span(len(spans), 0, tokens, chosen, len(prompt), given=given))
        seed = Seeding([each.measure for each in prompts], backend.team)
        lineup = lineup_for(backend.plan, experiment)
        run_gradients(backend, spans, seed, [], "exact", lineup, (), self._step)
        return seed.values
