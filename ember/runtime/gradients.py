"""Runs prompts forwards and backwards in one pass."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack

import numpy as np

from ember.backends.capacity import claim_memory, how_many
from ember.backends.protocol import PASS_ROWS, Backend
from ember.backends.schedule import Extent, Look
from ember.errors import EmberError
from ember.experiments.edits import Old
from ember.experiments.lineup import Lineup
from ember.plan.ops.op import Rule
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.gradient import SEED, gradient_at, undoing, with_gradients
from ember.plan.transforms.later_rows import only_later_rows
from ember.plan.transforms.outputs import only_logits
from ember.plan.transforms.recompute import recomputing
from ember.plan.values import Floats
from ember.runtime.call import Call, expand_sites
from ember.runtime.driver import Listener
from ember.runtime.listeners import Captures
from ember.runtime.passes import PassRows
from ember.runtime.spans import Span

_SEED_COPIES = 2  # Arrays as large as the logits: the driver's copy, and the metric's slope.

#: Takes a prompt's number and its logits, and overwrites those with the metric's gradient.
Seeder = Callable[[int, Floats], None]
#: A prompt's gradients, and its captures.
Found = tuple[dict[Site, Floats], dict[Site, Floats]]


class _Backward(Listener):
    """Starts the backward pass, and carries it through the edits."""

    def __init__(
        self, seed: Seeder, lineup: Lineup, edited: Iterable[Site], columns: list[int] | None
    ) -> None:
        self._seed, self._lineup, self._columns = seed, lineup, columns
        self._edited = {undoing(site): site for site in edited}
        self.stops = frozenset([SEED, *self._edited])
        self._nonlinear = set(filter(lineup.is_nonlinear_at, self._edited.values()))
        #: For this pass, the values that those sites had before their edits, in all rows.
        self._old: dict[Site, Floats] = {}

    def after_edit(self, rows: PassRows, look: Look, before: Floats, after: Floats) -> None:
        if look.site in self._nonlinear:
            old = self._old[look.site] = np.zeros((len(rows.tokens), *before.shape[1:]), np.float32)
            old[slice(None) if look.extent is Extent.ALL else rows.rows.chosen] = before

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        if look.site == SEED:
            for branch, own in rows.by_branch(len(values)):
                read = values[own] if self._columns is None else values[own, self._columns]
                self._seed(branch.spans[0].number, read)
                if self._columns is not None:
                    values[own] = 0
                    values[own, self._columns] = read
        elif look.site in self._edited:
            site, all_rows, old = self._edited[look.site], look.extent is Extent.ALL, None
            if site in self._nonlinear:
                old = Old(self._old.pop(site)).of(slice(None) if all_rows else rows.rows.chosen)
            self._lineup.pull_back(rows.event(site, all_rows), values, old)
        return look.site in self.stops


def run_gradients(
    backend: Backend,
    spans: list[Span],
    seed: Seeder,
    sites: list[Site],
    rule: Rule,
    lineup: Lineup,
    capture: Iterable[str],
    logit_ids: tuple[int, ...] | None,
) -> list[Found]:
    """Each span's gradients at `sites`, and its captures.

    With `logit_ids`, `seed` gets only those tokens' logits. If the spans are `given` the keys and
    values of their earlier rows, only their chosen rows are computed.
    """
    backend = backend.on_host()
    plan, session, captured = backend.plan, backend.session(), expand_sites(backend.plan, capture)
    if inside := [site for site in sites if site.encoder]:
        raise EmberError(f"gradients stop at the language model, and so do not reach {inside[0]}")
    heard, is_resumed = {*sites, *captured, *lineup.sites}, any(span.given for span in spans)
    for site in plan.sites if is_resumed else ():
        if plan.at[site].out.by_key and site in heard:
            raise EmberError(f"after= does not go with the site {site}")
    edited = lineup.edited_sites.intersection(plan.sites)
    longest = max(span.end for span in spans)
    chosen = max(sum(span.chosen) / span.end for span in spans)
    with ExitStack() as borrowed:
        columns = None if logit_ids is None else list(logit_ids)
        if logit_ids is not None and "after_logits" not in heard:
            plan = borrowed.enter_context(only_logits(plan, logit_ids))
            columns = list(range(len(logit_ids)))
        plan = plan.derive(with_gradients, frozenset(sites), edited, rule)
        on_the_way = [site for site in plan.sites if undoing(site) in plan.at]
        lineup.require_known_edits(on_the_way)

        def prepared(plan: Plan) -> tuple[Call, Captures, int]:
            """The call, its captures of gradients, and its working memory for each row."""
            plan = plan.derive(only_later_rows) if is_resumed else plan
            call = Call(plan, lineup, captured, whole_prompts=True)
            gradients = Captures(plan, list(map(gradient_at, sites)))
            call.listeners += [_Backward(seed, lineup, on_the_way, columns), gradients]
            n_bytes = session.row_bytes(plan, call.request(spans, False), longest, chosen)
            n_bytes += sum(
                4 * plan.at[x].out.width for x in on_the_way if lineup.is_nonlinear_at(x)
            )
            return call, gradients, n_bytes + int(_SEED_COPIES * 4 * plan.output.width * chosen)

        call, gradients, row_bytes = prepared(plan)
        if how_many(row_bytes, longest) < longest:
            call, gradients, row_bytes = prepared(plan.derive(recomputing, edited))
        n_rows = sum(span.end for span in spans)
        most_rows = max(longest, how_many(row_bytes, min(n_rows, PASS_ROWS)))
        returned = sum(gradients.n_bytes(span) + call.captures.n_bytes(span) for span in spans)
        claim_memory(
            returned + most_rows * row_bytes + session.state_bytes(longest),
            f"the gradients, captures and working memory of {n_rows} token(s)",
        )
        call.step(session, spans, "prefill", keep_state=False, consume=_ignore, most_rows=most_rows)
    return [
        (
            dict(zip(sites, gradients.take(span.number, span.end).values(), strict=True)),
            call.captures.take(span.number, span.end),
        )
        for span in spans
    ]


def _ignore(span: Span, logits: Floats) -> None:
    pass
