"""The edit that copies values from another run, where no axis needs to be guessed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, Unpack, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.experiments.edits import Edit, Floats, Where
from ember.experiments.protocol import Event
from ember.formats.json_files import Json, array_from_json, array_to_json
from ember.plan.sites import LOGIT_STAGES, Site


@runtime_checkable
class Captured(Protocol):
    """An `ember.Run`."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def captures(self) -> Mapping[Site, Floats]: ...


@dataclass(frozen=True)
class _Stored:
    tokens: Sequence[int]
    captures: Mapping[Site, Floats]


class Patch(Edit):
    """Sets the chosen positions, heads and neurons to what they were in `run`, which captured them.

    A list of runs has one for each prompt. Tokens generated past a run's end are left alone.
    """

    kind = "patch"

    def __init__(
        self, site: str, run: Captured | Iterable[Captured], **where: Unpack[Where]
    ) -> None:
        super().__init__(site, **where)
        self._per_prompt = isinstance(run, list | tuple)
        runs: list[Any] = list(run) if isinstance(run, list | tuple) else [run]
        if not runs or not all(isinstance(each, Captured) for each in runs):
            raise EmberError(
                f"{self!r} needs a result of model.run, or a list of one for each prompt"
            )
        self._runs = [
            _Stored(
                list(map(int, each.tokens)),
                {at: np.array(values) for at, values in each.captures.items() if self._is_at(at)},
            )
            for each in runs
        ]
        if not all(each.captures for each in self._runs):
            raise EmberError(
                f"{self!r} needs a run that was made with capture=[{str(self.site)!r}]"
            )

    def _operand(self) -> Json:
        runs = [
            {
                "tokens": run.tokens,
                "captures": {at: array_to_json(x) for at, x in run.captures.items()},
            }
            for run in self._runs
        ]
        return {"run": runs if self._per_prompt else runs[0]}

    @classmethod
    def _rebuilt(cls, site: str, run: Json | list[Json], **where: Unpack[Where]) -> Self:
        def stored(each: Json) -> _Stored:
            captures = {Site(at): array_from_json(x) for at, x in each["captures"].items()}
            return _Stored(each["tokens"], captures)

        return cls(site, list(map(stored, run)) if isinstance(run, list) else stored(run), **where)

    def _check_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        if self._per_prompt and len(prompts) != len(self._runs):
            raise EmberError(
                f"{self!r} has {len(self._runs)} runs, but {len(prompts)} prompt(s) came"
            )

    def _sources(self, event: Event) -> dict[int, Floats]:
        """For each row of the event that is patched, the run's row."""
        found = {}
        for row in self._rows(event).tolist():
            position, number = int(event.positions[row]), event.sequences[row] * self._per_prompt
            if number >= len(self._runs) or event.site not in self._runs[number].captures:
                raise EmberError(f"{self!r} has no capture of {event.site} for prompt {number}")
            tokens, values = self._runs[number].tokens, self._runs[number].captures[event.site]
            # A site after the last layer may have been computed for the last position alone.
            first = len(tokens) - len(values) if event.site.stage in LOGIT_STAGES else 0
            if first <= position < first + len(values):
                found[row] = values[position - first]
            elif event.phase == "prefill" or self.positions is not None:
                raise EmberError(
                    f"{self!r} has values for positions {first} to {first + len(values) - 1}, "
                    f"but not {position}"
                )
        return found

    def _apply(self, event: Event, values: Floats) -> NDArray[np.intp]:
        sources, patched = self._sources(event), np.zeros_like(values)
        for row, source in sources.items():
            if event.site.stage == "pattern" and len(source) == values.shape[1]:
                n_keys = min(source.shape[-1], values.shape[-1])  # Each pass has its own number.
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
        values[index] = patched[index]
        return rows

    def _let_through(self, event: Event, values: NDArray[Any]) -> None:
        values[self._index(np.array(list(self._sources(event)), np.intp), values.shape[1:])] = 0
