"""What a fit returns: the learned edits, its course, and its effect on each prompt."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np

from ember import EmberError
from ember.display import About, Axis, Curve, Curves, Labelled, Table, View, counted
from ember.experiments.learning import EditList, arrays_of, rebuilt_edits, with_arrays
from ember.intervals import Sample
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, DamagedResult, reading
from ember.records.origin import Origin
from ember.records.result import Result


@dataclass(frozen=True, eq=False)
class LearnedArray:
    """One array of one edit.

    Attributes:
        edit: That edit's place in the list.
        site: Its site.
        name: The edit's attribute, such as "array" or "basis".
        values: The array. A single number has the shape [1].
        chances: For a mask under `sparsity`, each entry's chance of not being 0 before rounding.
    """

    edit: int
    site: str
    name: str
    values: Floats = field(repr=False)
    chances: Floats | None = field(repr=False)


def mean_of(values: Iterable[float]) -> float:
    return math.fsum(listed := list(values)) / len(listed)


@dataclass(frozen=True, eq=False)
class Fit(Result):
    """What `fit` returns. `interval()` is that of the mean `change` on the held-out prompts.

    Attributes:
        metric: The metric's name.
        history: The mean metric of each step's prompts, [steps + 1]. `history[n]` is after n steps.
            The last one is of `edits`, on all the prompts that they were fitted on.
        baseline: Each prompt's metric without the edits, [prompts]. Held-out prompts come last.
        values: Each prompt's metric under `edits`, [prompts].
        n_held_out: How many prompts were only measured.
        arrays: What was learned, as a list of `LearnedArray`.
    """

    metric: str
    history: Annotated[Doubles, Axes("step")]
    baseline: Annotated[Doubles, Axes("prompt")]
    values: Annotated[Doubles, Axes("prompt")]
    n_held_out: int
    arrays: list[LearnedArray]

    def _completed(self, origin: Origin) -> Self:
        with reading("edits"):
            first = arrays_of(rebuilt_edits(origin.settings["edits"]))
        shapes = [((x.edit, x.name), x.values.shape) for x in self.arrays]
        if shapes != [(key, each.values.shape or (1,)) for key, each in first.items()]:
            raise DamagedResult("arrays", "they do not fit the edits")
        if self.n_held_out >= len(self.values):
            raise DamagedResult("n_held_out", "it leaves no prompt to fit on")
        return self

    @cached_property
    def edits(self) -> EditList:
        """The edits that were given, with their arrays learned. They are ordinary edits."""
        first = rebuilt_edits(self.origin.settings["edits"])
        each = zip(arrays_of(first).items(), self.arrays, strict=True)
        return with_arrays(first, {k: x.values.reshape(old.values.shape) for (k, old), x in each})

    @property
    def change(self) -> Doubles:
        """`values` less `baseline`, [prompts]."""
        return self.values - self.baseline

    @property
    def held_out(self) -> Doubles:
        """The metric of each held-out prompt under `edits`."""
        return self.values[self._groups().get("held out", slice(0))]

    def _groups(self) -> dict[str, slice]:
        n_fitted = len(self.values) - self.n_held_out
        held = {"held out": slice(n_fitted, None)} if self.n_held_out else {}
        return {"fitted": slice(n_fitted)} | held

    def _samples(self) -> dict[str, Sample]:
        if (own := self._groups().get("held out")) is None:
            raise EmberError(
                "the edits were fitted to these prompts, so an interval over them says nothing of "
                "others: give fit some held_out prompts"
            )
        return {name: Sample(getattr(self, name)[own]) for name in ("change", "values", "baseline")}

    def _effect(self) -> Labelled:
        places = [
            (x.edit, x.site, x.name, ",".join(map(str, index)))
            for x in self.arrays
            for index in np.ndindex(x.values.shape)
        ]
        names = [f"edit {edit}, {name}[{index}]" for edit, _, name, index in places]
        columns = zip(("edit", "site", "array", "index"), zip(*places, strict=True), strict=True)
        values = np.concatenate([x.values.ravel() for x in self.arrays])
        return Labelled(
            values, [Axis("", names, own_columns=dict(columns))], "value", "learned value"
        )

    def _about(self) -> About:
        data = f"fitted on {counted(len(self.values) - self.n_held_out, 'prompt')}"
        return self._source(f"{data}, with {self.n_held_out:,} held out", prompts=False)

    def _title(self) -> str:
        return f"Fitting to the {self.metric}"

    def _note(self) -> str:
        gates = [x.values for x in self.arrays if x.chances is not None]
        n_kept, n_gates = sum(map(np.count_nonzero, gates)), sum(x.size for x in gates)
        notes = [f"The masks keep {n_kept:,} of {n_gates:,} entries."] if gates else []
        if not self.n_held_out:
            notes.append("No prompt was held out, so the edits may work on these prompts alone.")
        return " ".join(notes)

    def _summary(self) -> Table:
        rows: list[list[Any]] = []
        for name, own in self._groups().items():
            means = [mean_of(x[own]) for x in (self.baseline, self.values, self.change)]
            rows.append([name, len(self.values[own]), *means])
        header = ["prompts", "count", "without_edits", "with_edits", "change"]
        if self.n_held_out > 1:
            header += ["low", "high"]
            rows = [[*rows[0], math.nan, math.nan], [*rows[1], *map(float, self.interval())]]
        return Table.of_rows(header, rows).titled(f"Mean {self.metric}")

    def _views(self) -> list[View]:
        axis = Axis.numbered("step", range(len(self.history)))
        guides = {"without the edits": mean_of(self.baseline[self._groups()["fitted"]])}
        guides |= {"held out": mean_of(self.held_out)} if self.n_held_out else {}
        curves = [Curve("", self.history)]
        figure = Curves(self._title(), self.metric, axis, curves, None, guides, self._note())
        return [figure, self._summary(), self._largest()]


class Diverged(EmberError):
    """A fit whose numbers ceased to be finite. `fitted` is its result at the last good step."""

    def __init__(self, message: str, fitted: Fit) -> None:
        super().__init__(message, fitted)
        self.fitted = fitted

    def __str__(self) -> str:
        return str(self.args[0])
