"""The experiment's side of a job: work that is cut into many calls of the model."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, brief
from ember.experiments.edit_list import Edits
from ember.experiments.lineup import AnyExperiment, Lineup, TokenLists, experiments_in
from ember.experiments.parts import Part, Place
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.experiments.where import Old
from ember.formats.json_files import Json
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.readings import is_first_reading
from ember.text.roles import Role


class _Model(Protocol):
    @property
    def _plan(self) -> Plan: ...

    def expand_sites(self, names: Iterable[str]) -> list[Site]: ...


class Job:
    """Lets an experiment see all the batches of a job as one call.

    The research jobs do this themselves. For a job that you cut into batches by hand, call `begin`
    with all the prompts. Run each batch with `experiment=job.part(numbers)`, and then hand that
    part's `firings` to `add`. Last, call `finish`. A `PerPrompt` then counts through all the
    prompts, and an edit is reported as unfired only if it fired in no batch.

    Args:
        model: The model that will run the batches.
        experiment: An experiment, an edit, a list of those, or None.
    """

    Part: TypeAlias = Part

    def __init__(self, model: _Model, experiment: AnyExperiment) -> None:
        given = list(experiments_in(experiment))
        self._experiments = [each for each in given if isinstance(each, Experiment)]
        if len(self._experiments) < len(given):
            raise EmberError("a job's experiment cannot be a part of another job")
        self._lineup = Lineup(self._experiments, model._plan, model.expand_sites)
        self._prompt_lengths: list[int] = []

    def __repr__(self) -> str:
        return f"<Job of {brief(self._experiments)}>"

    @property
    def sites(self) -> frozenset[Site]:
        """The sites at which the experiment reads or changes values."""
        return self._lineup.sites

    @property
    def edited_sites(self) -> frozenset[Site]:
        """The sites at which the experiment may change values."""
        return self._lineup.edited_sites

    @property
    def has_user_code(self) -> bool:
        """Whether it has a hook, a class or a subclass of yours, which no description pins down."""
        return self._lineup.has_user_code

    @property
    def roles(self) -> list[Role]:
        """The roles that its edits are for."""
        return self._lineup.roles

    @property
    def observers(self) -> list[Experiment]:
        """The experiments that gather values: those that only observe, or report at the end."""
        silent = Experiment.on_generation_complete, Edits.on_generation_complete
        return [
            each
            for each in self._experiments
            if each.observation_only or type(each).on_generation_complete not in silent
        ]

    def require_every_batch_here(self, reason: str) -> None:
        """Raise if there are `observers`, since they would miss batches.

        Args:
            reason: Why some batches will not run in this process, such as "scheduler=".
        """
        if observers := self.observers:
            raise EmberError(
                f"with {reason}, {observers[0]!r} would not see every batch, and what it gathers "
                "would be incomplete: run the whole job in this process, or leave the observer out"
            )

    def was_read_alike(self, prompts: TokenLists, answers: TokenLists | None = None) -> bool:
        """Whether values that ember 0.5.0 stored for this experiment are sure to be today's.

        Args:
            prompts: The token ids of each.
            answers: For each prompt, the ids that are read after it.
        """
        return self._lineup.was_read_alike(prompts, answers)

    @property
    def firings(self) -> list[int]:
        """How often each edit has fired, in the parts that were added."""
        return self._lineup.firings

    def describe(self) -> Json | None:
        """The experiment as a manifest records it, or None if there is none."""
        return self._lineup.describe() if self._lineup else None

    def begin(
        self,
        prompts: Iterable[Sequence[int]],
        answers: TokenLists | None = None,
        max_tokens: int | None = None,
        samples: int = 1,
    ) -> None:
        """Show the experiment all the job's prompts, and refuse edits of positions that they lack.

        Args:
            prompts: The token ids of each. They are read only if there is an experiment.
            answers: For each prompt, the ids that will be read after it.
            max_tokens: If the batches generate, the most tokens for a prompt. If they score, 0.
            samples: Each prompt is listed so many times in a row, as in `complete_batch`.
        """
        if self._lineup:
            self._lineup.begin(listed := list(prompts), answers, max_tokens, samples)
            self._prompt_lengths = list(map(len, listed))

    def part(
        self,
        numbers: Sequence[int],
        starts: Sequence[int] | None = None,
        has_bos: Sequence[bool] | None = None,
    ) -> Part:
        """The experiment for one batch.

        Args:
            numbers: For each item of the batch, its index among the prompts given to `begin`.
            starts: If the items are windows of their prompts, the position at which each starts.
                The experiment then sees positions in the whole prompts.
            has_bos: For each window, whether its prompt's BOS stands in the place of its first
                token. That row has position 0.

        Returns:
            An object to pass as `experiment=`, which can be pickled. After the call, its `firings`
            say how often each edit fired.
        """
        places = list(map(self._lineup.place, numbers))
        if starts is not None and self._lineup and not is_first_reading():
            if any(starts):
                self._lineup.require_windows()
            windows = zip(places, starts, has_bos or [False] * len(places), strict=True)
            places = [
                Place(number, repeat, start, bos, self._prompt_lengths[number])
                for (number, repeat, *_), start, bos in windows
            ]
        return Part(self._lineup.experiments, places)  # Their edits are fitted to the prompts.

    def first_position(self, number: int, length: int) -> int:
        """The first position that the experiment may change in a prompt that `begin` was given.

        Args:
            number: The prompt's index.
            length: Its number of tokens.
        """
        return self._lineup.first_position(number, length, self.sites)

    def add(self, firings: Iterable[int]) -> None:
        """Add one batch's counts to the job's.

        Args:
            firings: The `firings` of a part that has run.
        """
        self._lineup.add_firings(firings)

    def finish(self, n_tokens: int) -> None:
        """Tell the experiment that the job has ended, and warn of edits that never fired.

        Args:
            n_tokens: How many prompt tokens were read in all.
        """
        self._lineup.finish(Outcome(n_tokens, 0, 0))

    def pull_back(
        self, event: Event, directions: NDArray[Any], values: NDArray[Any] | None = None
    ) -> bool:
        """Carry directions back through the edits at a site, as a gradient would be carried.

        Args:
            event: The site, and the position and prompt of each row.
            directions: [rows, ...], which read the site after its edits. They are changed in place
                to read it before the edits.
            values: The site's values before the edits, which `Cap` and an `Add` with `relative`
                need. The length that such an `Add` scales by counts as a constant.

        Returns:
            Whether that was possible. If a user's own experiment may change the site, it is not,
            and `directions` is left undefined.
        """
        if not self._lineup.is_nonlinear_at(event.site):
            return self._lineup.pull_back(event, directions, None)
        if values is None:
            raise EmberError(f"the edits at {event.site} are not linear: give the site's values")
        return self._lineup.pull_back(event, directions, Old(values.astype(np.float32), True))
