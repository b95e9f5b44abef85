"""The edit that takes keys out of attention's softmax."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, is_many, whole_number
from ember.experiments.edits import NEVER, Edit, checked_positions
from ember.experiments.protocol import Event, Phase
from ember.experiments.where import Positions, Selection
from ember.formats.json_files import Json
from ember.plan.sites import Site, layers_in, tidy
from ember.plan.values import Floats
from ember.text import regions
from ember.text.regions import Found, Text
from ember.text.roles import Region


def _site_of(layers: object) -> Site:
    if not isinstance(layers, str):
        each = layers if is_many(layers) else [layers]
        layers = ",".join(str(whole_number("a layer", layer, -NEVER)) for layer in each)
    site = tidy(layers if ":" in layers else f"{layers}:scores")
    if site.stage != "scores" or site.encoder or site.startswith(":"):
        raise EmberError(
            f'Knockout takes layers of the language model, such as 6 or "6-8", not {layers!r}'
        )
    return site


class Knockout(Edit):
    """Stops some tokens from attending to others. The remaining keys share the weight.

    For example, `Knockout("6-8", queries=-1, keys=slice(1, 4))` hides positions 1 to 3 from the
    prompt's last token. Each query must keep a key, unless its head has a sink.

    Args:
        layers: A number, a list, or a text such as "6-8" or "*". None of them may be recurrent.
        queries: The positions that attend. By default, all, with any generated tokens.
        keys: The positions that they may not attend to.
        heads: The query heads in which they may not. By default, all.
        phase: "prefill" for the prompt's queries alone, or "decode" for generated ones alone.
    """

    kind = "knockout"
    _keeps_old = "all"  # A key without weight gets no gradient from the softmax.
    _tells_keys_apart = True

    def __init__(
        self,
        layers: str | int | Iterable[int],
        queries: Positions = None,
        keys: Positions = None,
        heads: Selection = None,
        *,
        phase: Phase | None = None,
    ) -> None:
        if keys is None:
            raise EmberError("Knockout needs keys=, the positions that may not be attended to")
        self.keys = checked_positions("keys", keys)
        super().__init__(_site_of(layers), heads=heads, positions=queries, phase=phase)
        #: The keys, if they are known without the prompt, or once the edit is bound to one.
        self._keys: Found | None = None
        if isinstance(self.keys, list) and min(self.keys) >= 0:
            self._keys = Found(np.array(sorted(self.keys)))
        elif isinstance(self.keys, slice) and regions.is_absolute(self.keys):
            self._keys = regions.absolute(self.keys)
        self._has_absolute_keys = self._keys is not None

    @property
    def queries(self) -> list[int] | Region | None:
        return self.positions

    def _where(self) -> dict[str, Any]:
        where = {name: getattr(self, name) for name in ("queries", "keys", "heads", "phase")}
        return {name: value for name, value in where.items() if value is not None}

    def _sites(self, n_layers: int) -> list[str]:
        """A site for each layer, so that a recurrent layer is refused and not passed over."""
        return [f"{layer}:scores" for layer in layers_in(self.site, n_layers)]

    def _regions(self) -> list[Region]:
        return super()._regions() + ([] if isinstance(self.keys, list) else [self.keys])

    @property
    def _reads_prompts(self) -> bool:
        return True

    def _bound(self, text: Text) -> Edit:
        own, length = super()._bound(text), len(text.prompt)
        assert isinstance(own, Knockout)
        if not isinstance(self.keys, list):
            keys = regions.find(self.keys, text)
        else:
            # As in range(1, 1000): a generation may end before its keys do.
            end = NEVER if text.max_tokens and min(self.keys) < text.end else text.end
            if lacking := [at for at in self.keys if not -length <= at < end]:
                raise EmberError(f"there is no key {lacking[0]} in a prompt of {length} token(s)")
            keys = Found(np.unique([at + length if at < 0 else at for at in self.keys]))
        if own._last_position(length) < keys.first_from(0):
            raise EmberError(
                "its queries all come before its keys, and no token sees a later one. The queries "
                "are the tokens that attend, and the keys those that are attended to"
            )
        if not self._has_absolute_keys:
            own = copy.copy(own)
            own._keys = keys
        return own

    def _last_position(self, length: int) -> int:
        if self.positions is None:
            return length - 1 if self.phase == "prefill" else NEVER
        if isinstance(self.positions, list):
            return max(at + length if at < 0 else at for at in self.positions)
        listed, later, _ = self._in_region
        return later[-1] if later else int(listed[-1])

    def _mark(self) -> Json:
        if self._has_absolute_keys or self._keys is None:
            return super()._mark()
        return super()._mark() | {"found": [self._keys.listed.tolist(), self._keys.later.start]}

    def _first_position(self, number: int, length: int) -> int:
        first_key = self._keys.first_from(0) if self._keys else 0
        return max(super()._first_position(number, length), first_key)

    def _alike_until(self, number: int, length: int) -> int:
        limit = super()._alike_until(number, length)
        return limit if self._has_absolute_keys else min(limit, self._first_position(0, length))

    def _listed_rows(self, event: Event) -> NDArray[np.intp]:
        """The rows with the edit's phase and positions that see one of its keys."""
        rows, keys = super()._listed_rows(event), self._known(self._keys, "keys")
        keys.see(event.positions, event.tokens)
        first = keys.first_from(0) if keys.part is None else keys.below(NEVER).min(initial=NEVER)
        return rows[np.flatnonzero(event.positions[rows] >= first)]

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        [heads, _] = self._axes(values.shape[1:])
        if len(rows := self._rows(event)):
            keys = self._known(self._keys, "keys").below(values.shape[-1])
            chosen = np.arange(values.shape[1]) if heads is None else np.array(heads)
            values[rows[:, None, None], chosen[:, None], keys] = -np.inf
        return rows
