"""The edit that copies values from another run, where no axis needs to be guessed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, Unpack, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.experiments.edits import BY_KEY, Edit, Where
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.protocol import Event
from ember.formats.json_files import Json, array_from_json, array_to_json
from ember.plan.sites import LOGIT_STAGES, Site
from ember.plan.values import Floats


@runtime_checkable
class Captured(Protocol):
    """What `Patch` needs of an `ember.Run`, which this package cannot import."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def captures(self) -> Mapping[Site, Floats]: ...

    @property
    def captured_positions(self) -> Sequence[int] | None: ...


class _Stored(NamedTuple):
    tokens: Sequence[int]
    captures: Mapping[Site, Floats]
    captured_positions: Sequence[int] | None


class Patch(Edit):
    """Sets the chosen values to what they were in another run, as in activation patching.

    Tokens that are generated past the end of that run are left alone.

    Args:
        site: A site such as "9:heads", or a pattern such as "2-5:after_mlp".
        run: A result of `model.run` that captured the site, or a list with one for each prompt.
        **where: `heads`, `neurons`, `positions` and `phase`. See `Where`. A negative position
            counts from the end of the prompt, and in `run` from the end of that run's prompt.
    """

    kind = "patch"
    _keeps_old = "none"
    _by_position = _tells_keys_apart = True

    def __new__(cls, site: Any = None, run: Any = None, **where: Any) -> Any:
        is_list = isinstance(run, list | tuple) and not isinstance(run, Captured)
        return super().__new__(cls, site, PerPrompt(run) if is_list else run, **where)

    def __init__(
        self,
        site: str,
        run: Captured | Iterable[Captured] | PerPrompt[Captured],
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, **where)
        if not isinstance(run, Captured):
            raise EmberError(
                f"{self!r} needs a result of model.run, or a list of one for each prompt"
            )
        captures = {at: np.array(values) for at, values in run.captures.items() if self._may_be(at)}
        if not captures:
            raise EmberError(
                f"{self!r} needs a run that was made with capture=[{str(self.site)!r}]"
            )
        self._run = _Stored(list(map(int, run.tokens)), captures, run.captured_positions)

    def _shown_operands(self) -> list[str]:
        return [f"<run of {len(self._run.tokens)} token(s)>"] if hasattr(self, "_run") else []

    def _may_be(self, site: Site) -> bool:
        """Whether the edit could act at a site. Without a model, layer -1 could be any layer."""
        return site.stage == self.site.stage if "-" in self.site else self._is_at(site, None)

    def _operand(self) -> Json:
        captures = {at: array_to_json(values) for at, values in self._run.captures.items()}
        return {"run": self._run._asdict() | {"captures": captures}}

    @classmethod
    def _rebuilt(cls, site: str, run: Json, **where: Unpack[Where]) -> Self:
        captures = {Site(at): array_from_json(values) for at, values in run["captures"].items()}
        return cls(site, _Stored(run["tokens"], captures, run.get("captured_positions")), **where)

    def _sources(self, event: Event) -> dict[int, Floats]:
        """For each row of the event that is patched, the run's row."""
        if not len(rows := super()._rows(event)):
            return {}
        if event.site not in self._run.captures:
            raise EmberError(f"{self!r} has no capture of {event.site}")
        values, length = self._run.captures[event.site], len(self._run.tokens)
        # A site after the last layer may have been computed for the last position alone.
        first = length - len(values) if event.site.stage in LOGIT_STAGES else 0
        held = self._run.captured_positions or range(first, first + len(values))
        found = {}
        for row, listed in zip(rows.tolist(), self._as_listed(event)[rows].tolist(), strict=True):
            if (position := listed + length if listed < 0 else listed) in held:
                found[row] = values[held.index(position)]
                if event.site.stage in BY_KEY and position != event.positions[row]:
                    self._refuse(
                        f"would put the row of position {position} at {event.positions[row]}, "
                        "which sees other keys: use prompts of one length"
                    )
            elif event.phase == "prefill" or self.positions is not None:
                has = f"{held[0]} to {held[-1]}" if isinstance(held, range) else held
                raise EmberError(f"{self!r} has values for positions {has}, but not {listed}")
        return found

    def _rows(self, event: Event) -> NDArray[np.intp]:
        return np.array(list(self._sources(event)), np.intp)

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        sources, patched = self._sources(event), np.zeros_like(values)
        for row, source in sources.items():
            if event.site.stage in BY_KEY and len(source) == values.shape[1]:
                n_keys = min(source.shape[-1], values.shape[-1])  # Each pass has its own number.
                patched[row] = -np.inf if event.site.stage == "scores" else 0
                patched[row, :, :n_keys] = source[:, :n_keys]
            elif source.shape == values.shape[1:]:
                patched[row] = source
            else:
                raise EmberError(
                    f"{self!r} has rows of shape {source.shape}, but this model's are "
                    f"{values.shape[1:]}"
                )
        rows = np.array(list(sources), np.intp)
        index = self._index(rows, values.shape[1:])
        if np.isnan(new := patched[index]).any():
            self._refuse(f"would copy NaN from its run, at {event.site}")
        values[index] = new
        return rows
