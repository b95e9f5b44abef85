"""Activation patching: one head, neuron or position at a time is copied between two runs."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self

import numpy as np

from ember import EmberError
from ember.api.gradients import Rule
from ember.display import Labelled, Table, View
from ember.experiments import AnyExperiment
from ember.intervals import Sample
from ember.plan.values import Doubles
from ember.records.fields import Axes, require_below
from ember.records.origin import Origin
from ember.research.estimates import Estimates
from ember.research.metrics import AnyMetric
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.runner import Ids, Runner
from ember.research.sweeping.cells import Cells, Layers, Over, Positions, column_name
from ember.research.sweeping.gaps import cancellation
from ember.research.sweeping.grid import Grid

Direction = Literal["denoise", "noise"]


@dataclass(frozen=True, eq=False)
class Verification(Estimates):
    """The largest estimates, beside what running them gave. Each is a mean change in the metric.

    `cells` has each one's layer and column.
    """

    cells: Annotated[list[tuple[int, int]], Axes("estimate")]
    estimated: Annotated[Doubles, Axes("estimate")]
    exact: Annotated[Doubles, Axes("estimate")]


@dataclass(frozen=True, eq=False)
class PatchSweep(Grid):
    """The result of `patch_sweep` or `attribution_patching`.

    Attributes:
        over: What a column is, such as "heads".
        metric: The metric's name.
        values: The metric with each patch, [prompts, layers, columns]. A cell that does not exist,
            such as a key of a layer that shares another's, is NaN.
        layers: Each row's layer.
        columns: As text, the numbers of the heads, neurons, experts or features, or the first
            prompt's tokens.
        positions: In a sweep by position, each column's position in the first prompt.
        direction: "denoise" or "noise".
        clean: Each clean prompt's metric without a patch, [prompts].
        corrupt: Each corrupt prompt's, [prompts].
        rule: If the values are estimates, the rule of their gradients. Otherwise None.
        verification: The largest estimates beside their exact values: `cells`, `estimated`,
            `exact`, `same_sign` and `correlation`. None if no estimate was verified.
    """

    direction: Direction
    clean: Annotated[Doubles, Axes("prompt", column="clean")]
    corrupt: Annotated[Doubles, Axes("prompt", column="corrupt")]
    rule: Rule | None = field(default=None, kw_only=True)
    verification: Verification | None = field(default=None, kw_only=True, repr=False)

    @property
    def recovered(self) -> Doubles:
        """The share of the mean gap that each patch recovers, [layers, columns]. 1 is clean.

        It is refused if pairs whose gaps have opposite signs cancel each other.
        """
        if why := cancellation(self.metric, self.clean, self.corrupt):
            raise EmberError(
                f"{why}. `change`, `values` and `recovered_by_prompt` need no mean gap"
            )
        return _share(self.values.mean(axis=0), self.clean.mean(), self.corrupt.mean())

    @property
    def recovered_by_prompt(self) -> Doubles:
        """The share of each pair's own gap that each patch recovers, [prompts, layers, columns]."""
        return _share(self.values, self.clean[:, None, None], self.corrupt[:, None, None])

    def _completed(self, origin: Origin) -> Self:
        columns = [column for _, column in self.verification.cells] if self.verification else ()
        require_below("verification.cells", columns, len(self.columns))
        return super()._completed(origin)

    def _effect(self) -> Labelled:
        return self._change_from("corrupt" if self.direction == "denoise" else "clean")

    def _share_from(self, baseline: Doubles, goal: Doubles) -> Sample:
        """How far the patches move the metric from `baseline`, in units of the way to `goal`."""
        return Sample(self.values - baseline[:, None, None], goal - baseline)

    def _samples(self) -> dict[str, Sample]:
        shares = {"recovered": self._share_from(self.corrupt, self.clean)}
        return shares | {"lost": self._share_from(self.clean, self.corrupt)} | super()._samples()

    def _as_shown(self, recovered: Doubles, *axes: str) -> Labelled:
        """The share that tables and figures show, in which a patch without an effect has 0."""
        name, shares = (
            ("lost", 1 - recovered) if self.direction == "noise" else ("recovered", recovered)
        )
        return self._on(shares, *axes).named(name, f"share of the {self.metric} {name}")

    def _by_prompt(self) -> Labelled:
        return self._as_shown(self.recovered_by_prompt, "prompt", "layer", "column")

    def _drawn(self) -> Labelled:
        if cancellation(self.metric, self.clean, self.corrupt):
            drawn = super()._drawn()
        else:
            drawn = self._as_shown(self.recovered, "layer", "column")
            drawn = replace(drawn, sample=self._samples()[drawn.name])
        return replace(drawn, legend=f"estimated {drawn.legend}") if self.rule else drawn

    def _title(self) -> str:
        source, run = ("Clean", "corrupt") if self.direction == "denoise" else ("Corrupt", "clean")
        title = f"{source} {self._edited} patched into the {run} run"
        return f"{title}, estimated" if self.rule else title

    def _note(self) -> str:
        if why := cancellation(self.metric, self.clean, self.corrupt):
            return f"This shows changes, because {why}."
        clean, corrupt = self.clean.mean(), self.corrupt.mean()
        note = f"The {self.metric} is {clean:.3g} when clean and {corrupt:.3g} when corrupt"
        return f"{note}, so there is nothing to recover." if clean == corrupt else f"{note}."

    def _views(self) -> list[View]:
        first, *tables = super()._views()
        if self.rule:
            tables = [replace(table, title="The largest estimates") for table in tables]
        if (checked := self.verification) is None:
            return [first, *tables]
        layers, columns = zip(*checked.cells, strict=True)
        places = [self.positions[at] for at in columns] if self.positions else columns
        where = {"layer": layers, column_name(self.over): places}
        table = Table.of(**where, estimated=checked.estimated, exact=checked.exact)
        note = f"Of these estimates, {checked.same_sign:.0%} have the right sign"
        if not np.isnan(checked.correlation):
            note += f", and the correlation is {checked.correlation:.3f}"
        title = f"Changes in the {self.metric}, verified"
        return [first, *tables, replace(table, title=title, note=f"{note}.")]


def _share(values: Doubles, clean: Doubles | float, corrupt: Doubles | float) -> Doubles:
    gap = np.subtract(clean, corrupt)
    share: Doubles = (values - corrupt) / np.where(gap == 0, np.nan, gap)
    return share


@job("prompt", "layer", "column")
def patch_sweep(
    run: Runner,
    clean: Prompts,
    corrupt: Prompts,
    over: Over = "heads",
    *,
    metric: AnyMetric,
    direction: Direction = "denoise",
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
) -> PatchSweep:
    """Copy one head, neuron or position from each clean run into its corrupt twin, and measure.

    Every value has the bits of a full run.

    Args:
        model: A loaded model.
        clean: One prompt, or a list of prompts.
        corrupt: For each clean prompt, one with as many tokens.
        over: What a column is. By head: "heads", "queries", "keys" or "values". By position:
            "residual", "attention" or "mlp". Or "neurons", "experts" or "features".
        metric: A built-in metric such as `logit_difference(...)`, a function of the last logits, or
            a list with one for each prompt. A `loss` is of the clean tokens in both runs.
        direction: "noise" copies the other way, from the corrupt run into the clean one.
        layers: The layers that get a row. By default, all.
        positions: The positions at which a head or a neuron is changed, or else those that get a
            column. By default, all. Negative ones count from the end, and a `PerPrompt` gives each
            prompt its own.
        experiment: An edit or a hook, or a list of such, in the background of every run.

    Returns:
        A `PatchSweep`, whose `values` are [prompts, layers, columns].
    """
    good, bad, measures = run.pairs(clean, corrupt, metric)
    cells = patched_cells(run, good, bad, over, direction, layers, positions)
    return patch_result(cells, direction, *cells.measured(measures))


def patched_cells(
    run: Runner,
    good: Ids,
    bad: Ids,
    over: Over,
    direction: Direction,
    layers: Layers,
    positions: Positions,
) -> Cells:
    """The cells to patch. The columns have the clean prompts' tokens, whichever side is run."""
    cells = Cells(run, over, good, layers, positions)
    cells.donors_are_clean = direction == "denoise"
    cells.prompts, cells.donors = (bad, good) if cells.donors_are_clean else (good, bad)
    return cells


def patch_result(
    cells: Cells, direction: Direction, values: Doubles, own: Doubles, donors: Doubles, **more: Any
) -> PatchSweep:
    clean, corrupt = (donors, own) if direction == "denoise" else (own, donors)
    return PatchSweep(
        **cells.grid(values), direction=direction, clean=clean, corrupt=corrupt, **more
    )
