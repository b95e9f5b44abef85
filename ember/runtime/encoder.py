"""Runs a media encoder: its plans in turn, on the same backends and hooks as the language model."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ember.plan.ops import INPUT, EncoderPlan, Plan
from ember.backends.protocol import Backend, Floats
from ember.runtime.batch import make_span, rows_of
from ember.runtime.hooks import Hooks, PassListener


class Encoder:
    def __init__(self, plan: EncoderPlan, backend_for: Callable[[Plan], Backend]) -> None:
        self.plan = plan
        self._backends = [backend_for(part) for _, part in plan.parts]

    def is_watched(self, hooks: Hooks | None) -> bool:
        return hooks is not None and any(hooks.listens_at(site) for site in self.plan.sites)

    def encode(self, pieces: Iterable[Floats], hooks: Hooks | None, sequence: int) -> Floats:
        """Each piece, a tile or 30 seconds, is one pass of each plan. Returns all their rows."""
        hooks = hooks or Hooks(self._backends[0].plan, None)
        sessions, results = [backend.session() for backend in self._backends], []
        for values in pieces:
            for (rearrange, plan), session in zip(self.plan.parts, sessions, strict=True):
                given = np.ascontiguousarray(rearrange(values), np.float32)
                rows = rows_of([make_span(0, 0, [0] * len(given), "all")])
                # Hooks count a prompt's rows at a site through all its pieces, as a capture does.
                first = hooks.encoder_rows[plan, sequence]
                hooks.encoder_rows[plan, sequence] += len(given)
                shown = replace(
                    rows, positions=rows.positions + first, sequences=rows.sequences + sequence
                )
                listener = PassListener(hooks, shown, "prefill")
                rows = replace(rows, given={INPUT: given})
                values = session.forward(rows, hooks.encoder_request(), listener)
            results.append(values)
        return np.concatenate(results)
