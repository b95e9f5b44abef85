"""Finds where a pass that ended in unusable logits first went wrong."""

import numpy as np

from ember.errors import EmberError
from ember.experiments.protocol import Phase
from ember.plan.sites import Site
from ember.backends.protocol import Floats
from ember.runtime.batch import Span
from ember.api.context import Context
from ember.runtime.hooks import Hooks


def non_finite_error(context: Context, span: Span, hooks: Hooks, phase: Phase) -> EmberError:
    """Runs the span again, with the experiment if it edits, watching all sites but patterns."""
    plan, bad = context._plan, set[Site]()

    def watch(taps: dict[Site, Floats]) -> None:
        bad.update(site for site, values in taps.items() if not np.isfinite(values).all())

    again = Hooks(plan, hooks.experiment if hooks.interventions else None)
    again.tap([site for site in plan.sites if site.stage != "pattern"], watch)
    context.truncate(span.start, span.sequence)
    context._append([span], again, phase)
    first = next((site for site in plan.sites if site in bad), "after_logits")
    end = span.start + len(span.tokens) - 1
    where = f"position {end}" if end == span.start else f"positions {span.start} to {end}"
    return EmberError(f"the logits are not finite; the first bad site is {first}, in {where}")
