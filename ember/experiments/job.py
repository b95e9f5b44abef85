"""One use of an experiment that is spread over many calls of the model, or many processes."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from ember.errors import EmberError, brief
from ember.experiments.lineup import AnyExperiment, Lineup, Part, experiments_in
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.formats.json_files import Json
from ember.plan.plan import ModelInfo
from ember.plan.sites import Site


class _Model(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def expand_sites(self, names: Iterable[str]) -> list[Site]: ...


class Job:
    """Lets an experiment see many batches as one call, as it does in sweeps and extraction.

    Call `begin` with all the prompts. Run each batch with `experiment=job.part(numbers)`, and then
    hand that part's `firings` to `add`. Last, call `finish`. A `PerPrompt` then counts through all
    the prompts, and an edit is reported as unfired only if it fired in no batch.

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
        self._lineup = Lineup(self._experiments, model.info, model.expand_sites)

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
    def is_identified(self) -> bool:
        """False if some experiment has no parameters, so that `describe` cannot tell it apart."""
        return self._lineup.is_identified

    @property
    def firings(self) -> list[int]:
        """How often each edit has fired, in the parts that were added."""
        return self._lineup.firings

    def describe(self) -> Json | None:
        """The experiment as a manifest records it, or None if there is none."""
        return self._lineup.describe() if self._lineup else None

    def begin(self, prompts: Iterable[Sequence[int]]) -> None:
        """Show the experiment all the job's prompts.

        Args:
            prompts: The token ids of each. They are read only if there is an experiment.
        """
        if self._lineup:
            self._lineup.begin(list(prompts))

    def part(self, numbers: Sequence[int]) -> Part:
        """The experiment for one batch.

        Args:
            numbers: For each prompt of the batch, its index among the prompts given to `begin`.

        Returns:
            An object to pass as `experiment=`, which can be pickled. After the call, its `firings`
            say how often each edit fired.
        """
        return Part(self._experiments, numbers)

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

    def pull_back(self, event: Event, directions: NDArray[Any]) -> bool:
        """Carry directions back through the edits at a site, as a gradient would be carried.

        Args:
            event: The site, and the position and prompt of each row.
            directions: [rows, ...], which read the site after its edits. They are changed in place
                to read it before the edits.

        Returns:
            Whether that was possible. If a user's own experiment may change the site, it is not,
            and `directions` is left undefined.
        """
        return self._lineup.pull_back(event, directions)
