"""Finds where a pass that ended in unusable logits first went wrong."""

import numpy as np

from ember.errors import EmberError
from ember.experiments.protocol import Phase
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.runtime.call import Call, lineup_for
from ember.runtime.driver import Listener
from ember.runtime.passes import PassRows
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Span


class _NotFinite(Listener):
    def __init__(self, sites: list[Site]) -> None:
        self.taps, self.found = frozenset(sites), set[Site]()

    def on_taps(self, rows: PassRows, values: dict[Site, Floats]) -> None:
        self.found.update(site for site, each in values.items() if not np.isfinite(each).all())


def non_finite_error(sequences: Sequences, span: Span, call: Call, phase: Phase) -> EmberError:
    """Runs the span again, with the experiment if it edits, and watches the sites."""
    plan, lineup = sequences.plan, call.lineup
    watched = [site for site, op in plan.at.items() if not op.out.by_key]
    again = Call(plan, lineup if lineup.interventions else lineup_for(plan, None))
    again.listeners.append(watcher := _NotFinite(watched))
    sequences.truncate(span.sequence, span.start)
    sequences.append([span], again, phase)
    first = next((site for site in watched if site in watcher.found), "after_logits")
    last = span.end - 1
    where = f"position {last}" if last == span.start else f"positions {span.start} to {last}"
    return EmberError(f"the logits are not finite; the first bad site is {first}, in {where}")
