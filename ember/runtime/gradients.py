"""Runs prompts forwards and backwards in one pass."""

from collections.abc import Callable, Iterable, Sequence

from ember.backends.protocol import Backend
from ember.backends.schedule import Extent, Look
from ember.errors import EmberError
from ember.experiments.lineup import Lineup
from ember.plan.ops.op import Rule
from ember.plan.sites import Site
from ember.plan.transforms.gradient import SEED, gradient_at, undoing, with_gradients
from ember.plan.transforms.later_rows import only_later_rows
from ember.plan.transforms.outputs import select_logits
from ember.plan.values import Floats
from ember.runtime.call import Call, expand_sites
from ember.runtime.driver import Listener
from ember.runtime.listeners import Captures
from ember.runtime.passes import PassRows
from ember.runtime.spans import Span

#: From a prompt's number and its logits, to the metric's gradient with respect to those.
Seeder = Callable[[int, Floats], Floats]


class _Backward(Listener):
    """Starts the backward pass, and carries it through the edits."""

    def __init__(
        self, seed: Seeder, lineup: Lineup, edited: Iterable[Site], ids: Sequence[int] | None
    ) -> None:
        self._seed, self._lineup, self._ids = seed, lineup, ids
        self._edited = {undoing(site): site for site in edited}
        self.stops = frozenset([SEED, *self._edited])

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        if look.site == SEED:
            columns = slice(None) if self._ids is None else list(self._ids)
            for branch, own in rows.by_branch(len(values)):
                gradient = self._seed(branch.spans[0].number, values[own, columns])
                values[own] = 0
                values[own, columns] = gradient
        elif look.site in self._edited:
            event = rows.event(self._edited[look.site], look.extent is Extent.ALL)
            self._lineup.pull_back(event, values)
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
) -> list[tuple[dict[Site, Floats], dict[Site, Floats]]]:
    """Each span's gradients at `sites`, and its captures.

    With `logit_ids`, `seed` gets only those tokens' logits. If the spans are `given` the keys and
    values of their earlier rows, only their chosen rows are computed.
    """
    backend = backend.on_host()
    plan, captured = backend.plan, expand_sites(backend.plan, capture)
    if inside := [site for site in sites if site.encoder]:
        raise EmberError(f"gradients stop at the language model, and so do not reach {inside[0]}")
    if logit_ids is not None and "after_logits" not in {*sites, *captured, *lineup.sites}:
        plan, logit_ids = plan.derive(select_logits, logit_ids), None
    edited = lineup.edited_sites.intersection(plan.sites)
    plan = plan.derive(with_gradients, frozenset(sites), edited, rule)
    if any(span.given for span in spans):
        for site in plan.sites:
            if plan.at[site].out.by_key and site in {*sites, *captured, *lineup.sites}:
                raise EmberError(f"after= does not go with the site {site}")
        plan = plan.derive(only_later_rows)
    on_the_way = [site for site in plan.sites if undoing(site) in plan.at]
    lineup.require_known_edits(on_the_way)

    call = Call(plan, lineup, captured, whole_prompts=True)
    gradients = Captures(plan, list(map(gradient_at, sites)))
    call.listeners += [_Backward(seed, lineup, on_the_way, logit_ids), gradients]
    gradients.require_room(spans)
    call.step(backend.session(), spans, "prefill", keep_state=False, consume=lambda *_: None)
    return [
        (
            dict(zip(sites, gradients.take(span.number, span.end).values(), strict=True)),
            call.captures.take(span.number, span.end),
        )
        for span in spans
    ]
