"""The hook protocol: what an experiment is, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops import ModelInfo
from ember.plan.sites import Site

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Event:
    """Where a hook is. `positions` and `sequences` have an entry for each row of the values.

    Positions are absolute. A sequence is a prompt's index in a batch, or as a `Batch` gave it.
    """

    site: Site
    phase: Phase
    positions: NDArray[np.int32]
    sequences: NDArray[np.int32]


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

    def _for_call(self) -> Self:
        """The object that one call of the model talks to."""
        return self

    def parameters(self) -> dict[str, object]:
        """The settings that a manifest should record, as values that JSON can hold."""
        return {}

    def on_model_loaded(self, model: ModelInfo) -> None:  # noqa: B027
        """Called first in each call."""

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:  # noqa: B027
        """Called before new sequences are read, with the token ids of each."""

    def on_generation_complete(self, outcome: Outcome) -> None:  # noqa: B027
        """Called when a call of the model has finished. `Context.decode` cannot know of an end."""
