"""What a fit returns: the learned edits, its course, and its effect on each prompt."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Annotated, Any, Self

import numpy as np

from ember import EmberError
from ember.display import About, Axis, Curve, Curves, Labelled, Table, View, counted
from ember.experiments.arrays import as_basis
from ember.experiments.learning import EditList, Learnable, arrays_of, rebuilt_edits, with_arrays
from ember.intervals import Sample
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, DamagedResult, reading
from ember.records.origin import Origin
from ember.records.result import Result, origin_of

_LONGEST_LIST = 60  # characters
_ROUNDING = 1e-6  # Each step makes a basis orthonormal again, which may move it by this share.
_UNDECIDED = 0.65, 0.93  # The chances of a gate whose log-odds are within 1 of being rounded over.


@dataclass(frozen=True, eq=False)
class LearnedArray:
    """One array of one edit.

    Attributes:
        edit: That edit's place in the list.
        site: Its site.
        name: The edit's attribute, such as "array" or "basis".
        indices: If its first axis has only the heads or neurons that the edit chooses, those.
        values: The array.
        chances: For a mask under `sparsity`, each entry's chance of not being 0 before rounding.
    """

    edit: int
    site: str
    name: str
    indices: list[int] | None
    values: Floats = field(repr=False)
    chances: Floats | None = field(repr=False)

    def _places(self) -> list[str]:
        """Each value's place, such as "3,17"."""
        first = self.indices or range(len(self.values))
        return [",".join(map(str, (first[i], *rest))) for i, *rest in np.ndindex(self.values.shape)]

    def _has_moved(self, first: Learnable) -> bool:
        """Whether the fit changed the array. A gate always counts, since it has been decided."""

        def is_far(start: Doubles | Floats) -> bool:
            return bool(np.abs(self.values - start).max() > _ROUNDING * np.abs(start).max())

        if self.chances is not None:
            return True
        return is_far(first.values) and (first.use != "basis" or is_far(as_basis(first.values)))

    def _in_words(self) -> str:
        if self.chances is None:
            return f"a length of {np.linalg.norm(self.values.astype(np.float64)):.4g}"
        rare = int(2 * np.count_nonzero(self.values) <= self.values.size)
        places = list(compress(self._places(), self.values.ravel() == rare))
        listed = textwrap.shorten(" ".join(places), _LONGEST_LIST, placeholder=" and more")
        return f"{rare} at {listed}, and else {1 - rare}" if places else f"all {1 - rare}"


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
        if shapes != [(key, each.values.shape) for key, each in first.items()]:
            raise DamagedResult("arrays", "they do not fit the edits")
        if any(x.indices and len(x.indices) != len(x.values) for x in self.arrays):
            raise DamagedResult("arrays", "their indices do not fit their values")
        if self.n_held_out >= len(self.values):
            raise DamagedResult("n_held_out", "it leaves no prompt to fit on")
        return self

    @cached_property
    def _given(self) -> EditList:
        return rebuilt_edits(self.origin.settings["edits"])

    @cached_property
    def edits(self) -> EditList:
        """The edits that were given, with their arrays learned. They are ordinary edits."""
        return with_arrays(self._given, {(x.edit, x.name): x.values for x in self.arrays})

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

    @cached_property
    def _moved(self) -> list[bool]:
        """For each array, whether the fit changed it. Without a gradient, it stays as given."""
        return list(map(LearnedArray._has_moved, self.arrays, arrays_of(self._given).values()))

    def _effect(self) -> Labelled:
        return self._compared(self)

    def _compared(self, saved: Self) -> Labelled:
        """The arrays that moved in `saved`. A random start that stayed would pass for a finding."""
        arrays = list(compress(self.arrays, saved._moved)) or self.arrays
        places = [(x.edit, x.site, x.name, at) for x in arrays for at in x._places()]
        names = [f"edit {edit}, {name}[{index}]" for edit, _, name, index in places]
        columns = zip(("edit", "site", "array", "index"), zip(*places, strict=True), strict=True)
        values = np.concatenate([x.values.ravel() for x in arrays])
        return Labelled(
            values, [Axis("", names, own_columns=dict(columns))], "value", "learned value"
        )

    def _about(self) -> About:
        data = f"fitted on {counted(len(self.values) - self.n_held_out, 'prompt')}"
        return self._source(f"{data}, with {self.n_held_out:,} held out", prompts=False)

    def _setting(self, name: str) -> Any:
        return origin.settings[name] if (origin := origin_of(self)) else None

    def _title(self) -> str:
        return f"{'Lowering' if self._setting('minimize') else 'Raising'} the {self.metric}"

    def _note(self) -> str:
        notes = []
        for name, verb in (("factor", "zero"), ("keep", "patch")):
            if gates := [x.values for x in self.arrays if x.chances is not None and x.name == name]:
                n_kept, n_all = sum(map(np.count_nonzero, gates)), sum(x.size for x in gates)
                notes.append(f"The masks {verb} {n_all - n_kept:,} of {n_all:,} entries.")
        chances, (low, high) = (x.chances for x in self.arrays if x.chances is not None), _UNDECIDED
        if n_open := sum(np.count_nonzero((low < x) & (x < high)) for x in chances):
            notes.append(f"{n_open:,} had not settled before rounding, so more steps may help.")
        if (self._setting("batch_size") or math.inf) < len(self.values) - self.n_held_out:
            notes.append("Each step is of its own batch, but the last is of all fitted prompts.")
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
        # The held-out prompts have another baseline, so only the table shows them.
        guides = {"without the edits": mean_of(self.baseline[self._groups()["fitted"]])}
        curves = [Curve("", self.history)]
        figure = Curves(self._title(), self.metric, axis, curves, None, guides, self._note())
        rows = (
            [x.edit, x.site, x.name, x._in_words() if has_moved else "the values that it was given"]
            for x, has_moved in zip(self.arrays, self._moved, strict=True)
        )
        learned = Table.of_rows(["edit", "site", "array", "has"], rows).titled("What was learned")
        return [figure, self._summary(), learned]


class Diverged(EmberError):
    """A fit whose numbers ceased to be finite. `fitted` is its result at the last good step."""

    def __init__(self, message: str, fitted: Fit) -> None:
        super().__init__(message, fitted)
        self.fitted = fitted

    def __str__(self) -> str:
        return str(self.args[0])
