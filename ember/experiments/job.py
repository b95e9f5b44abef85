"""One use of an experiment that is spread over many calls of the model, or many processes."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from ember.errors import EmberError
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

    Call `begin` with all the prompts. Run each batch with `experiment=job.part(numbers)`, where
    `numbers` are the batch's places among those prompts, and hand the part's `firings` to `add`.
    Then call `finish`. A part can be pickled.
    """

    Part: TypeAlias = Part

    def __init__(self, model: _Model, experiment: AnyExperiment) -> None:
        given = list(experiments_in(experiment))
        self._experiments = [each for each in given if isinstance(each, Experiment)]
        if len(self._experiments) < len(given):
            raise EmberError("a job's experiment cannot be a part of another job")
        self._lineup = Lineup(self._experiments, model.info, model.expand_sites)

    @property
    def sites(self) -> frozenset[Site]:
        """Where the experiment stops."""
        return self._lineup.sites

    @property
    def edited_sites(self) -> frozenset[Site]:
        """Where it may change values."""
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
        """`prompts` are token ids. They are read only if there is an experiment."""
        if self._lineup:
            self._lineup.begin(list(prompts))

    def part(self, numbers: Sequence[int]) -> Part:
        return Part(self._experiments, numbers)

    def add(self, firings: Iterable[int]) -> None:
        self._lineup.add_firings(firings)

    def finish(self, n_tokens: int) -> None:
        """Tells the experiment that `n_tokens` were read, and warns of edits that never fired."""
        self._lineup.finish(Outcome(n_tokens, 0, 0))

    def pull_back(self, event: Event, directions: NDArray[Any]) -> bool:
        """Change directions that read a site after its edits to those that read it before them.

        Returns False, leaving `directions` undefined, unless all edits there are built in.
        """
        return self._lineup.pull_back(event, directions)
