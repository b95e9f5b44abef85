"""The hook protocol: what an experiment is, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ember.plan.plan import ModelInfo
from ember.plan.sites import Site

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Event:
    """Where a hook is. Each array has an entry for each row of the values.

    Positions are absolute. A sequence is a prompt's index in a batch, or as a `Batch` gave it.
    `tokens` are the rows' ids, which are 0 inside an encoder. `prompt_lengths` says where each
    row's prompt ends, and is None where ember cannot know that.
    """

    site: Site
    phase: Phase
    positions: NDArray[np.int32]
    sequences: NDArray[np.int32]
    tokens: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    prompt_lengths: NDArray[np.int32] | None = None


def each_sequence(event: Event) -> Iterator[tuple[int, slice, Event]]:
    """Each sequence's number, its rows, and an event for those rows alone."""
    cuts = [0, *(np.flatnonzero(np.diff(event.sequences)) + 1).tolist(), len(event.sequences)]
    for rows in starmap(slice, pairwise(cuts)):
        lengths = None if event.prompt_lengths is None else event.prompt_lengths[rows]
        arrays = event.positions[rows], event.sequences[rows], event.tokens[rows], lengths
        yield int(event.sequences[rows.start]), rows, Event(event.site, event.phase, *arrays)


@dataclass(frozen=True)
class Outcome:
    """How much a finished call did."""

    prompt_token_count: int
    generated_token_count: int
    decode_evaluations: int


class Experiment(ABC):
    """Reads or changes values during one call. Nothing stays attached to the model afterwards.

    An exception from any method ends the call and leaves the cache as it was.
    """

    name: str = "experiment"
    #: If true, `values` is read-only and the run has the bits of a run without the experiment.
    observation_only: bool = False

    @abstractmethod
    def sites(self, model: ModelInfo) -> Iterable[str]:
        """Where to stop, such as `["4:after_mlp", "*:heads"]`. Asked once in each call."""

    @abstractmethod
    def on_site(self, event: Event, values: NDArray[np.float32]) -> None:
        """Read `values`, or change them in place. The array is yours to keep."""

    def parameters(self) -> dict[str, object]:
        """The settings that a manifest should record, as values that JSON can hold."""
        return {}

    def earliest_position(self, prompt: int) -> int:
        """For a variant in a sweep, the first position of a prompt that it needs to be shown.

        Its events may then lack earlier rows, which the sweep need not compute. It must be one
        that would leave those rows as they are. They still come if something else changed them.
        """
        return 0

    def on_model_loaded(self, model: ModelInfo) -> None:  # noqa: B027
        """Called first in each call."""

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:  # noqa: B027
        """Called before new sequences are read, with the token ids of each."""

    def on_generation_complete(self, outcome: Outcome) -> None:  # noqa: B027
        """Called when a call of the model has finished. `Context.decode` cannot know of an end."""
