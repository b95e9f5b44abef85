"""Where each sequence of a call belongs in a larger job: which prompt it is, and which window."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ember.errors import brief
from ember.experiments.protocol import Event, Experiment


class Place(NamedTuple):
    """What experiments are told of one sequence of a call."""

    number: int
    #: How many earlier prompts of the job are exactly like this one.
    repeat: int = 0
    #: For a window, the position of its first row in the whole text.
    start: int = 0
    #: Whether a window's first row is the text's BOS, which keeps position 0.
    has_bos: bool = False
    #: For a window, the length of the whole prompt. Otherwise 0.
    prompt_length: int = 0


class Places(list[Place]):
    """A place for each sequence of a call. The list must not change."""

    def __init__(self, places: Iterable[Place]) -> None:
        super().__init__(places)
        self._table = np.array(self, np.int32)
        self._are_windows = any(place.prompt_length for place in self)

    def shown(self, event: Event) -> Event:
        """The event with the job's numbers for its prompts, and positions in the whole texts."""
        numbers, repeats, starts, has_bos, lengths = self._table[event.sequences].T
        if event.site.encoder or not self._are_windows:
            return replace(event, sequences=numbers, repeats=repeats)
        positions = event.positions + np.where(has_bos & (event.positions == 0), 0, starts)
        return Event(event.site, event.phase, positions, numbers, event.tokens, lengths, repeats)


@dataclass(frozen=True, eq=False)
class Part:
    """A job's experiment, for a call with some of the job's prompts. Made by `Job.part`."""

    experiments: list[Experiment]
    places: Sequence[Place]
    _counts: list[list[int]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Job.Part of {brief(self.experiments)}, for prompts {brief(self.numbers)}>"

    @property
    def numbers(self) -> list[int]:
        """For each prompt of the call, its number in the job."""
        return [place.number for place in self.places]

    def part(self, indices: Iterable[int]) -> Part:
        """The experiment for a call with only those of this part's prompts at `indices`."""
        return Part(self.experiments, [self.places[index] for index in indices])

    @property
    def firings(self) -> list[int]:
        """How often each edit fired in the last call that had this part."""
        return [count for counts in self._counts for count in counts]
