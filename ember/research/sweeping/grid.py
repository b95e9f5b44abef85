"""The base of the results of sweeps over layers and columns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np

from ember.display import Axis, Labelled, Table, View
from ember.display.tables import LINK
from ember.plan.values import Doubles
from ember.records.captions import corrupted_positions
from ember.records.fields import Axes, DamagedResult, Labels, require_below
from ember.records.origin import Origin
from ember.records.result import Result, origin_of
from ember.research.sweeping.cells import BY_POSITION, Over, column_name

_NOUNS = {"residual": "residual stream", "attention": "attention output", "mlp": "MLP output"}


@dataclass(frozen=True, eq=False)
class Grid(Result):
    """The fields that every sweep over layers and columns has."""

    over: Over
    metric: str
    columns: Annotated[list[str], Labels("column")]
    values: Annotated[Doubles, Axes("prompt", "layer", "column", column="value")]
    layers: Annotated[list[int], Labels("layer")] = field(kw_only=True, repr=False)
    positions: Annotated[list[int], Axes("column")] | None = field(kw_only=True, repr=False)

    @property
    def change(self) -> Doubles:
        """[layers, columns]: the mean over the prompts of the metric, less that without an edit."""
        return np.asarray(self._effect().mean().values, np.float64)

    def _change_from(self, baseline: str) -> Labelled:
        change = self._labelled("values") - self._labelled(baseline)
        return change.named("change", f"change in {self.metric}")

    @property
    def _edited(self) -> str:
        return _NOUNS.get(self.over, self.over)

    def _completed(self, origin: Origin) -> Self:
        require_below("positions", self.positions, len(origin.main_prompts[0]))
        chosen = origin.settings["positions"] or ()
        if self.over in BY_POSITION and {len(each) for each in chosen} != {len(self.columns)}:
            raise DamagedResult("columns", "there is not one for each of settings.positions")
        return self

    def _axis(self, name: str, size: int, prompt: int = 0) -> Axis:
        if name != "column":
            return super()._axis(name, size, prompt)
        if self.over not in BY_POSITION:
            return Axis.numbered(column_name(self.over), range(size))
        if prompt and (origin := origin_of(self)):
            ids, own = origin.main_prompts[prompt], origin.settings["positions"][prompt]
            return Axis("token", origin.labels(ids[at] for at in own), own)
        positions = self.positions or range(size)
        return Axis("token", self.columns, positions, corrupted_positions(origin_of(self)))

    def _views(self) -> list[View]:
        if self.over == "features":  # Nearly all features have 0, and they are too many for a map.
            bars, table = self._drawn().bars(self._title(), self._note()), self._largest()
            return [bars, table] if LINK in table.columns else [bars]
        note = self._note()
        if self.over in BY_POSITION and len(self.values) > 1:
            note += " The tokens are the first prompt's."
        return [self._drawn().view(self._title(), note), self._largest()]

    def _by_prompt(self) -> Labelled:
        """What the table lists for each prompt, after the metric and its baselines."""
        return self._effect()

    def _linked(self, table: Table) -> Table:
        if self.over != "features":
            return table
        places = zip(table.columns["layer"], table.columns["feature"], strict=True)
        return table.linked(self._links(places))

    def _top(self, k: int) -> Table:
        return self._linked(super()._top(k))

    def _tables(self, mean: bool) -> Iterable[Table]:
        return map(self._linked, self._unlinked(mean))

    def _unlinked(self, mean: bool) -> Iterable[Table]:
        if mean:
            return self._drawn().tables(exists=~np.isnan(self.values[0]))
        effect, own_tokens = self._by_prompt(), dict[str, Any]()
        if self.over in BY_POSITION:
            axes = [self._axis("column", len(self.columns), n) for n in range(len(self.values))]
            own_tokens["position"] = np.array([axis.positions for axis in axes])[:, None]
            own_tokens["token"] = np.array([axis.labels for axis in axes], object)[:, None]
        return effect.tables(own_tokens | self._columns(effect), ~np.isnan(self.values))
