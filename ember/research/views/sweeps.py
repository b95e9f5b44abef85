"""What sweeps show."""

import numpy as np

from ember.display.presenter import Presenter
from ember.display.views import Axis, Bars, Maps, View
from ember.research.arrays import Doubles
from ember.research.cells import BY_POSITION, column_name
from ember.research.grids import AblationSweep, PatchSweep, _Grid
from ember.research.path_patching import PathPatch
from ember.research.sweeps import Sweep

_MOST_BARS = 20


def _grid_view(grid: _Grid, cells: Doubles, title: str, legend: str) -> View:
    layers = grid.layers or range(len(cells))
    if grid.over == "features":  # They are too many for a map.
        largest = np.argsort(-np.abs(cells), axis=None, kind="stable")[:_MOST_BARS]
        rows, features = np.unravel_index(largest, cells.shape)
        labels = [f"{layers[row]}.{feature}" for row, feature in zip(rows, features, strict=True)]
        return Bars(title, legend, Axis("layer.feature", labels), cells[rows, features])
    columns = Axis(column_name(grid.over), grid.columns)
    if grid.over in BY_POSITION:
        columns = Axis("token", grid.columns, grid.positions or range(len(grid.columns)))
    return Maps(title, legend, {"": cells}, Axis.numbered("layer", layers), columns)


class SweepPresenter(Presenter[Sweep]):
    def views(self) -> list[View]:
        change = self.result.change
        variants = Axis.numbered("variant", range(len(change)))
        return [Bars("Sweep", f"change in {self.result.metric}", variants, change)]


class PatchPresenter(Presenter[PatchSweep]):
    def views(self) -> list[View]:
        sweep = self.result
        share = f"{'estimated ' if sweep.rule else ''}share of the {sweep.metric}"
        if sweep.direction == "denoise":
            title = f"Clean {sweep.over} patched into the corrupt run"
            return [_grid_view(sweep, sweep.recovered, title, f"{share} recovered")]
        title = f"Corrupt {sweep.over} patched into the clean run"
        return [_grid_view(sweep, 1 - sweep.recovered, title, f"{share} lost")]


class AblationPresenter(Presenter[AblationSweep]):
    def views(self) -> list[View]:
        sweep = self.result
        title = f"{sweep.ablation.replace('_', ' ').capitalize()} ablation of {sweep.over}"
        return [_grid_view(sweep, sweep.change, title, f"change in {sweep.metric}")]


class PathPresenter(Presenter[PathPatch]):
    def views(self) -> list[View]:
        sweep, end = self.result, "the logits"
        if sweep.to != "logits":
            names = [site if head is None else f"{site} {head}" for site, head in sweep.to]
            end = ", ".join(names) if len(names) <= 3 else f"{len(names)} receivers"
        title = f"Corrupt paths from each head to\n{end}"
        if sweep.freeze_mlps:
            title += ", with MLPs frozen"
        return [_grid_view(sweep, sweep.change, title, f"change in {sweep.metric}")]
