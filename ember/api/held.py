"""One prompt's kept pass, for jobs that send thousands of one-row seeds back through it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ember.backends.protocol import Backend
from ember.formats.sae.sae import SAE
from ember.plan.ops.along import Vectors
from ember.plan.sites import Site
from ember.plan.transforms.gradient import Backward
from ember.plan.transforms.holds import Hold
from ember.plan.transforms.splice import spliced
from ember.plan.values import Floats
from ember.runtime.call import lineup_for
from ember.runtime.spans import prompt_span
from ember.runtime.tape import KeptPass, Seed


class HeldPass:
    """A forward pass that keeps what lies between `sites`, and runs backwards by "relp".

    Only the last row has the sites after the last layer. `coders` are spliced in first.
    """

    def __init__(
        self, backend: Backend, tokens: list[int], sites: Iterable[Site], coders: Sequence[SAE] = ()
    ) -> None:
        host = backend.on_host()
        # A new plan, since a plan keeps those that are derived from it, and so their vectors.
        plan = spliced(host.plan, coders) if coders else replace(host.plan)
        # Derived plans refer back to it, and would otherwise wait for the garbage collector.
        weakref.finalize(self, plan.forget_derived)
        (lineup := lineup_for(plan, None)).begin([tokens])
        self._kept = KeptPass(host.extended(plan), [prompt_span(0, tokens, "last")], lineup, sites)
        self._plan, self._n_tokens, self._lock = plan, len(tokens), threading.Lock()

    def __getitem__(self, site: Site) -> Floats:
        return self._kept.value(0, site)

    def width(self, site: Site) -> int:
        return self._plan.at[site].out.width

    def gradients(
        self,
        site: Site,
        seeds: Floats,
        positions: Sequence[int],
        at: Mapping[Site, Vectors | None],
        hold: Iterable[Hold],
    ) -> dict[Site, Floats]:
        """For each site of `at`, [seeds, positions, width]. A seed is one row, at its position.

        Where `at` has vectors, a row has only the gradient's dot products with its position's.
        """
        n_rows, along = max(positions) + 1, {x: own for x, own in at.items() if own}
        widths = {x: along[x].most if x in along else self.width(x) for x in at}
        found = {x: np.zeros((len(seeds), n_rows, size), np.float32) for x, size in widths.items()}
        placed = np.broadcast_to(seeds[:, None], (len(seeds), self._n_tokens, seeds.shape[1]))
        rows = np.equal.outer(positions, range(self._n_tokens)).tolist()
        each = [
            Seed(0, {site: placed[n]}, own, {x: g[n] for x, g in found.items()})
            for n, own in enumerate(rows)
        ]
        backward = Backward(
            frozenset(at),
            frozenset(),
            "relp",
            frozenset(hold),
            seeded=frozenset([site]),
            along=frozenset(along.items()),
        )
        with self._lock:
            self._kept.backward(backward, each)
        return found
