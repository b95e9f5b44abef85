"""How the last layer's output depends on earlier layers' outputs, over one prompt's positions."""

import numpy as np

from ember.backends.protocol import Backend
from ember.errors import EmberError
from ember.plan.sites import Site
from ember.plan.transforms.gradient import Backward
from ember.plan.values import Floats
from ember.runtime.call import lineup_for
from ember.runtime.spans import prompt_span
from ember.runtime.tape import KeptPass, Seed


class Jacobians:
    """Keeps a forward pass of `tokens`, whose positions from `first` on are the ones that count."""

    def __init__(self, backend: Backend, tokens: list[int], first: int, sites: list[Site]) -> None:
        info, lineup = backend.plan.info, lineup_for(backend.plan, None)
        self._sites, self._last = sites, Site(f"{info.n_layers - 1}:after_layer")
        self._counts = [position >= first for position in range(len(tokens))]
        self._width = info.hidden_size
        lineup.begin([tokens])
        self._kept = KeptPass(
            backend, [prompt_span(0, tokens, "none")], lineup, [*sites, self._last]
        )

    def rows(self, coordinates: range) -> Floats:
        """Some rows of each site's mean Jacobian, [sites, coordinates, width].

        A coordinate of the last layer's output is summed over the positions that count. Its row is
        the mean of that sum's gradient over the same positions.
        """
        sums, seeds = np.zeros((len(self._sites), len(coordinates), self._width), np.float32), []
        for number, coordinate in enumerate(coordinates):
            ones = np.zeros((len(self._counts), self._width), np.float32)
            ones[:, coordinate] = self._counts
            results = dict(zip(self._sites, sums[:, number], strict=True))
            seeds.append(Seed(0, {self._last: ones}, self._counts, results))
        backward = Backward(frozenset(self._sites), frozenset(), seeded=frozenset([self._last]))
        self._kept.backward_sums(backward, seeds)
        if not np.isfinite(sums).all():
            raise EmberError("its gradients are not finite: `ember check` finds where that begins")
        return sums / np.float32(sum(self._counts))
