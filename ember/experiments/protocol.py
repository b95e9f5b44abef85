"""The hook protocol: what an experiment is, and what it is told."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from ember.errors import brief
from ember.plan.plan import ModelInfo
from ember.plan.sites import Site
from ember.readings import is_first_reading

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Event:
    """Tells a hook where the pass has stopped, and what each row of the values is.

    A row is one token of one prompt. A batch brings the rows of several prompts in one event.

    Attributes:
        site: The site, such as "4:after_mlp".
        phase: "prefill" for a prompt's rows, and "decode" for those after it, whether they are
            generated or given as an answer.
        positions: [rows], each row's position in its own sequence, counted from 0.
        sequences: [rows], each row's prompt: its index in the batch, or its number in a `Batch`.
        tokens: [rows], each row's token id. Inside an image or audio encoder, all are 0.
        prompt_lengths: [rows], the length of each row's prompt. None where ember cannot know it, as
            in a context that is fed in pieces.
        repeats: For `Noise`, how many earlier prompts are exactly like each row's. None means 0.
    """

    site: Site
    phase: Phase
    positions: NDArray[np.int32]
    sequences: NDArray[np.int32]
    tokens: NDArray[np.int32]
    prompt_lengths: NDArray[np.int32] | None = None
    repeats: NDArray[np.int32] | None = None

    def __repr__(self) -> str:
        positions, sequences = np.ravel(self.positions), np.unique(self.sequences)
        return (
            f"<ember.Event {self.phase} at {self.site}, {len(positions)} row(s): "
            f"positions {brief(positions.tolist())} of sequences {brief(sequences.tolist())}>"
        )


def of_rows(event: Event, rows: slice | NDArray[np.intp], phase: Phase) -> Event:
    arrays = event.positions, event.sequences, event.tokens, event.prompt_lengths, event.repeats
    own: list[Any] = [None if each is None else each[rows] for each in arrays]
    return Event(event.site, phase, *own)


def sequences_in(numbers: NDArray[np.int32]) -> Iterator[tuple[int, slice]]:
    """Each sequence's number and its rows, given the sequence of each row."""
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return ((int(numbers[rows.start]), rows) for rows in starmap(slice, pairwise(cuts)))


def each_sequence(event: Event) -> Iterator[tuple[int, slice, Event]]:
    """Each sequence's number, its rows, and an event for those rows alone."""
    for number, rows in sequences_in(event.sequences):
        yield number, rows, of_rows(event, rows, event.phase)


def as_generated(event: Event, by_step: bool) -> list[tuple[NDArray[np.intp], Event]]:
    """The events, with their rows, in which generation would show a pass that reads answers.

    The prompts' rows come first. The answers' rows follow as decode: a token of each at a time if
    `by_step`, and otherwise all together. The list is empty if there is no answer's row.
    """
    if event.phase == "decode" or event.prompt_lengths is None or event.site.encoder:
        return []
    in_answer = event.positions >= event.prompt_lengths
    if not in_answer.any() or is_first_reading():
        return []
    steps = in_answer * (event.positions - event.prompt_lengths + 1) if by_step else in_answer
    each = ((step, np.flatnonzero(steps == step)) for step in sorted(set(steps.tolist())))
    return [(rows, of_rows(event, rows, "decode" if step else "prefill")) for step, rows in each]


@dataclass(frozen=True)
class Outcome:
    """How much a finished call did. `Experiment.on_generation_complete` receives it.

    Attributes:
        prompt_token_count: The tokens in all the call's prompts.
        generated_token_count: The tokens that were generated, over all prompts.
        decode_evaluations: The decode steps. One step serves every running prompt of a batch.
    """

    prompt_token_count: int
    generated_token_count: int
    decode_evaluations: int


class Experiment(ABC):
    """The base class for code that reads or changes values during one call of a model.

    Define `sites` and `on_site`, and pass an instance as `experiment=`. For a single function,
    `ember.hook` is shorter. Nothing stays attached to the model after the call. An exception from
    any method ends the call and leaves the cache as it was.

    Attributes:
        name: What manifests, traces and messages call the experiment.
        observation_only: If true, `values` is read-only, and the run has the same bits as one
            without the experiment.
        any_order: Set it if `on_site` treats each row by its sequence and position alone, whatever
            the phase and the other rows. ember may then bring the rows in any grouping, which makes
            sweeps and scores faster.
    """

    name: str = "experiment"
    observation_only: bool = False
    any_order: bool = False
    #: Whether it is one that a job of ember's made, and so runs no code of a user's.
    _is_embers: ClassVar[bool] = False

    def __repr__(self) -> str:
        role = "observes" if self.observation_only else "may change values"
        return f"<{type(self).__name__} {brief(self.name)}, which {role}>"

    @abstractmethod
    def sites(self, model: ModelInfo) -> Iterable[str]:
        """Say where the pass should stop. Asked once in each call.

        Args:
            model: The model's sizes, such as `n_layers`.

        Returns:
            Site names or patterns, such as `["4:after_mlp", "*:heads"]`.
        """

    @abstractmethod
    def on_site(self, event: Event, values: NDArray[np.float32]) -> None:
        """Read the values at one of the sites, or change them in place.

        Args:
            event: The site, and each row's position and prompt.
            values: float32 [rows, ...], where a row has the shape `model.site_shape(site)`. The
                array is yours to keep. To change it, write `values[...] = new`: returning another
                array is an error.
        """

    def parameters(self) -> dict[str, object]:
        """The settings that a manifest should record.

        Returns:
            A dict of values that JSON can hold. By default it is empty.
        """
        return {}

    def earliest_position(self, prompt: int) -> int:
        """Let a sweep skip a prompt's first rows when this experiment is one of its variants.

        Override it only if `on_site` would leave the earlier rows as they are. Events may then lack
        those rows. They still come if something else has changed them.

        Args:
            prompt: The prompt's index in the sweep.

        Returns:
            The first position that the experiment needs to see. By default, 0.
        """
        return 0

    def on_model_loaded(self, model: ModelInfo) -> None:  # noqa: B027
        """Called first in each call, before `sites`.

        Args:
            model: The model's sizes.
        """

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:  # noqa: B027
        """Called before new prompts are read.

        Args:
            prompts: The token ids of each prompt, without any answer.
        """

    def on_generation_complete(self, outcome: Outcome) -> None:  # noqa: B027
        """Called when a call of the model has finished, whether or not it generated text.

        `Context.decode` never calls it, since it cannot know whether more tokens will follow.

        Args:
            outcome: How many tokens were read and generated.
        """
