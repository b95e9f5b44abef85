"""What sweeps show."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ember.display.captions import about_of, corrupted_positions
from ember.display.labels import Axis
from ember.display.presenter import Presenter
from ember.display.tables import Table
from ember.display.views import About, Bars, Maps, View
from ember.research.arrays import Doubles
from ember.research.cells import BY_POSITION, column_name
from ember.research.gaps import cancellation
from ember.research.grids import AblationSweep, PatchSweep, shown_share
from ember.research.origins import origin_of
from ember.research.path_patching import PathPatch
from ember.research.sweeps import Sweep

Grid = TypeVar("Grid", PatchSweep, AblationSweep, PathPatch)

_NOUNS = {"residual": "residual stream", "attention": "attention output", "mlp": "MLP output"}


class SweepPresenter(Presenter[Sweep]):
    def about(self) -> About:
        return about_of(origin_of(self.result), averaged=True)

    def views(self) -> list[View]:
        legend = f"change in {self.result.metric}"
        return [Bars.of_largest("Sweep", legend, "variant", str, self.result.change)]

    def table(self) -> Table:
        values, baseline = self.result.values, self.result.baseline[:, None]
        axes = [{"prompt": range(values.shape[0])}, {"variant": range(values.shape[1])}]
        return Table.of_grid(axes, value=values, baseline=baseline, change=values - baseline)

    def means(self) -> Table:
        return Table.of(variant=range(len(self.result.change)), change=self.result.change)

    def top(self, k: int) -> Table:
        return self.means().largest("change", k)


class _Effect(NamedTuple):
    """What a sweep's figure shows. `name` is its column's, and `cells` is [layers, columns]."""

    name: str
    legend: str
    cells: Doubles


class _GridPresenter(Presenter[Grid], Generic[Grid]):
    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _effect(self) -> _Effect: ...

    @abstractmethod
    def _by_prompt(self) -> dict[str, Doubles]:
        """The columns that follow `value`, each of which broadcasts to its shape."""

    def _notes(self) -> list[str]:
        return []

    def about(self) -> About:
        return about_of(origin_of(self.result), averaged=True)

    def _patched(self) -> str:
        return _NOUNS.get(self.result.over, self.result.over)

    def _columns(self) -> Axis:
        grid = self.result
        if grid.over not in BY_POSITION:
            return Axis(column_name(grid.over), grid.columns)
        positions = grid.positions or range(len(grid.columns))
        return Axis("token", grid.columns, positions, corrupted_positions(origin_of(grid)))

    def _first_view(self) -> View:
        (_, legend, cells), layers, columns = self._effect(), self.result.layers, self._columns()
        notes = self._notes()
        if self.result.over == "features":  # Nearly all are 0, and they are too many for a map.

            def label(index: int) -> str:
                return f"{layers[index // len(columns)]}.{index % len(columns)}"

            return Bars.of_largest(self._title(), legend, "layer.feature", label, cells, notes)
        if columns.positions is not None and len(self.result.values) > 1:
            notes.append("The tokens are the first prompt's.")
        rows = Axis.numbered("layer", layers)
        return Maps(self._title(), legend, {"": cells}, rows, columns, note=" ".join(notes))

    def views(self) -> list[View]:
        first = self._first_view()
        return [first] if isinstance(first, Bars) else [first, self.largest_listed()]

    def _axes(self) -> list[dict[str, Any]]:
        rows, columns = {"layer": self.result.layers}, self._columns()
        if columns.positions is None:
            return [rows, {columns.name: range(len(columns))}]
        return [rows, {"position": columns.positions, "token": columns.labels}]

    def _own_tokens(self) -> dict[str, Any]:
        """Each prompt's own positions and tokens, [prompts, 1, columns]."""
        origin = origin_of(self.result)
        if origin is None or self.result.over not in BY_POSITION:
            return {}
        prompts = origin.prompts.get("clean") or origin.prompts["prompts"]
        positions = origin.settings["positions"] or [range(len(ids)) for ids in prompts]
        tokens = [
            origin.labels(ids[at] for at in own)
            for ids, own in zip(prompts, positions, strict=True)
        ]
        return {
            "position": np.array(positions)[:, None],
            "token": np.array(tokens, object)[:, None],
        }

    def table(self) -> Table:
        values = self.result.values
        axes = [{"prompt": range(len(values))}, *self._axes()]
        table = Table.of_grid(axes, **self._own_tokens(), value=values, **self._by_prompt())
        return table.only(~np.isnan(table.columns["value"]))

    def means(self) -> Table:
        name, _, cells = self._effect()
        exists = ~np.isnan(self.result.values[0]).ravel()
        return Table.of_grid(self._axes(), **{name: cells}).only(exists)

    def top(self, k: int) -> Table:
        return self.means().largest(self._effect().name, k)


def _each(values: Doubles) -> Doubles:
    """From [prompts] to [prompts, 1, 1]."""
    return values[:, None, None]


class PatchPresenter(_GridPresenter[PatchSweep]):
    def _title(self) -> str:
        if self.result.direction == "denoise":
            return f"Clean {self._patched()} patched into the corrupt run"
        return f"Corrupt {self._patched()} patched into the clean run"

    def _effect(self) -> _Effect:
        sweep = self.result
        estimated = "estimated " if sweep.rule else ""
        if cancellation(sweep.metric, sweep.clean, sweep.corrupt):
            return _Effect("change", f"{estimated}change in {sweep.metric}", sweep.change)
        name, cells = shown_share(sweep.direction, sweep.recovered)
        return _Effect(name, f"{estimated}share of the {sweep.metric} {name}", cells)

    def _notes(self) -> list[str]:
        sweep = self.result
        if why := cancellation(sweep.metric, sweep.clean, sweep.corrupt):
            return [f"This shows changes, because {why}."]
        clean, corrupt = sweep.clean.mean(), sweep.corrupt.mean()
        return [f"The {sweep.metric} is {clean:.3g} when clean and {corrupt:.3g} when corrupt."]

    def _by_prompt(self) -> dict[str, Doubles]:
        sweep = self.result
        name, shares = shown_share(sweep.direction, sweep.recovered_by_prompt)
        return {"clean": _each(sweep.clean), "corrupt": _each(sweep.corrupt), name: shares}

    def views(self) -> list[View]:
        first, *tables = super().views()
        if self.result.rule:
            tables = [replace(table, title="The largest estimates") for table in tables]
        if (checked := self.result.verification) is None:
            return [first, *tables]
        layers, columns = zip(*checked.cells, strict=True)
        name, axis = column_name(self.result.over), self._columns()
        places = columns if axis.positions is None else [axis.positions[at] for at in columns]
        table = Table.of(
            layer=layers, **{name: places}, estimated=checked.estimated, exact=checked.exact
        )
        return [first, *tables, table.titled(f"Changes in the {self.result.metric}, verified")]


class AblationPresenter(_GridPresenter[AblationSweep]):
    def _title(self) -> str:
        kind = self.result.ablation.replace("_", " ").capitalize()
        return f"{kind} ablation of {self._patched()}"

    def _effect(self) -> _Effect:
        return _Effect("change", f"change in {self.result.metric}", self.result.change)

    def _notes(self) -> list[str]:
        return [f"Without ablation, the {self.result.metric} is {self.result.baseline.mean():.3g}."]

    def _by_prompt(self) -> dict[str, Doubles]:
        baseline = _each(self.result.baseline)
        return {"baseline": baseline, "change": self.result.values - baseline}


class PathPresenter(_GridPresenter[PathPatch]):
    def _title(self) -> str:
        sweep, end = self.result, "the logits"
        if sweep.to != "logits":
            names = [site if head is None else f"{site} {head}" for site, head in sweep.to]
            end = ", ".join(names) if len(names) <= 3 else f"{len(names)} receivers"
        frozen = ", with MLPs frozen" if sweep.freeze_mlps else ""
        return f"Corrupt paths from each head to\n{end}{frozen}"

    def _effect(self) -> _Effect:
        return _Effect("change", f"change in {self.result.metric}", self.result.change)

    def _notes(self) -> list[str]:
        return [f"In the clean run, the {self.result.metric} is {self.result.clean.mean():.3g}."]

    def _by_prompt(self) -> dict[str, Doubles]:
        clean, corrupt = _each(self.result.clean), _each(self.result.corrupt)
        return {"clean": clean, "corrupt": corrupt, "change": self.result.values - clean}
