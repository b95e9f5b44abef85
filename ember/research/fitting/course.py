"""The steps of a fit, from the first arrays to its result or its last good step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ember import EmberError
from ember.errors import NotFinite, warn
from ember.experiments.learning import EditList, Key, Learnable
from ember.research.fitting.optimiser import Optimiser
from ember.research.fitting.passes import Passes
from ember.research.fitting.result import Diverged, Fit, LearnedArray, mean_of
from ember.research.runner.runner import Runner


@lru_cache(maxsize=1)
def _batches(seed: int, epoch: int, n_prompts: int, n_batches: int) -> list[list[int]]:
    """One round through the prompts, in a new order. The batches differ in size by 1 at most."""
    order = np.random.RandomState(np.random.MT19937([seed, epoch])).permutation(n_prompts)
    return [sorted(each.tolist()) for each in np.array_split(order, n_batches)]


@dataclass
class Course:
    """Takes a fit's steps. `passes` is prepared, and `no_slope` is the error for no gradient."""

    run: Runner
    passes: Passes
    optimiser: Optimiser
    edits: EditList
    first: dict[Key, Learnable]
    n_fitted: int
    no_slope: str

    def _result(self, n_steps: int, which: str) -> Fit:
        final = dict(zip(self.first, self.optimiser.final(which), strict=True))
        values = self.passes.values({key: array for key, (array, _) in final.items()})
        earlier = self.optimiser.state["history"][:n_steps]
        history = np.append(earlier, mean_of(values[: self.n_fitted]))
        arrays = [
            LearnedArray(n, str(self.edits[n].site), name, self.first[n, name].indices, *own)
            for (n, name), own in final.items()
        ]
        baseline, n_held_out = np.array(self.passes.baseline), len(values) - self.n_fitted
        return Fit(self.run.metric_name, history, baseline, values, n_held_out, arrays)

    def _step(self, step: int, seed: int, n_batches: int, sign: int, rates: list[float]) -> None:
        numbers: Sequence[int] = range(self.n_fitted)
        if n_batches > 1:
            epoch, place = divmod(step, n_batches)
            numbers = _batches(seed, epoch, self.n_fitted, n_batches)[place]
        self.optimiser.require_finite()
        value, slopes = self.passes.gradient(self.optimiser.arrays(step), numbers)
        new = self.optimiser.stepped([sign * slope for slope in slopes], rates)
        if step + 1 == n_batches and not any(map(np.any, new["squares"])):
            raise EmberError(self.no_slope)
        self.optimiser.state["history"][step] = value
        self.optimiser.state.update(new, step=step + 1)

    def _name_idle_edits(self) -> None:
        """Warn of edits without a gradient. That can be right, as for an early row's last layer."""
        each = zip(self.first, self.optimiser.state["squares"], strict=True)
        moved = {number for (number, _), squares in each if squares.any()}
        if idle := sorted({number for number, _ in self.first} - moved):
            shown = f"{self.edits[idle[0]]!r:.200}"
            warn(f"the metric does not depend on the edits {idle}, such as {shown}")

    def follow(
        self, steps: int, seed: int, batch_size: int | None, minimize: bool, rates: list[float]
    ) -> Fit:
        state, n_batches = self.optimiser.state, -(-self.n_fitted // (batch_size or self.n_fitted))
        try:
            with self.run.steps("fitting", steps, state) as remaining:
                for step in remaining:
                    self._step(step, seed, n_batches, -1 if minimize else 1, rates)
            self.optimiser.require_finite()
            if steps >= n_batches:
                self._name_idle_edits()
            return self._result(steps, "now")
        except NotFinite as error:
            if not (step := state["step"]):
                raise EmberError(f"with the edits as they were given, {error}") from None
            message = (
                f"the fit diverged at step {step}: {error}. Lower the rate, or give max_norm. Step "
                f"{step - 1} was the last good one, and its result is kept"
            )
        self.run.used(steps=step - 1)
        raise Diverged(message, self.run.recorded_as(self._result(step - 1, "before")))
