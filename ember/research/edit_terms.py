"""Lets direct attribution pass back through an experiment's edits."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ember.experiments import Edits
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.plan.ops import ModelInfo
from ember.plan.sites import Site
from ember.backends.protocol import Floats

Doubles = NDArray[np.float64]

# What is edited anywhere else reaches the logits through a head or an MLP, and counts as theirs.
_DIRECT = ("before_layer", "heads", "after_attention", "mid_layer", "after_mlp", "after_layer")


class Watched(Experiment):
    """Runs an experiment, and keeps each prompt's last row from before and after each edit."""

    def __init__(self, inner: Experiment, prompts: list[list[int]]) -> None:
        self.inner, self.name, self.observation_only = inner, inner.name, inner.observation_only
        self._last = np.array([len(prompt) - 1 for prompt in prompts], np.int32)
        self._rows: dict[Site, dict[int, tuple[Floats, Floats]]] = {}

    def on_model_loaded(self, model: ModelInfo) -> None:
        self.inner.on_model_loaded(model)

    def sites(self, model: ModelInfo) -> Iterable[str]:
        return self.inner.sites(model)

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        self.inner.before_prefill(prompts)

    def on_generation_complete(self, outcome: Outcome) -> None:
        self.inner.on_generation_complete(outcome)

    def on_site(self, event: Event, values: Floats) -> None:
        site = event.site
        is_direct = not site.encoder and site.stage in (*_DIRECT, "before_logits")
        if self.observation_only or not is_direct:
            return self.inner.on_site(event, values)
        is_last = event.positions == self._last[event.sequences]
        numbers, before = event.sequences[is_last].tolist(), values[is_last]
        result: None = self.inner.on_site(event, values)  # The runtime refuses any other.
        pairs = zip(before, values[is_last], strict=True)
        self._rows.setdefault(site, {}).update(zip(numbers, pairs, strict=True))
        return result

    def take(self, numbers: range) -> "EditTerms":
        """Those of some prompts, which are then forgotten."""
        rows = {
            site: np.array([each.pop(number) for number in numbers], np.float64).swapaxes(0, 1)
            for site, each in self._rows.items()
        }
        sequences = np.array(numbers, np.int32)
        return EditTerms(len(numbers), rows, self.inner, self._last[sequences], sequences)


class EditTerms:
    """`total` gathers, for each prompt, what the edits have put in along the direction."""

    def __init__(
        self,
        n_prompts: int,
        rows: dict[Site, Doubles] | None = None,
        experiment: Experiment | None = None,
        *where: NDArray[np.int32],
    ) -> None:
        self.total = np.zeros(n_prompts)
        self._rows, self._experiment, self._where = rows or {}, experiment, where

    def before(self, site: str, after: Doubles) -> Doubles:
        """A site's value before any edit there."""
        value: Doubles = self._rows[Site(site)][0] if site in self._rows else after
        return value

    def back_through(self, site: str, direction: Doubles) -> Doubles:
        """The direction that reads the site's value before its edits."""
        if site not in self._rows:
            return direction
        (before, after), earlier = self._rows[Site(site)], direction.copy()
        if type(self._experiment) is Edits:
            self._experiment._let_through(Event(Site(site), "prefill", *self._where), earlier)
        else:  # Of other experiments, only what they set to zero is known to be cut off.
            earlier[(after == 0) & (before != 0)] = 0
        self.total += (after * direction - before * earlier).reshape(len(after), -1).sum(axis=1)
        return earlier
