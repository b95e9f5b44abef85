"""The variants of path patching: for each sender, a run that takes its change to the receivers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ember import EmberError, Event, Experiment, Model, ModelInfo, Site
from ember.backends.capacity import how_many
from ember.experiments import AnyExperiment
from ember.plan.values import Floats
from ember.research.measures import Reading, site_of
from ember.research.runner.runner import Ids, Runner
from ember.research.site_measures import is_function_of
from ember.research.sweeping.cells import Cells, Layers, Positions
from ember.research.sweeping.variants import Built, Recipe

#: For each site, its indices on a row's first axis: heads, or all of an MLP's input.
Receivers = dict[Site, list[int]]

_NO_POSITION = 2**31  # This is past the end of every prompt.
_OBSERVED_VALUES = 1 << 25  # These values take 128 MB for each prompt.


class _Route(NamedTuple):
    """The sites between a layer's heads and the last receiver, or else the metric, that matter."""

    frozen: list[Site]
    receivers: Receivers


class _Pairs(NamedTuple):
    """For each of a batch's pairs: its two runs' captures, and the positions to corrupt."""

    clean: list[dict[Site, Floats]]
    corrupt: list[dict[Site, Floats]]
    positions: list[list[int]] | None


class _Arrived(NamedTuple):
    """A prompt's values at the receivers, from position `first` on. Earlier ones did not change."""

    first: int
    values: dict[Site, Floats]


@dataclass(frozen=True)
class _Send(Experiment):
    """Corrupts one head, holds the later ones at their clean values, and keeps what arrives.

    Like every variant in a sweep, it is shown one prompt at a time.
    """

    site: Site
    head: int
    route: _Route
    pairs: _Pairs
    arrived: dict[int, _Arrived] = field(default_factory=dict)
    any_order = True

    def sites(self, model: ModelInfo) -> list[str]:
        return [self.site, *self.route.frozen, *self.route.receivers]

    def earliest_position(self, prompt: int) -> int:
        # All is clean already before the first position that the sender changes.
        return _NO_POSITION

    def on_site(self, event: Event, values: Floats) -> None:
        prompt, site = int(event.sequences[0]), event.site
        if site == self.site:
            rows = np.arange(len(values))
            if self.pairs.positions is not None:
                rows = np.flatnonzero(np.isin(event.positions, self.pairs.positions[prompt]))
            corrupt = self.pairs.corrupt[prompt][site]
            values[rows, self.head] = corrupt[event.positions[rows], self.head]
        elif site in self.route.receivers:
            arrived = self.arrived.setdefault(prompt, _Arrived(int(event.positions[0]), {}))
            arrived.values[site] = values[:, self.route.receivers[site]]
        else:
            values[...] = self.pairs.clean[prompt][site][event.positions]


@dataclass(frozen=True)
class _Receive(Experiment):
    """Gives the receivers what arrived, in a run where nothing is frozen."""

    receivers: Receivers
    arrived: dict[int, _Arrived]
    any_order = True

    def sites(self, model: ModelInfo) -> list[str]:
        return list(self.receivers)

    def earliest_position(self, prompt: int) -> int:
        return self.arrived[prompt].first if prompt in self.arrived else _NO_POSITION

    def on_site(self, event: Event, values: Floats) -> None:
        if arrived := self.arrived.get(int(event.sequences[0])):
            rows = np.flatnonzero(event.positions >= arrived.first)
            new = arrived.values[event.site][event.positions[rows] - arrived.first]
            values[rows[:, None], self.receivers[event.site]] = new


def _build(
    senders: list[tuple[Site, int]],
    routes: dict[Site, _Route],
    clean: list[list[int]],
    corrupt: list[list[int]],
    positions: list[list[int]] | None,
    model: Model,
    reading: Reading,
    background: AnyExperiment,
) -> Built:
    sending = {site for site, _ in senders if site in routes}
    frozen = {later for site in sending for later in routes[site].frozen}
    donors = list(reading.runs(model, corrupt, [], background, sending))
    held = [run.captures for run in reading.runs(model, clean, [], background, frozen)]
    pairs = _Pairs(held, [run.captures for run in donors], positions)
    sends = [
        _Send(site, head, routes[site], pairs) if site in routes else None for site, head in senders
    ]
    logits = [run.logits for run in donors]
    if not any(route.receivers for route in routes.values()):
        return Built(sends, logits)
    # These runs are only for what arrives, so a single token's logit is the least to ask for.
    after = [measure.continuation for measure in reading.measures]
    last = max(site.layer or 0 for route in routes.values() for site in route.receivers)
    end = f"{last}:after_layer" if site_of(reading.measures) else None
    for _ in model.run_variants(
        clean, sends, background, continuations=after, tokens=[0], output=end
    ):
        pass
    return Built([send and _Receive(send.route.receivers, send.arrived) for send in sends], logits)


class Paths(Cells):
    """The cells of path patching. Without receivers, paths end at `end` or else at the logits.

    A sender after all the receivers changes nothing.
    """

    def __init__(
        self,
        run: Runner,
        clean: Ids,
        corrupt: Ids,
        receivers: Receivers,
        end: Site | None,
        freeze_mlps: bool,
        layers: Layers,
        positions: Positions,
    ) -> None:
        super().__init__(run, "heads", clean, layers, positions)
        model = run.model
        self.donors = self._corrupt = corrupt
        self._receivers, self._freeze_mlps = receivers, freeze_mlps
        self._width = sum(
            len(chosen) * math.prod(size or 1 for size in model.site_shape(site)[1:])
            for site, chosen in receivers.items()
        )
        order, stages = list(model.sites), ("heads", "after_mlp") if freeze_mlps else ("heads",)
        if ends := list(receivers or filter(None, [end])):
            del order[max(map(order.index, ends)) + 1 :]
        frozen = [site for site in order if site.stage in stages]
        if end and not receivers:  # The heads or the MLP that the metric reads end the path.
            frozen = [site for site in frozen if not is_function_of(model, end, site)]
        self._routes = {}
        for sender in filter(order.__contains__, self.sites):
            later = order[order.index(sender) + 1 :]
            self._routes[sender] = _Route(
                [site for site in later if site in frozen],
                {site: receivers[site] for site in later if site in receivers},
            )
        if not self._routes:
            raise EmberError(
                f"no head of layers {self.layers} comes before the last receiver, {order[-1]}"
            )

    def held_sites(self, variants: Sequence[int]) -> Sequence[Site]:
        return [Site("*:heads")]

    def most_together(self, prompts: list[int]) -> int:
        """How many senders fit together. What each one sends is kept until it is patched in.

        Observers see the prompts again for each part of the senders. So that they gather the same
        under any budget, the parts then have a fixed size.
        """
        if self._run.job.observers:
            return max(1, _OBSERVED_VALUES // max(1, self._width * max(map(len, self.prompts))))
        n_values = self._width * sum(len(self.prompts[number]) for number in prompts)
        return how_many(4 * n_values, len(self))

    def recipe(self, prompts: list[int], variants: Sequence[int]) -> Recipe:
        clean, corrupt = (
            [side[number] for number in prompts] for side in (self.prompts, self._corrupt)
        )
        positions = self.chosen and [self.chosen[number] for number in prompts]
        return partial(_build, self.cells(variants), self._routes, clean, corrupt, positions)

    def describe(self) -> object:
        return ["paths", super().describe(), self._receivers, self._freeze_mlps]
