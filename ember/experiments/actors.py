"""One experiment as one call of the model sees it.

Whatever ember knows about a built-in experiment beyond the public protocol is here.
"""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ember.errors import EmberError, whole_number
from ember.experiments.activation_stats import ActivationStats
from ember.experiments.edit_list import Edits, is_built_in, rebuild_edit
from ember.experiments.edits import BY_KEY, EachPrompt, Edit
from ember.experiments.parts import Place, Places
from ember.experiments.patch import whole_runs
from ember.experiments.plain_edits import Noise
from ember.experiments.protocol import Event, Experiment, as_generated
from ember.experiments.reach import bound, require_positions
from ember.experiments.where import Old, last_to_first
from ember.experiments.zero_layer_output import ZeroLayerOutput
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.plan.plan import Plan
from ember.plan.sites import FIRST, LOGIT_STAGES, Site
from ember.plan.values import Floats
from ember.readings import is_first_reading
from ember.row_tokens import media_positions
from ember.text.regions import Text
from ember.text.roles import Role

#: Reads a decode step of one row, given its position and its sequence.
StepReader = Callable[[int, int], None]


class Actor:
    """Wraps an experiment for one call. This base class assumes nothing about the experiment.

    So it shows the experiment every row of each prompt. Subclasses know the built-in experiments,
    and allow short cuts.
    """

    #: Whether each row's new values depend on that row alone, so that rows may be left out.
    row_wise = False
    #: Whether it has a `step_reader`.
    reads_steps = False
    #: Whether it has a `Noise`.
    draws_noise = False

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self._n_calls = experiment, 0

    @property
    def is_built_in(self) -> bool:
        """Whether it runs no code of the user's, so that its description says all that it does."""
        return type(self.experiment) in (ActivationStats, ZeroLayerOutput)

    @property
    def is_orderless(self) -> bool:
        """Whether it is known to give one result, in whatever order the rows and sites come."""
        return self.row_wise or self.experiment.any_order

    def was_read_alike(self, has_answers: bool) -> bool:
        return self.is_built_in or self.experiment.any_order

    def tells_keys_apart(self, site: Site) -> bool:
        """Whether it may pick keys by their index, at one of its sites that has an axis of keys."""
        return True

    def own_edits(self, number: int) -> str:
        """Describes what it does to this prompt, and perhaps not to others."""
        return ""

    def changes(self, event: Event) -> Iterator[tuple[int, str]]:
        """The rows of one sequence that a built-in experiment edits in any layer, and how."""
        described = json.dumps(self.describe())
        return ((row, described) for row in range(len(event.positions)))

    @property
    def modified(self) -> bool:
        return self._n_calls > 0 and not self.experiment.observation_only

    @property
    def firings(self) -> list[int]:
        """How often each of its edits has fired. It is the list that later acts update."""
        return []

    def describe(self) -> Json:
        experiment = self.experiment
        try:
            parameters = json.loads(json.dumps(dict(experiment.parameters()), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise EmberError(
                f"{experiment.name}.parameters() cannot be recorded: {error}"
            ) from error
        # Readers of ember 0.1's manifests expect these two classes' parameters at the top level.
        is_from_0_1 = type(experiment) in (ActivationStats, ZeroLayerOutput)
        return {
            **(parameters if is_from_0_1 else {}),
            "name": str(experiment.name),
            "built_in": self.is_built_in or (is_first_reading() and type(experiment) is Edits),
            "modifies_execution": not experiment.observation_only,
            "parameters": parameters,
        }

    def hiding_tokens(self) -> list[Edit]:
        """Its edits that would replace or hide tokens, if those had no other way in."""
        return []

    def meet(self, plan: Plan) -> None:
        self.experiment.on_model_loaded(plan.info)

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        self.experiment.before_prefill(prompts)

    @property
    def roles(self) -> list[Role]:
        return []

    def fit_to(self, texts: Sequence[Text] | None, samples: int = 1) -> None:
        """Find its rows in a call's texts, and raise if they lack some. None is unknown texts."""

    def begin_part(self) -> list[int]:
        """Replaces `begin` for a part of a job. Returns the list that it will count in."""
        return [0] * len(self.firings)

    def act(self, event: Event, values: Floats, counted: bool) -> None:
        shown = values.view()
        shown.flags.writeable = not self.experiment.observation_only
        self._n_calls += 1
        result: object = self.experiment.on_site(event, shown)
        if result is not None and result is not shown:
            raise EmberError(
                f"{self.experiment.name}.on_site returned a value at {event.site}, which would be "
                "ignored: change the array in place, as in `values[...] = new`"
            )

    def count(self, event: Event) -> None:
        """Count the firings of an event whose rows `act` edits with `counted=False`."""

    def first_position(self, number: int, length: int, sites: Sequence[Site]) -> int:
        """The first position of a prompt that it must see at any of `sites`."""
        return whole_number("earliest_position", self.experiment.earliest_position(number), 0)

    def alike_until(self, number: int, length: int) -> int:
        """How many of a prompt's first positions it need not see apart from other prompts'."""
        return 0

    @property
    def can_pull_back(self) -> bool:
        return self.experiment.observation_only or self.row_wise or self._zeroes_all

    @property
    def _zeroes_all(self) -> bool:
        return type(self.experiment) is ZeroLayerOutput

    def is_nonlinear_at(self, site: Site) -> bool:
        """Whether `pull_back` needs the values that it was shown there."""
        return False

    def act_again(self, event: Event, values: Floats) -> None:
        """Change the values as `act` did, but unnoticed, if it `can_pull_back`."""
        if self._zeroes_all:
            values[...] = 0

    def pull_back(self, event: Event, direction: NDArray[Any], old: Old | None) -> None:
        """Carry a gradient back through what the experiment does, if it `can_pull_back`."""
        self.act_again(event, direction)

    def step_reader(self, values: dict[Site, Floats]) -> StepReader:
        raise NotImplementedError


class _EditsActor(Actor):
    """The actor of `Edits`. It counts in a copy, since two streams may be read side by side."""

    experiment: Edits

    def __init__(self, edits: Edits) -> None:
        super().__init__(copy.copy(edits) if type(edits) is Edits else edits)
        self._original = edits
        if self.experiment is not edits:
            self.experiment.edits = tuple(edit._current() for edit in edits.edits)
        self.row_wise = type(edits).on_site is Edits.on_site
        #: All its edits, with each prompt's own in place of one that has PerPrompt arguments.
        self._plain = [plain for edit in edits.edits for plain in edit._plain()]
        self.draws_noise = any(isinstance(edit, Noise) for edit in self._plain)
        self._digests: dict[Edit, str] = {}  # For this call alone, since a user may change an edit.

    @property
    def is_built_in(self) -> bool:
        return type(self.experiment) is Edits and all(map(is_built_in, self.experiment.edits))

    def was_read_alike(self, has_answers: bool) -> bool:
        return self.row_wise and not any(
            (has_answers and edit.phase) or (edit.site.stage in BY_KEY and edit._tells_keys_apart)
            for edit in self._plain
        )

    def tells_keys_apart(self, site: Site) -> bool:
        here = (plain for _, edit in self.experiment._edits_at(site) for plain in edit._plain())
        return not self.row_wise or any(edit._tells_keys_apart for edit in here)

    def own_edits(self, number: int) -> str:
        own = (edit._for(number) for edit in self.experiment.edits if isinstance(edit, EachPrompt))
        with whole_runs():  # Patches from different runs differ, even in rows that they do not use.
            return json.dumps([edit and edit._describe() for edit in own])

    def changes(self, event: Event) -> Iterator[tuple[int, str]]:
        for edit in self.experiment._acting:
            if edit.site.stage not in LOGIT_STAGES and (own := edit._for(int(event.sequences[0]))):
                if own not in self._digests:
                    described = json.dumps(own._mark()).encode()
                    self._digests[own] = hex_sha256(described)
                rows, listed = own._listed_rows(event).tolist(), own._as_listed(event)
                yield from ((row, f"{self._digests[own]} at {listed[row]}") for row in rows)

    @property
    def roles(self) -> list[Role]:
        return [each for edit in self._plain for each in edit._regions() if isinstance(each, Role)]

    def fit_to(self, texts: Sequence[Text] | None, samples: int = 1) -> None:
        edits, self.experiment._fitted = self.experiment.edits, None
        if texts is None:
            return
        self.experiment._fitted = tuple(bound(edit, texts, samples) for edit in edits)
        for edit in edits:
            if not edit.site.encoder:
                for number, text in enumerate(texts):
                    if own := edit._for(number):
                        require_positions(own, number, text)
            elif not any(media_positions(text.prompt) for text in texts):
                raise EmberError(f"{edit!r} acts in an encoder, but no prompt has an image or clip")

    @property
    def modified(self) -> bool:
        return any(self.firings) if self.row_wise else super().modified

    @property
    def firings(self) -> list[int]:
        return self.experiment.firings

    def hiding_tokens(self) -> list[Edit]:
        here = (plain for _, edit in self.experiment._edits_at(FIRST) for plain in edit._plain())
        return [edit for edit in here if edit._hides_tokens and not (edit.streams or edit.neurons)]

    def meet(self, plan: Plan) -> None:
        super().meet(plan)
        self.experiment._is_among_shelved = plan.shelves_streams

    def begin(self, prompts: Sequence[Sequence[int]]) -> None:
        super().begin(prompts)
        self._original.firings = self.experiment.firings

    def begin_part(self) -> list[int]:
        if self.experiment is self._original:  # It counts for the job already.
            return super().begin_part()
        self.experiment.firings, self.experiment._encoder_rows = [0] * len(self.firings), {}
        return self.firings

    def act(self, event: Event, values: Floats, counted: bool) -> None:
        if counted:
            return super().act(event, values, counted)
        self.act_again(event, values)

    def act_again(self, event: Event, values: Floats) -> None:
        for _, edit in self.experiment._edits_at(event.site) if self.row_wise else []:
            edit._apply(event, values)

    def count(self, event: Event) -> None:
        self.experiment._fire(event, None)

    def first_position(self, number: int, length: int, sites: Sequence[Site]) -> int:
        edits = {edit for site in sites for _, edit in self.experiment._edits_at(site)}
        return min(edit._first_position(number, length) for edit in edits) if self.row_wise else 0

    def alike_until(self, number: int, length: int) -> int:
        edits = self.experiment._acting
        return min(edit._alike_until(number, length) for edit in edits) if self.row_wise else 0

    def is_nonlinear_at(self, site: Site) -> bool:
        return any(edit._needs_old for _, edit in self.experiment._edits_at(site))

    def pull_back(self, event: Event, direction: NDArray[Any], old: Old | None) -> None:
        edits = [edit for _, edit in self.experiment._edits_at(event.site) if self.row_wise]
        for edit, own in last_to_first(edits, old, lambda edit, x: edit._apply(event, x)):
            edit._pull_back(event, direction, own)


class _StatsActor(Actor):
    experiment: ActivationStats
    reads_steps = True

    def step_reader(self, values: dict[Site, Floats]) -> StepReader:
        return self.experiment._step_reader(values)


def actor_for(experiment: Experiment) -> Actor:
    if isinstance(experiment, Edits):
        return _EditsActor(experiment)
    return _StatsActor(experiment) if type(experiment) is ActivationStats else Actor(experiment)


@dataclass
class Member:
    """One experiment of a lineup, with its sites."""

    actor: Actor
    sites: frozenset[Site]
    #: Whether it came in a `Part`. It is then the job that tells it of the beginning and the end.
    in_job: bool
    #: None while it sees the call's sequences as they are.
    places: Places | None = None

    def place(self, prompt: int) -> Place:
        return Place(prompt) if self.places is None else self.places[prompt]

    def shown(self, event: Event) -> Event:
        return event if self.places is None else self.places.shown(event)

    def visit(
        self, method: Callable[..., None], event: Event, values: NDArray[Any], *more: object
    ) -> None:
        """Call one of the actor's methods with the events that the experiment should see."""
        event, actor = self.shown(event), self.actor
        steps = [] if actor.experiment.any_order else as_generated(event, not actor.row_wise)
        if not steps:
            method(event, values, *more)
        for rows, step in steps:
            keys = slice(int(step.positions.max()) + 1 if event.site.stage in BY_KEY else None)
            index = rows, ..., keys
            their_own = (each.of(index) if isinstance(each, Old) else each for each in more)
            method(step, own := values[index], *their_own)
            values[index] = own


def rebuild(described: Json) -> Experiment:
    """The inverse of `Actor.describe`. Statistics are gathered again, but not written."""
    name, parameters = described["name"], described["parameters"]
    if described["built_in"] and name == ActivationStats.name:
        return ActivationStats()
    try:
        if described["built_in"] and name == ZeroLayerOutput.name:
            return ZeroLayerOutput(parameters.get("layer"), parameters.get("stage"))
        if described["built_in"] and name == Edits.name:
            return Edits([rebuild_edit(edit) for edit in parameters.get("edits")])
    except (EmberError, TypeError) as error:
        raise EmberError(f"execution.experiment.parameters is damaged: {error}") from error
    raise EmberError(
        f"the experiment {name!r} is not built in, and a manifest holds no code. Replay it from "
        "Python: ember.research.replay(manifest, experiment=...)"
    )
