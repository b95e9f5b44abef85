"""Whatever a caller gave as `experiment=`, as the one thing that the runtime talks to.

The built-in experiments are imported late, since most calls have none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import NDArray

from ember.errors import EmberError
from ember.experiments.edits import BY_KEY, NEVER, Edit
from ember.experiments.parts import Part, Place, Places
from ember.experiments.protocol import Event, Experiment, Outcome, as_generated, each_sequence
from ember.experiments.where import Old, last_to_first
from ember.formats.json_files import Json
from ember.plan.plan import Plan
from ember.plan.sites import LOGIT_STAGES, Site
from ember.plan.values import Floats
from ember.readings import is_first_reading
from ember.row_tokens import RowToken, count_repeats
from ember.text.roles import Role

if TYPE_CHECKING:
    from ember.experiments.actors import Member, StepReader


_COMBINED = "combined"

AnyExperiment: TypeAlias = "Experiment | Edit | Part | Sequence[AnyExperiment] | None"
"""What `experiment=` takes: an edit, an `Experiment`, a hook, a list of those, or None.

The items of a list act in order, as one experiment.
"""

ExpandSites = Callable[[Iterable[str]], list[Site]]
TokenLists = Sequence[Sequence[int]]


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
        from ember.experiments.edit_list import Edits

        run: list[Any] = list(items)
        yield from [Edits(run)] if are_edits else run


def may_edit(experiment: Experiment | Part) -> bool:
    members = experiment.experiments if isinstance(experiment, Part) else [experiment]
    return any(not each.observation_only for each in members)


class Lineup:
    """The experiments of one call, in order. Building one checks every site's name."""

    def __init__(self, given: object, plan: Plan, expand_sites: ExpandSites) -> None:
        self._members: list[Member] = []
        for item in experiments_in(given):
            from ember.experiments.actors import Member, actor_for

            places = Places(item.places) if isinstance(item, Part) else None
            actors = list(map(actor_for, item.experiments if isinstance(item, Part) else [item]))
            for actor in actors:
                actor.meet(plan)
                sites = expand_sites(actor.experiment.sites(plan.info))
                self._members.append(Member(actor, frozenset(sites), places is not None, places))
            if isinstance(item, Part):
                item._counts[:] = [actor.begin_part() for actor in actors]
        self._actors = [member.actor for member in self._members]
        self.sites = frozenset[Site]().union(*(member.sites for member in self._members))
        self._expand_sites = expand_sites
        #: The number of events at which some member could have changed the values.
        self.interventions = 0
        #: If set, an event with several prompts is shown to the members a prompt at a time.
        self.keeps_prompts_apart = False
        if (table := plan.ngram_site) and table not in self.edited_sites:
            self._require_tokens_left(table)

    def _require_tokens_left(self, table: Site) -> None:
        own = (member.actor for member in self._members if not member.in_job)
        for edit in (edit for actor in own for edit in actor.hiding_tokens()):
            raise EmberError(
                f"{edit!r} would leave the tokens known, since this model also reads them in "
                f"n-grams. Edit {table} too, from each token's position for as long as an n-gram "
                'has it. To change the streams alone, pass streams="all"'
            )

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
    def has_user_code(self) -> bool:
        return not all(actor.is_built_in for actor in self._actors)

    @property
    def acts_unnoticed(self) -> bool:
        """Whether no code of a user's could tell when it acts."""
        return all(actor.is_built_in or actor.experiment._is_embers for actor in self._actors)

    @property
    def roles(self) -> list[Role]:
        return [role for actor in self._actors for role in actor.roles]

    @property
    def needs_whole_prompts(self) -> bool:
        return not all(actor.is_orderless for actor in self._actors)

    @property
    def code_sites(self) -> frozenset[Site]:
        """The sites at which a user's code runs."""
        return frozenset[Site]().union(*(m.sites for m in self._members if not m.actor.is_built_in))

    def may_carry_values(self, *others: Lineup) -> bool:
        """Whether code here or in `others` may read values at one site, and use them at another.

        Such code gives its own result only if the sites come in the order of a generation.
        """
        members = (member for lineup in (self, *others) for member in lineup._members)
        code = [m for m in members if not (m.actor.is_built_in or m.actor.is_orderless)]
        edits = any(not member.actor.experiment.observation_only for member in code)
        return edits and sum(len(member.sites) for member in code) > 1 and not is_first_reading()

    @property
    def skips_rows(self) -> bool:
        """Whether some experiment says from which position on it needs a sweep's rows."""
        methods = (getattr(each.earliest_position, "__func__", None) for each in self.experiments)
        return any(method is not Experiment.earliest_position for method in methods)

    # The call's course

    def begin(
        self,
        prompts: TokenLists,
        answers: TokenLists | None = None,
        max_tokens: int | None = None,
        samples: int = 1,
    ) -> None:
        """Show the members the prompts, and refuse edits of positions that will not be read.

        Args:
            prompts: The token ids of sequences 0, 1 and so on.
            answers: For each prompt, the given ids that follow it.
            max_tokens: If given, so many more tokens may be generated, and each sequence's last
                token is only predicted. For scoring, it is 0.
            samples: Each prompt stands so many times in a row. Those count as one prompt for a
                `PerPrompt` and for noise.
        """
        for member in self._members:
            if member.in_job and member.places and samples > 1:
                member.places = Places(place for place in member.places for _ in range(samples))
        if not (own := [member for member in self._members if not member.in_job]):
            return
        from ember.text.regions import Text

        joined = _joined(prompts, answers)
        if is_first_reading():
            return self.begin_sequences(joined)
        has_answers = any(map(len, answers or ()))
        pairs = zip(prompts, answers or [()] * len(prompts), strict=True)
        texts = [Text(*pair, max_tokens, has_answers) for pair in pairs][::samples]
        for member in own:
            member.actor.fit_to(texts, samples)
            member.actor.begin([tuple(prompt) for prompt in prompts])
        self.set_repeats([n for n in self.repeats(joined[::samples]) for _ in range(samples)])

    def set_repeats(self, repeats: list[int]) -> None:
        places = Places(map(Place, range(len(repeats)), repeats)) if any(repeats) else None
        for member in self._members:
            member.places = member.places if member.in_job else places

    def begin_sequences(self, prompts: TokenLists) -> None:
        """Show the prompts and check no position, since a context's sequences may go on."""
        for member in self._members:
            if not member.in_job:
                member.actor.fit_to(None)
                member.actor.begin([tuple(prompt) for prompt in prompts])

    def repeats(self, texts: TokenLists, *others: Lineup) -> list[int]:
        """For each text, how many earlier ones have its tokens and its edits. Without noise, 0.

        Copies of a prompt that differ in a `PerPrompt` edit, such as a strength, keep one draw, so
        that only that edit tells their results apart. `others` act on the same texts.
        """
        if not any(actor.draws_noise for each in (self, *others) for actor in each._actors):
            return [0] * len(texts)
        return count_repeats(self.identity(*each, *others) for each in enumerate(texts))

    def identity(self, number: int, text: Sequence[int], *others: Lineup) -> tuple[object, ...]:
        """What two texts share only if they have the same tokens, and get the same edits."""
        members = (member for lineup in (self, *others) for member in lineup._members)
        edits = (m.actor.own_edits(m.place(number).number) for m in members)
        rows = (token.source for token in text if isinstance(token, RowToken))
        return tuple(text), *rows, *edits

    def was_read_alike(self, prompts: TokenLists, answers: TokenLists | None) -> bool:
        """Whether the first reading is sure to give these prompts the values that today's does."""
        has_answers = any(map(len, answers or ()))
        alike = all(actor.was_read_alike(has_answers) for actor in self._actors)
        return alike and not any(self.repeats(_joined(prompts, answers)))

    def place(self, prompt: int) -> Place:
        """Where a prompt that was given to `begin` belongs."""
        return self._members[0].place(prompt) if self._members else Place(prompt)

    def require_windows(self) -> None:
        """Raise if some member cannot act on a text that is read in several windows."""
        for member in self._members:
            for site in member.sites:
                if site.stage in BY_KEY and member.actor.tells_keys_apart(site):
                    raise EmberError(
                        f"{member.actor.experiment.name!r} cannot act at {site} in several "
                        "windows, since each window has other keys: use an edit that is the same "
                        "for every key, such as Zero, or read the text whole, or cut it yourself"
                    )

    def move_to_window(self, start: int, has_bos: bool, prompt_length: int) -> None:
        """From now on, the call's one sequence is a window of its text."""
        for member in self._members:
            number, repeat, *_ = member.place(0)
            member.places = Places([Place(number, repeat, start, has_bos, prompt_length)])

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
            member.visit(actor.act, event, own, counted or not actor.row_wise)
            if own is not values:
                values[...] = own
        self.interventions += any(edits)
        return any(edits)

    def count(self, event: Event) -> None:
        """Count the firings of built-in edits for an event, without applying them."""
        for member in self._members:
            if event.site in member.sites and member.actor.row_wise:
                shown = member.shown(event)
                for step in [step for _, step in as_generated(shown, False)] or [shown]:
                    member.actor.count(step)

    def finish(self, outcome: Outcome) -> None:
        for member in self._members:
            if not member.in_job:
                member.actor.experiment.on_generation_complete(outcome)

    # What may be left out

    def first_position(self, prompt: int, length: int, sites: Iterable[Site]) -> int:
        """The first position of a prompt that must be computed for the members at `sites`."""
        wanted = frozenset(sites)
        firsts = (
            member.actor.first_position(member.place(prompt).number, length, list(own))
            for member in self._members
            if (own := member.sites & wanted)
        )
        return min(firsts, default=NEVER)

    def is_row_wise_at(self, sites: Iterable[Site]) -> bool:
        wanted = frozenset(sites)
        return all(m.actor.row_wise or m.sites.isdisjoint(wanted) for m in self._members)

    def alike_until(self, prompt: int, length: int) -> int:
        """How many of a prompt's first positions may be shared with other prompts."""
        limit = NEVER
        for member in self._members:
            place = member.place(prompt)
            if place.repeat or place.start:
                return 0
            limit = min(
                limit, member.actor.alike_until(place.number, place.prompt_length or length)
            )
        return limit

    @property
    def _before_logits(self) -> list[Member]:
        return [m for m in self._members if any(at.stage not in LOGIT_STAGES for at in m.sites)]

    @property
    def watches_layers(self) -> bool:
        """Whether an observer must see every row, even one that a cache holds already."""
        return any(member.actor.experiment.observation_only for member in self._before_logits)

    def changes(self, event: Event) -> list[list[str]] | None:
        """For each row of one sequence, describes the edits that can reach its cache, in order.

        It is None if that cannot be said, because of a user's code or an edit in an encoder.
        """
        found: list[list[str]] = [[] for _ in event.positions]
        for member in self._before_logits:
            if member.actor.experiment.observation_only:
                continue
            if not member.actor.is_built_in or any(site.encoder for site in member.sites):
                return None
            for row, change in member.actor.changes(member.shown(event)):
                found[row].append(f"{change}, draw {member.place(int(event.sequences[0])).repeat}")
        return found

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
            for member in self._members:
                if site in member.sites and not (actor := member.actor).can_pull_back:
                    raise EmberError(
                        f"ember cannot differentiate through {actor.experiment.name!r} at {site}, "
                        "which may change the values in any way. Use built-in edits, or mark it "
                        "observation_only"
                    )

    def is_nonlinear_at(self, site: Site) -> bool:
        return any(m.actor.is_nonlinear_at(site) for m in self._members if site in m.sites)

    def pull_back(self, event: Event, direction: NDArray[Any], old: Old | None) -> bool:
        """Carry a gradient back through the members at a site. Returns whether all allow that.

        If the site `is_nonlinear_at`, `old` must have its values before any edit.
        """
        here = [member for member in self._members if event.site in member.sites]
        steps = last_to_first(here, old, lambda one, x: one.visit(one.actor.act_again, event, x))
        for member, own in steps:
            member.visit(member.actor.pull_back, event, direction, own)
        return all(member.actor.can_pull_back for member in here)

    # For manifests

    def describe(self, used_rows: bool = False) -> Json:
        """The experiments as a manifest records them.

        With `used_rows`, each Patch leaves out the rows of its run that it does not use. Without,
        this is the description by which stored checkpoints and extractions are identified.
        """
        from ember.experiments.patch import whole_runs

        with nullcontext() if used_rows else whole_runs():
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


def _joined(prompts: TokenLists, answers: TokenLists | None) -> TokenLists:
    if answers is None:
        return prompts
    return [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]


def rebuild_lineup(described: Json) -> list[Experiment]:
    """The inverse of `Lineup.describe`, for built-in experiments."""
    from ember.experiments.actors import rebuild

    if described["name"] != _COMBINED:
        return [rebuild(described)]
    try:
        return list(map(rebuild, described["parameters"]["experiments"]))
    except (AttributeError, KeyError, TypeError) as error:
        raise EmberError(f"execution.experiment.parameters is damaged: {error!r}") from error
