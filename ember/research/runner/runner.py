"""The runner: what a job's function is given in place of the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import count, islice, zip_longest
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model
from ember.api.access import reader_of, record_of
from ember.api.origins import arguments_of
from ember.api.prompts import Prompt, Prompts
from ember.backends.capacity import budget_of, claim_memory
from ember.errors import as_path, naming
from ember.experiments import AnyExperiment, Job, PerPrompt
from ember.formats.json_files import Json
from ember.plan.values import Doubles
from ember.readings import reading_version
from ember.records.origin import Origin
from ember.records.result import Recorded, with_origin
from ember.research.measures import Measure, describe_metric
from ember.research.metrics import AnyMetric, measured, measured_pairs, name_of
from ember.research.runner.checkpoint import CheckpointFile, describe_prompts, digest
from ember.research.runner.cluster import Scheduler, connected, in_order
from ember.research.runner.items import PASS_ROWS, Item, Work, batches, cache_bytes, site_bytes
from ember.research.runner.progress import progress_bar
from ember.text.encoded import Encoded
from ember.text.regions import require_same_roles

Ids = list[list[int]]
Arrays = dict[str, NDArray[Any]]
R = TypeVar("R", bound=Recorded)


class Options(TypedDict, total=False):
    """How any job is run. None of these changes a result.

    Attributes:
        progress: Whether to show a bar. By default, a long job shows one in a terminal or notebook.
        checkpoint: A file that keeps the finished work, so that the same call goes on after a kill.
        checkpoint_key: Any text that you change whenever a hook, a class or a metric of your own
            does. A checkpoint of a job with such code needs it.
        scheduler: A Dask cluster's address or client, to share the work.
        memory: The bytes that a batch may hold. By default, this is taken from the machine.
    """

    progress: bool | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_key: str | None
    scheduler: Scheduler | None
    memory: int | None


class Stage(NamedTuple):
    """How a job's items are computed.

    Attributes:
        compute: Gives a value for each of a batch's items. It is pickled for any workers.
        what: The progress bar's title, such as "sweeping". Without one, there is no bar.
        unit: What an item's steps are.
        rows: A batch's most tokens.
        sharing: Whether tokens that prompts start with alike are computed once.
        is_aside: Whether the runs only prepare or check the job's own. Observers then do not see
            them, and their edits are not counted.
        prepare: Called here for each batch. `compute` finds its result in `work.prepared`.
    """

    compute: Callable[[Work], Sequence[Any]]
    what: str
    unit: str = "prompt"
    rows: int = PASS_ROWS
    sharing: bool = True
    is_aside: bool = False
    prepare: Callable[[list[Item]], object] | None = None


class Runner:
    """Reads a job's prompts and records them, and computes its items.

    Args:
        name: The job's.
        given: The job's arguments, by name.
        settings: Those among them that are recorded as they are, unless `used` replaces them.
        wanted: In the replay of a sample, which of the job's `parts` to compute.
    """

    def __init__(
        self,
        name: str,
        model: Model,
        given: Json,
        settings: Json,
        options: Options,
        wanted: NDArray[np.bool_] | None,
    ) -> None:
        self.name, self.model, self.options, self.wanted = name, model, options, wanted
        self._experiment, self._settings = given.get("experiment"), settings
        self._variants: list[AnyExperiment] | None = None
        #: Each prompt's ids, by argument. `_metrics` has each metric's name and measures.
        self.recorded: dict[str, Ids] = {}
        self._metrics: dict[str, Json] = {}
        #: The experiment as one over all the batches, and the same for each variant.
        self.job, self.variant_jobs = Job(model, self._experiment), list[Job]()
        #: For each measured prompt, the tokens of its answer that the model reads.
        self.answers: list[tuple[int, ...]] = []
        self._n_tokens, self._stages = 0, count()

    # What the job was given

    def used(self, **settings: object) -> None:
        """Record arguments as the job has understood them, such as positions counted from 0."""
        self._settings |= settings

    def prompt(self, given: Prompt, name: str = "prompt") -> Encoded:
        read = reader_of(self.model).one(given)
        self.recorded[name] = [read.ids]
        return read

    def prompts(self, given: Prompts, name: str = "prompts") -> Ids:
        self.recorded[name] = [each.ids for each in reader_of(self.model).one_or_many(given, name)]
        return self.recorded[name]

    def measured(
        self, given: Prompts | Encoded, metric: AnyMetric, name: str = "prompts"
    ) -> tuple[Ids, list[Measure]]:
        """The prompts' ids, whose ends an answer's join can change, and each one's measure."""
        self.recorded[name], measures = measured(self.model, given, metric)
        self.record_metric(name_of(metric), measures)
        return self.recorded[name], measures

    def pairs(
        self,
        clean: Prompts | Encoded,
        corrupt: Prompts | Encoded,
        metric: AnyMetric,
        names: tuple[str, str] = ("clean", "corrupt"),
    ) -> tuple[Ids, Ids, list[Measure]]:
        good, bad, measures = measured_pairs(self.model, clean, corrupt, metric)
        self.recorded |= zip(names, (good, bad), strict=True)
        self.require_same_roles(good, bad)
        self.record_metric(name_of(metric), measures)
        return good, bad, measures

    def require_same_roles(self, prompts: Ids, donors: Ids, positions: object = None) -> None:
        """Refuse pairs in which a role of the edits or `positions` moves. Values go by position."""
        for number, pair in enumerate(zip(prompts, donors, strict=True)):
            own = positions.values[number] if isinstance(positions, PerPrompt) else positions
            with naming(f"pair {number}"):
                require_same_roles([*self.job.roles, own], *pair)

    def record_metric(self, name: str, measures: list[Measure]) -> None:
        self._metrics["metric"] = describe_metric(name, measures)
        self.answers = [measure.continuation for measure in measures]

    @property
    def metric_name(self) -> str:
        return str(self._metrics["metric"]["name"])

    def variants(self, given: Iterable[AnyExperiment]) -> list[Job]:
        if not isinstance(given, Iterable) or isinstance(given, str | dict):
            raise EmberError(f"variants must be a list of experiments, not {given!r:.100}")
        self._variants = list(given)
        for index, variant in enumerate(self._variants):
            with naming(f"variants[{index}]"):
                self.variant_jobs.append(Job(self.model, variant))
        if not self._variants:
            raise EmberError("variants must hold at least one experiment")
        return self.variant_jobs

    def origin(self) -> Origin:
        arguments = arguments_of(self._settings, self._experiment, self._metrics, self._variants)
        return Origin(self.name, record_of(self.model), self.recorded, arguments)

    def recorded_as(self, result: R) -> R:
        """Give a result the origin that this job has now."""
        origin = self.origin()
        # The tokens are looked up now, since the model's file may go.
        origin.spellings.learn(origin.mentioned_ids())
        return with_origin(result, origin)

    # The experiment

    @property
    def _jobs(self) -> list[Job]:
        return [self.job, *self.variant_jobs]

    def begin(
        self,
        prompts: Ids,
        answers: Sequence[Sequence[int]] | None = None,
        limit: int | None = None,
        samples: int = 1,
    ) -> None:
        """Show the experiments the prompts that the next items are of, as `Job.begin` does."""
        for job in self._jobs:
            if self.options.get("scheduler") is not None:
                job.require_every_batch_here("scheduler=")
            job.begin(prompts, answers, limit, samples)
        self._n_tokens = sum(map(len, [*prompts, *(answers or ())]))

    def finish(self) -> None:
        for job in self._jobs if self._n_tokens else ():
            job.finish(self._n_tokens)

    def items(
        self,
        prompts: Ids,
        held: Iterable[str] = (),
        data: Sequence[Any] | None = None,
        *,
        copies: int = 1,
        n_bytes: int = 0,
        answers: Sequence[Sequence[int]] | None = None,
    ) -> list[Item]:
        """Begin with these prompts, and make an item of each that is wanted.

        An item holds so many `copies` of the values at the sites `held`, and `n_bytes` more.
        """
        self.begin(prompts, answers)
        sites, cache, items = site_bytes(self.model, held), cache_bytes(self.model), []
        for number, ids in enumerate(prompts):
            n_rows = len(ids) + (len(answers[number]) if answers else 0)
            own = copies * sites(n_rows) + cache(n_rows) + n_bytes
            items.append(Item(number, ids, own, data[number] if data else None))
        return self.among_wanted(items)

    def among_wanted(self, items: list[Item]) -> list[Item]:
        """The items that are wanted. Only a job whose `parts` are its items leaves any out."""
        if self.wanted is None or self.wanted.ndim > 1:
            return items
        return [item for item, is_wanted in zip(items, self.wanted, strict=True) if is_wanted]

    # Computing

    def full(
        self, shape: Sequence[int], value: float, what: str = "the result's values"
    ) -> Doubles:
        """An array for the job to fill. One that cannot fit is refused."""
        claim_memory(8 * int(np.prod(shape, dtype=object)), what)
        return np.full(shape, value)

    @cached_property
    def checkpoint(self) -> CheckpointFile | None:
        """The job's checkpoint. The first stage opens it, once the arguments are recorded."""
        path, key = self.options.get("checkpoint"), self.options.get("checkpoint_key")
        if path is None:
            return None
        arguments, model = self.origin().arguments, self.model
        if key is None and (arguments.code() or any(job.has_user_code for job in self._jobs)):
            raise EmberError(
                "a checkpoint cannot tell whether your own functions or classes have changed. Give "
                "checkpoint_key, any text that you change whenever they do"
            )
        prompts = {name: describe_prompts(each) for name, each in self.recorded.items()}
        tokenizer = model.describe()["tokenizer"] | {"path": None}
        hashed = [self.name, model.sha256, model.arithmetic, tokenizer, reading_version(), prompts]
        hashed += [arguments.settings, arguments.metrics, repr(key)]
        hashed += [
            digest(x.describe()) for x in (arguments.experiment, *(arguments.variants or ()))
        ]
        # The steps of a user's subclass of an edit lack its arguments.
        hashed += [digest(job.describe()) for job in self._jobs if job.has_user_code]
        hashed += [adapter.fingerprint for adapter in model.adapters]
        hashed += [sae.sha256 for sae in model.saes]
        # An observer would miss the items that are skipped.
        reuse = not any(job.observers for job in self._jobs)
        return CheckpointFile(as_path(path), self.name, digest(hashed), reuse)

    def each(
        self, stage: Stage, items: Iterable[Item], state: Json | None = None, total: int = 0
    ) -> Iterator[tuple[Item, Any]]:
        """Yields each item with its value, in the items' order, so that no sum depends on batches.

        The caller keeps all that it makes of them in `state`, a dict of arrays and JSON. A
        checkpoint stores that. On resuming it replaces the entries, and skips the finished items.
        Without a `state`, no checkpoint has this stage, and a resumed job computes it again.
        Items that are no list need the `total` of their steps, and are not checked beforehand.
        """
        if isinstance(items, list):
            total = sum(item.steps for item in items)
            largest = max((item.n_bytes for item in items), default=0)
            claim_memory(largest, f"the values of one {stage.unit}")
        checkpoint = self.checkpoint  # Any stage opens it, so that a bad one is refused at once.
        done: Json = {"items": 0, "steps": 0, "firings": []}
        if state is None:
            checkpoint = None
        else:
            done = self._resumed(stage.unit, done, state)
        scheduler, shown = self.options.get("scheduler"), self.options.get("progress")
        with progress_bar(
            shown if stage.what else False, stage.what, total, stage.unit, done["steps"]
        ) as advance:
            cut = batches(islice(items, done["items"], None), stage.rows, stage.sharing)
            here = advance if scheduler is None else None
            compute = partial(_computed, stage.compute, self.options.get("memory"), here)
            results = in_order(
                self.model, compute, map(partial(self._batch, stage), cut), scheduler
            )
            while True:
                try:
                    batch, (values, firings) = next(results)
                except BaseException as error:  # Here the state is whole, even after Ctrl-C.
                    if checkpoint and done["items"]:
                        checkpoint.store(done | {"state": state}, now=True)
                    if isinstance(error, StopIteration):
                        break
                    raise
                yield from zip(batch.items, values, strict=True)
                del values  # Otherwise the values would be held while the next batch is computed.
                steps = sum(item.steps for item in batch.items)
                done |= {"items": done["items"] + len(batch.items), "steps": done["steps"] + steps}
                if batch.items[0].is_counted and not stage.is_aside:
                    done["firings"] = added(done["firings"], firings)
                if checkpoint:
                    checkpoint.store(done | {"state": state}, now=False)
                if here is None:
                    advance(steps)
        if done["firings"]:
            self.job.add(done["firings"])

    def _resumed(self, unit: str, done: Json, state: Json) -> Json:
        """Begin the next stage. Returns how far it has come, and puts back any stored `state`."""
        number = next(self._stages)
        if not (self.checkpoint and (stored := self.checkpoint.stage(number, unit))):
            return {"stage": number, **done}
        _restore(state, stored.pop("state"))
        return stored

    @contextmanager
    def steps(self, what: str, total: int, state: Json) -> Iterator[Iterator[int]]:
        """Run work in steps that each need the one before. Yields the steps that remain.

        A step may use `each` without a state. It ends with one `update` of `state`, which also
        counts it in `state["step"]`. So a checkpoint has whole steps, even after Ctrl-C.
        """
        done, options = self._resumed("step", {"steps": 0}, state), self.options
        state["step"], checkpoint = done["steps"], self.checkpoint

        def store(now: bool) -> None:
            if checkpoint and state["step"]:
                checkpoint.store(done | {"steps": state["step"], "state": state}, now)

        def remaining(advance: Callable[[int], object]) -> Iterator[int]:
            for step in range(state["step"], total):
                yield step
                store(now=False)
                advance(1)

        bar = progress_bar(options.get("progress"), what, total, "step", done["steps"])
        with bar as advance, connected(options.get("scheduler")) as client:
            self.options = {**options, "scheduler": client}
            try:
                yield remaining(advance)
            finally:
                self.options = options
                store(now=True)

    def _batch(self, stage: Stage, items: list[Item]) -> _Batch:
        part = self.job.part([item.number for item in items])
        if stage.is_aside:
            part = Job.Part([e for e in part.experiments if not e.observation_only], part.places)
        return _Batch(items, part, stage.prepare and stage.prepare(items))

    def summed(self, stage: Stage, items: list[Item]) -> Arrays:
        """The float64 sums of the items' values, each of which is a dict of arrays."""
        sums: Arrays = {}
        for _, value in self.each(stage, items, sums):
            for name, term in value.items():
                if name not in sums:
                    sums[name] = self.full(np.shape(term), 0.0, "the sums")
                sums[name] += term
        return sums

    def stacked(
        self, stage: Stage, items: list[Item], shapes: Mapping[str, Sequence[int]]
    ) -> Arrays:
        """The items' values, which are dicts of arrays of these `shapes`, stacked by prompt."""
        n_prompts = len(items) if self.wanted is None else len(self.wanted)
        arrays = {name: self.full((n_prompts, *shape), 0.0) for name, shape in shapes.items()}
        for item, value in self.each(stage, items, arrays):
            for name in shapes:
                arrays[name][item.number] = value[name]
        return arrays

    def only(self, stage: Stage, items: list[Item]) -> Arrays:
        """The value of a stage's only item, which is a dict of arrays."""
        arrays: Arrays = {}
        for _, value in self.each(stage, items, arrays):
            arrays |= {name: np.asarray(each) for name, each in value.items()}
        return arrays


class _Batch(NamedTuple):
    items: list[Item]
    experiment: Job.Part
    prepared: object


def _computed(
    compute: Callable[[Work], Sequence[Any]],
    memory: int | None,
    advance: Callable[[int], object] | None,
    model: Model,
    batch: _Batch,
) -> tuple[Sequence[Any], list[int]]:
    """A batch's values, and how often each edit fired. Only in this process is there a bar."""
    left = sum(item.steps for item in batch.items)

    def advanced(steps: int) -> None:
        nonlocal left
        left -= steps
        if advance:
            advance(steps)

    with budget_of(memory):
        values = compute(Work(model, *batch, advanced))
    advanced(left)
    return values, batch.experiment.firings


def _restore(state: Json, stored: Json) -> None:
    """Put a stored state back. A dict in it is filled in place, so it can be an object's `vars`."""
    for name, value in stored.items():
        if isinstance(state.get(name), dict):
            state[name].update(value)
        else:
            state[name] = value


def added(counts: Iterable[int], more: Iterable[int]) -> list[int]:
    return [a + b for a, b in zip_longest(counts, more, fillvalue=0)]
