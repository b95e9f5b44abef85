"""Runs variants of prompts from the site where each differs, with the bits of a full run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ember.backends.lowering import Request, sites_read_from
from ember.plan.sites import Site
from ember.backends.protocol import Backend, Floats
from ember.runtime.batch import PASS_ROWS, evaluate, make_span, rows_of, run_pass
from ember.runtime.hooks import Hooks

_TOGETHER = 64  # Variants in a pass. Each holds a fork's page and a row of logits.


class Variant(NamedTuple):
    """A prompt, by its index, with other `values` at one site. They cover every position."""

    prompt: int
    label: int
    values: Floats


class Baselines:
    """Prompts that were run once, with what it takes to resume at any of `starts`.

    `logits` are the last position's, of `logit_ids` or of the whole vocabulary. `values` has
    each prompt's sites. Unless it is `resumable`, it keeps no more than `starts` themselves.
    """

    def __init__(
        self,
        backend: Backend,
        prompts: Sequence[list[int]],
        starts: Iterable[Site],
        logit_ids: tuple[int, ...] | None,
        resumable: bool = True,
    ) -> None:
        self._plan, self._session = backend.plan, backend.session()
        self._prompts, self._logit_ids = prompts, logit_ids
        self._read_from = {
            start: sites_read_from(self._plan, start) if resumable else [] for start in starts
        }
        kept = {site for start, read in self._read_from.items() for site in (start, *read)}
        hooks = Hooks(self._plan, None, kept, logit_ids=logit_ids)
        spans = [make_span(i, 0, tokens, "last") for i, tokens in enumerate(prompts)]
        self.logits = np.concatenate(
            evaluate(self._session, spans, hooks, "prefill", keep_cache=resumable)
        )
        self.values = [hooks.take_captures(i) for i in range(len(prompts))]
        # Variants write to forks, which are reused. For each: how many positions are untouched.
        self._untouched: dict[int, int] = {}

    def run(self, start: Site, variants: Iterable[Variant]) -> Iterator[tuple[Variant, Floats]]:
        """Each variant with its logits, in any order. Rows before its first change are not run."""
        waiting: list[tuple[Variant, int]] = []
        n_rows = 0
        for variant in variants:
            first = _first_change(self.values[variant.prompt][start], variant.values)
            if not (own_rows := len(variant.values) - first):
                yield variant, self.logits[variant.prompt]
                continue
            if waiting and (n_rows + own_rows > PASS_ROWS or len(waiting) == _TOGETHER):
                yield from self._forward(start, waiting)
                waiting, n_rows = [], 0
            waiting.append((variant, first))
            n_rows += own_rows
        if waiting:
            yield from self._forward(start, waiting)

    def _forward(
        self, start: Site, variants: list[tuple[Variant, int]]
    ) -> Iterator[tuple[Variant, Floats]]:
        spans, forks = [], Counter[int]()
        for (prompt, _, _), first in variants:
            forks[prompt] += 1
            sequence = forks[prompt] * len(self._prompts) + prompt
            if self._untouched.get(sequence, 0) < first:
                self._session.fork(prompt, sequence)
            self._untouched[sequence] = first
            spans.append(make_span(sequence, first, self._prompts[prompt][first:], "last"))
        given = {
            site: np.concatenate(
                [
                    (values if site == start else self.values[prompt][site])[first:]
                    for (prompt, _, values), first in variants
                ]
            )
            for site in {start, *self._read_from[start]}
        }
        rows = replace(rows_of(spans), given=given)
        request = Request(frozenset(), True, False, start=start, logit_ids=self._logit_ids)
        logits = run_pass(self._session, rows, request, Hooks(self._plan, None), "prefill")
        return zip((variant for variant, _ in variants), logits, strict=True)


def logits_of_residuals(backend: Backend, residuals: Floats) -> Floats:
    """The logits that each row gives as the last layer's output."""
    plan, session = backend.plan, backend.session()
    start = Site(f"{plan.info.n_layers - 1}:after_layer")
    request = Request(frozenset(), True, False, start=start)
    logits = np.empty((len(residuals), plan.info.vocab_size), np.float32)
    for first in range(0, len(residuals), _TOGETHER):
        part = residuals[first : first + _TOGETHER]
        rows = replace(rows_of([make_span(0, 0, [0] * len(part), "all")]), given={start: part})
        logits[first : first + len(part)] = run_pass(
            session, rows, request, Hooks(plan, None), "prefill"
        )
    return logits


def _first_change(old: Floats, new: Floats) -> int:
    """The first row with other bits, or the number of rows."""
    differs = (old.view(np.uint32) != new.view(np.uint32)).reshape(len(old), -1).any(axis=1)
    return int(differs.argmax()) if differs.any() else len(old)
