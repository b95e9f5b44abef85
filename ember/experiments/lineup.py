"""Whatever a caller gave as `experiment=`, as the one thing that the runtime talks to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, brief
from ember.experiments.actors import Actor, StepReader, actor_for, rebuild
from ember.experiments.edit_list import Edits
from ember.experiments.edits import NEVER, Edit
from ember.experiments.protocol import Event, Experiment, Outcome, each_sequence
from ember.formats.json_files import Json
from ember.plan.plan import ModelInfo
from ember.plan.sites import Site
from ember.plan.values import Floats

_COMBINED = "combined"


@dataclass(frozen=True, eq=False)
class Part:
    """A job's experiment, for a call with some of the job's prompts. Made by `Job.part`."""

    experiments: list[Experiment]
    #: For each prompt of the call, its number in the job.
    numbers: Sequence[int]
    _counts: list[list[int]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Job.Part of {brief(self.experiments)}, for prompts {brief(list(self.numbers))}>"

    def part(self, indices: Iterable[int]) -> Part:
        """The experiment for a call with only those of this part's prompts at `indices`."""
        return Part(self.experiments, [self.numbers[index] for index in indices])

    @property
    def firings(self) -> list[int]:
        """How often each edit fired in the last call that had this part."""
        return [count for counts in self._counts for count in counts]


AnyExperiment: TypeAlias = "Experiment | Edit | Part | Sequence[AnyExperiment] | None"
"""What `experiment=` takes: an edit, an `Experiment`, a hook, a list of those, or None.

The items of a list act in order, as one experiment.
"""

ExpandSites = Callable[[Iterable[str]], list[Site]]


def _flattened(given: object) -> Iterator[Experiment | Edit | Part]:
    if isinstance(given, Experiment | Edit | Part):
        yield given
    elif isinstance(given, list | tuple):
        for item in given:
            yield from _flattened(item)
    elif given is not None:
        is_function = callable(given) and not isinstance(given, type)
        advice = (
            ": give a function its sites with ember.hook(site, function)" if is_function else ""
        )
        raise EmberError(
            "an experiment must be an edit, an ember.hook, an instance of an ember.Experiment "
            f"subclass, or a list of such, not {given!r:.200}{advice}"
        )


def experiments_in(given: object) -> Iterator[Experiment | Part]:
    """Flatten what was given as `experiment=`. Edits that follow each other become one `Edits`."""
    for are_edits, items in groupby(_flattened(given), lambda item: isinstance(item, Edit)):
        run: list[Any] = list(items)
        yield from [Edits(run)] if are_edits else run


class _Member(NamedTuple):
    """One experiment of a lineup, with its sites."""

    actor: Actor
    sites: frozenset[Site]
    #: None, unless it came in a `Part`. Then this has each prompt's number in the job, and it is
    #: the job that tells the experiment of the beginning and the end.
    numbers: NDArray[np.int32] | None

    def shown(self, event: Event) -> Event:
        """The event as the experiment should see it, with the job's numbers for its prompts."""
        if self.numbers is None:
            return event
        return replace(event, sequences=self.numbers[event.sequences])

    def number(self, prompt: int) -> int:
        return prompt if self.numbers is None else int(self.numbers[prompt])


class Lineup:
    """The experiments of one call, in order. Building one checks every site's name."""

    def __init__(self, given: object, info: ModelInfo, expand_sites: ExpandSites) -> None:
        self._members: list[_Member] = []
        for item in experiments_in(given):
            numbers = np.array(item.numbers, np.int32) if isinstance(item, Part) else None
            actors = list(map(actor_for, item.experiments if isinstance(item, Part) else [item]))
            for actor in actors:
                actor.experiment.on_model_loaded(info)
                sites = expand_sites(actor.experiment.sites(info))
                self._members.append(_Member(actor, frozenset(sites), numbers))
            if isinstance(item, Part):
                item._counts[:] = [actor.begin_part() for actor in actors]
        self._actors = [member.actor for member in self._members]
        self.sites = frozenset[Site]().union(*(member.sites for member in self._members))
        self._expand_sites = expand_sites
        #: The number of events at which some member could have changed the values.
        self.interventions = 0
        #: If set, an event with several prompts is shown to the members a prompt at a time.
        self.keeps_prompts_apart = False

    def __bool__(self) -> bool:
        return bool(self._members)

    @property
    def experiments(self) -> list[Experiment]:
        return [actor.experiment for actor in self._actors]

    @property
    def name(self) -> str | None:
        names = [str(each.name) for each in self.experiments]
        return _COMBINED if len(names) > 1 else next(iter(names), None)

    @property
    def edited_sites(self) -> frozenset[Site]:
        editors = (m.sites for m in self._members if not m.actor.experiment.observation_only)
        return frozenset[Site]().union(*editors)

    @property
    def row_wise(self) -> bool:
        return all(actor.row_wise for actor in self._actors)

    @property
    def is_identified(self) -> bool:
        return all(actor.is_identified for actor in self._actors)

    # The call's course

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        for member in self._members:
            if member.numbers is None:
                member.actor.begin([tuple(prompt) for prompt in prompts])

    def act(
        self, event: Event, values: Floats, *, counted: bool = True, skip_last: bool = False
    ) -> bool:
        """Show `values` to each member at the event's site. Returns whether they may have changed.

        While prompts share rows, built-in edits cannot count their firings here: `counted` is then
        False, and `count` is called later. With `skip_last`, the last member is left out, because
        it reads this step through its `step_reader`.
        """
        if self.keeps_prompts_apart and len(each := list(each_sequence(event))) > 1:
            edited = [self.act(own, values[rows], counted=counted) for _, rows, own in each]
            return any(edited)
        members = self._members[:-1] if skip_last else self._members
        here = [member for member in members if event.site in member.sites]
        edits = [not member.actor.experiment.observation_only for member in here]
        for i, member in enumerate(here):
            actor = member.actor
            # An experiment may keep its array, so a later one must not change that array.
            own = values.copy() if any(edits[i + 1 :]) and not actor.row_wise else values
            actor.act(member.shown(event), own, counted or not actor.row_wise)
            if own is not values:
                values[...] = own
        self.interventions += any(edits)
        return any(edits)

    def count(self, event: Event) -> None:
        """Count the firings of built-in edits for an event, without applying them."""
        for member in self._members:
            if event.site in member.sites and member.actor.row_wise:
                member.actor.count(member.shown(event))

    def finish(self, outcome: Outcome) -> None:
        for member in self._members:
            if member.numbers is None:
                member.actor.experiment.on_generation_complete(outcome)

    # What may be left out

    def first_position(self, prompt: int, length: int, sites: Iterable[Site]) -> int:
        """The first position of a prompt that must be computed for the members at `sites`."""
        wanted = frozenset(sites)
        firsts = (
            member.actor.first_position(member.number(prompt), length, list(own))
            for member in self._members
            if (own := member.sites & wanted)
        )
        return min(firsts, default=NEVER)

    def is_row_wise_at(self, sites: Iterable[Site]) -> bool:
        wanted = frozenset(sites)
        return all(m.actor.row_wise or m.sites.isdisjoint(wanted) for m in self._members)

    def alike_until(self, prompt: int, length: int) -> int:
        """How many of a prompt's first positions may be shared with other prompts."""
        limits = (m.actor.alike_until(m.number(prompt), length) for m in self._members)
        return min(limits, default=NEVER)

    def step_sites(self) -> tuple[frozenset[Site], frozenset[Site]]:
        """For a decode step of one row: the sites to stop at, and those for `step_reader`."""
        if not self._members or not self._members[-1].actor.reads_steps:
            return self.sites, frozenset()
        # Only the last member can do without stops: a tap shows values after every change.
        *others, last = self._members
        return frozenset[Site]().union(*(member.sites for member in others)), last.sites

    def step_reader(self, values: dict[Site, Floats]) -> StepReader:
        last = self._members[-1]
        return last.actor.step_reader({at: row for at, row in values.items() if at in last.sites})

    def require_known_edits(self, sites: Iterable[Site]) -> None:
        """Raise unless `pull_back` can pass through every member that edits one of these sites."""
        for site in sites:
            for actor, own, _ in self._members:
                if site in own and not actor.can_pull_back:
                    raise EmberError(
                        f"ember cannot differentiate through {actor.experiment.name!r} at {site}, "
                        "which may change the values in any way. Use built-in edits, or mark it "
                        "observation_only"
                    )

    def pull_back(self, event: Event, direction: NDArray[Any]) -> bool:
        """Carry a gradient back through the members at a site. Returns whether all allow that."""
        here = [member for member in self._members if event.site in member.sites]
        for member in reversed(here):
            member.actor.pull_back(member.shown(event), direction)
        return all(member.actor.can_pull_back for member in here)

    # For manifests

    def describe(self) -> Json:
        described = [actor.describe() for actor in self._actors]
        sites = {"sites": list(map(str, self._expand_sites(self.sites)))}
        if len(described) == 1:
            return described[0] | sites
        keys = ("name", "built_in", "modifies_execution")
        # An observer's parameters, such as its output's path, decide nothing about the run.
        members: list[Json] = [
            {key: each[key] for key in keys}
            | {"parameters": each["parameters"] if each["modifies_execution"] else {}}
            for each in described
        ]
        return {
            "name": _COMBINED,
            "built_in": all(each["built_in"] for each in members),
            "modifies_execution": any(each["modifies_execution"] for each in members),
            "parameters": {"experiments": members},
        } | sites

    @property
    def modified(self) -> bool:
        return any(actor.modified for actor in self._actors)

    @property
    def firings(self) -> list[int]:
        return [count for actor in self._actors for count in actor.firings]

    def add_firings(self, firings: Iterable[int]) -> None:
        more = iter(firings)
        for actor in self._actors:
            actor.firings[:] = [count + next(more) for count in actor.firings]


def rebuild_lineup(described: Json) -> list[Experiment]:
    """The inverse of `Lineup.describe`, for built-in experiments."""
    if described["name"] != _COMBINED:
        return [rebuild(described)]
    try:
        return list(map(rebuild, described["parameters"]["experiments"]))
    except (AttributeError, KeyError, TypeError) as error:
        raise EmberError(f"execution.experiment.parameters is damaged: {error!r}") from error
