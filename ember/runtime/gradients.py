"""Runs prompts forwards and backwards in one pass."""

from collections.abc import Container, Iterable
from contextlib import ExitStack
from typing import NamedTuple, Protocol

import numpy as np

from ember.backends.capacity import claim_memory, how_many
from ember.backends.protocol import PASS_ROWS, Backend, Session
from ember.backends.schedule import Extent, Look
from ember.errors import EmberError
from ember.experiments.lineup import Lineup
from ember.experiments.where import Old
from ember.plan.ops.op import Rule
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.gradient import SEED, Backward, gradient_at, undoing, with_gradients
from ember.plan.transforms.later_rows import only_later_rows
from ember.plan.transforms.outputs import ending_at, only_logits
from ember.plan.transforms.recompute import recomputing
from ember.plan.transforms.resume import resume_at
from ember.plan.values import Floats
from ember.runtime.call import Call, expand_sites
from ember.runtime.driver import Listener
from ember.runtime.listeners import Capturer
from ember.runtime.passes import PassRows
from ember.runtime.spans import Span, extremes_of

_SEED_COPIES = 2  # Arrays as large as the logits: the driver's copy, and the metric's slope.

#: A prompt's gradients, and its captures.
GradientsAndValues = tuple[dict[Site, Floats], dict[Site, Floats]]


class Seeder(Protocol):
    """Takes a pass's logits by prompt, and overwrites them with the metric's gradient."""

    #: The site whose flat rows it reads in place of the logits.
    site: Site | None
    #: The only columns that it is given.
    ids: tuple[int, ...] | None

    def __call__(self, logits: dict[int, Floats]) -> None: ...


class Step(NamedTuple):
    """One of many passes over the same prompts, in which edits learn their arrays."""

    session: Session
    #: The sites of those edits.
    learned: frozenset[Site]
    #: The site from which the passes resume. The spans are given its values.
    start: Site | None
    #: Whether the spans are also given the keys and values of the rows before their chosen ones.
    skips_rows: bool


def require_language_sites(sites: Iterable[Site]) -> None:
    if inside := [site for site in sites if site.encoder]:
        raise EmberError(f"gradients stop at the language model, and so do not reach {inside[0]}")


def ending_with(plan: Plan, output: Site | None, heard: Container[Site]) -> Plan:
    """The plan whose output is that site, if any, without the layers where nobody then listens."""
    if output is None:
        return plan
    last = next(site for site in reversed(plan.sites) if site == output or site in heard)
    return plan.derive(ending_at, output, last)


class Undoing(Listener):
    """Carries a gradient back through the edits that a backward `plan` meets."""

    def __init__(self, plan: Plan, lineup: Lineup) -> None:
        met = [site for site in sorted(lineup.edited_sites) if undoing(site) in plan.at]
        lineup.require_known_edits(met)
        self._lineup, self._edited = lineup, {undoing(site): site for site in met}
        self.stops = frozenset(self._edited)
        #: The sites whose edits need the values that they were given.
        self.needing_old = set(filter(lineup.is_nonlinear_at, met))

    def _old(self, rows: PassRows, site: Site) -> Old:
        """A site's values before its edits, in all the rows of the pass."""
        raise NotImplementedError

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        if site := self._edited.get(look.site):
            all_rows, old = look.extent is Extent.ALL, None
            if site in self.needing_old:
                old = self._old(rows, site).of(slice(None) if all_rows else rows.rows.chosen)
            self._lineup.pull_back(rows.event(site, all_rows), values, old)
        return look.site in self.stops


class _Backward(Undoing):
    """Seeds the backward pass in the middle of a plan that goes both ways, and undoes edits."""

    def __init__(self, plan: Plan, lineup: Lineup, seed: Seeder, columns: list[int] | None) -> None:
        super().__init__(plan, lineup)
        self._seed, self._columns, self._before = seed, columns, dict[Site, Floats]()
        self.stops |= {SEED}

    def after_edit(self, rows: PassRows, look: Look, before: Floats, after: Floats) -> None:
        if look.site in self.needing_old:
            old = np.zeros((len(rows.tokens), *before.shape[1:]), np.float32)
            old[slice(None) if look.extent is Extent.ALL else rows.rows.chosen] = before
            self._before[look.site] = old

    def _old(self, rows: PassRows, site: Site) -> Old:
        return Old(self._before.pop(site))

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        if look.site == SEED:
            read = values if self._columns is None else values.take(self._columns, axis=1)
            self._seed({x.spans[0].number: read[own] for x, own in rows.by_branch(len(values))})
            if self._columns is not None:
                values[...] = 0
                values[:, self._columns] = read
        return super().on_stop(rows, look, values)


def run_gradients(
    backend: Backend,
    spans: list[Span],
    seed: Seeder,
    sites: list[Site],
    rule: Rule,
    lineup: Lineup,
    capture: Iterable[str],
    step: Step | None = None,
) -> list[GradientsAndValues]:
    """Each span's gradients at `sites`, and its captures.

    If the spans are `given` the keys and values of their earlier rows, only their chosen rows are
    computed.
    """
    backend = backend.on_host()
    step = step or Step(backend.session(), frozenset(), None, any(span.given for span in spans))
    plan, session, captured = backend.plan, step.session, expand_sites(backend.plan, capture)
    require_language_sites(sites)
    heard = {*sites, *captured, *lineup.sites, *step.learned}
    longest, chosen = extremes_of(spans)
    with ExitStack() as borrowed:
        columns = None if seed.ids is None else list(seed.ids)
        plan = ending_with(plan, seed.site, heard)
        if seed.site is None and seed.ids is not None and "after_logits" not in heard:
            plan = borrowed.enter_context(only_logits(plan, seed.ids))
            columns = list(range(len(seed.ids)))
        plan = plan if step.start is None else plan.derive(resume_at, step.start)
        edited = lineup.edited_sites.intersection(plan.at)
        backward = Backward(frozenset(sites), edited, rule, learned=step.learned)
        plan = plan.derive(with_gradients, backward)
        reached = [site for site in sites if gradient_at(site) in plan.at]
        listener = _Backward(plan, lineup, seed, columns)

        def prepared(plan: Plan) -> tuple[Call, Capturer, int]:
            """The call, its captures of gradients, and its working memory for each row."""
            plan = plan.derive(only_later_rows) if step.skips_rows else plan
            call = Call(plan, lineup, captured, whole_prompts=True)
            gradients = Capturer(plan, list(map(gradient_at, reached)))
            call.listeners += [listener, gradients]
            n_bytes = session.row_bytes(plan, call.request(spans, False), longest, chosen)
            n_bytes += sum(4 * plan.at[x].out.width for x in listener.needing_old)
            return call, gradients, n_bytes + int(_SEED_COPIES * 4 * plan.output.width * chosen)

        call, gradients, row_bytes = prepared(plan)
        if how_many(row_bytes, longest) < longest:
            call, gradients, row_bytes = prepared(plan.derive(recomputing, edited))
        n_rows = sum(span.end for span in spans)
        most_rows = max(longest, how_many(row_bytes, min(n_rows, PASS_ROWS)))
        if not step.learned:  # A fit's step returns nothing, and its session claims the rest.
            returned = sum(gradients.n_bytes(x) + call.captures.n_bytes(x) for x in spans)
            claim_memory(
                returned + most_rows * row_bytes + session.state_bytes(longest),
                f"the gradients, captures and working memory of {n_rows} token(s)",
            )
        call.step(
            session,
            spans,
            "prefill",
            keep_state=False,
            consume=lambda *_: None,
            most_rows=most_rows,
        )

    def of_span(span: Span) -> dict[Site, Floats]:
        found = dict(zip(reached, gradients.take(span.number, span.end).values(), strict=True))
        return {x: found[x] if x in found else _zeros(call.plan, x, span) for x in sites}

    return [(of_span(span), call.captures.take(span.number, span.end)) for span in spans]


def _zeros(plan: Plan, site: Site, span: Span) -> Floats:
    """The gradient at a site that the metric does not depend on."""
    n_rows = sum(span.chosen) if plan.at[site].chosen_only else span.end
    return np.zeros((n_rows, *plan.at[site].out.shape(span.end)), np.float32)
