"""Calls a result's job again, with the arguments that its origin records."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from ember import Completion, EmberError, Model, Run, SamplerChain, Score, Site
from ember.audit.recorded_files import find_here
from ember.experiments import AnyExperiment, Job, PerPrompt
from ember.experiments.snapshot import Snapshot
from ember.formats.json_files import Json, array_from_json
from ember.records.origin import Arguments, Origin, Savable, Steps
from ember.records.result_file import DamagedResult
from ember.research import metrics
from ember.research.attention import attention_patterns, head_scores
from ember.research.attribution import direct_attribution
from ember.research.circuits.circuit import find_circuit
from ember.research.estimates import attribution_patching
from ember.research.extraction.directory import sha256_of
from ember.research.grids import ablation_sweep, patch_sweep
from ember.research.lens import logit_lens
from ember.research.metrics import AnyMetric, Metric
from ember.research.path_patching import path_patch
from ember.research.steering import ControlVector, strength_sweep
from ember.research.survey import survey_features
from ember.research.sweeps import sweep
from ember.research.token_scores import integrated_gradients, saliency
from ember.text.sampling import rebuild_chain

#: The jobs that can compute single cells, and those whose items are computed one by one.
SWEEPS = ("sweep", "patch_sweep", "ablation_sweep", "path_patch")
BATCHES = ("run_batch", "complete_batch", "score_batch", "strength_sweep")

# A file chooses among these, and can name no other code.
_JOBS: dict[str, Callable[..., Any]] = {
    job.__name__: job
    for job in (
        *(sweep, patch_sweep, ablation_sweep, path_patch, attribution_patching, direct_attribution),
        *(saliency, integrated_gradients, logit_lens, attention_patterns),
    )
}
_WITH_PROGRESS = (*SWEEPS, "attribution_patching", "direct_attribution", "integrated_gradients")
_WITHOUT_EXPERIMENT = ("find_circuit", "head_scores", "survey_features", "strength_sweep")


class Code(NamedTuple):
    """What the caller of a replay passes in, because it holds functions that no file stores."""

    metric: AnyMetric | None = None
    experiment: AnyExperiment = None
    variants: Sequence[AnyExperiment] | None = None


@contextmanager
def _reading(field: str) -> Iterator[None]:
    try:
        yield
    except EmberError as error:
        raise DamagedResult(field, error) from error


def _metric_of(entries: list[Json]) -> Metric:
    """One metric for all these prompts, which are of one kind."""
    kind = entries[0]["kind"]
    if kind == "log_probability":
        return metrics.log_probability(PerPrompt(each["answer"] for each in entries))
    if kind in ("loss", "kl_divergence"):
        return metrics.loss() if kind == "loss" else metrics.kl_divergence()
    right, wrong = ([each[side] for each in entries] for side in ("right", "wrong"))
    if kind == "probability_difference":
        return metrics.probability_difference(PerPrompt(right), PerPrompt(wrong))
    return metrics.logit_difference([token for [token] in right], [token for [token] in wrong])


def rebuilt_metric(described: Json, argument: str) -> AnyMetric:
    entries = described["by_prompt"]
    kinds = {each["kind"] for each in entries}
    if "code" in kinds:
        raise EmberError(f"the {argument} is a function of yours, which is never stored")
    if described["name"] == metrics.UNNAMED or len(kinds) > 1:
        return [_metric_of([each]) for each in entries]
    return _metric_of(entries)


def check_code(origin: Origin, code: Code, call: str) -> None:
    """That the caller has passed in all that is needed, and nothing that the job did not take.

    `call` shows how to pass it, with places for the `file` and the `code`.
    """
    arguments = origin.arguments
    assert arguments is not None
    needed = arguments.code()
    if missing := [name for name in needed if getattr(code, name) is None]:
        parts = " and ".join(f"{name} ({', '.join(needed[name])})" for name in missing)
        file = repr(str(origin.path)) if origin.path else "result"
        example = call.format(file=file, code="".join(f", {name}=..." for name in needed))
        raise EmberError(
            f"this result needs your own code for its {parts}, which ember never stores or "
            f"imports. Pass it in from Python: research.{example}"
        )
    taken = {"metric": bool(arguments.metrics), "variants": arguments.variants is not None}
    taken["experiment"] = origin.job not in _WITHOUT_EXPERIMENT
    for name, is_taken in taken.items():
        if not is_taken and getattr(code, name) is not None:
            raise EmberError(f"a {origin.job} takes no {name}")


@contextmanager
def _quietly() -> Iterator[None]:
    """The job gave its warnings when it first ran. A sample also leaves most edits unfired."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield


class Recomputation:
    def __init__(self, origin: Origin, model: Model, code: Code, progress: bool) -> None:
        assert origin.arguments is not None
        self._arguments: Arguments = origin.arguments
        self._job, self._prompts, self._settings = origin.job, origin.prompts, origin.settings
        self._model, self._code, self._progress = model, code, progress
        self._refuse_encoder_sites()

    def _refuse_encoder_sites(self) -> None:
        snapshots = self._arguments.experiment, *(self._arguments.variants or ())
        sites = [site for each in snapshots for site in Snapshot(list(each.describe())).sites]
        for site in map(Site, [*sites, *self._settings.get("capture", ())]):
            if site.encoder:
                raise EmberError(
                    f"a result holds the rows that an image or a clip became, so nothing at {site} "
                    "can be computed again. A run's manifest, from record=True, can replay that"
                )

    def _experiment(self) -> AnyExperiment:
        if self._code.experiment is not None:
            return self._code.experiment
        return _rebuilt(self._arguments.experiment, "experiment")

    def _variants(self) -> Sequence[AnyExperiment]:
        if self._code.variants is not None:
            return self._code.variants
        numbered = enumerate(self._arguments.variants or ())
        return [_rebuilt(variant, f"variants[{index}]") for index, variant in numbered]

    def _metric(self, argument: str = "metric") -> AnyMetric:
        """A circuit may have two. One that is passed in stands for the one that can be code."""
        if self._code.metric is not None and argument == self._arguments.last_metric:
            return self._code.metric
        return rebuilt_metric(self._arguments.metrics[argument], argument)

    def whole(self, **options: Any) -> Savable:
        """For any job but a batch. `options` go to a sweep."""
        others = {
            "find_circuit": self._circuit,
            "head_scores": self._head_scores,
            "survey_features": self._survey,
            "score": self._score,
        }
        with _quietly():
            return others[self._job]() if self._job in others else self._usual(options)

    @property
    def splits_by_prompt(self) -> bool:
        """Whether `some_prompts` works. An experiment that counts the prompts needs them all."""
        return (
            self._job in ("attribution_patching", "direct_attribution")
            and self._code.experiment is None
            and self._code.metric is None
            and Snapshot(list(self._arguments.experiment.describe())).treats_prompts_alike
        )

    def some_prompts(self, numbers: Sequence[int]) -> Savable:
        """The result for these prompts alone, without any verification."""

        def chosen(each: Sequence[Any]) -> list[Any]:
            return [each[number] for number in numbers]

        given: Json = {name: chosen(each) for name, each in self._prompts.items()}
        if self._job == "attribution_patching":
            positions = self._settings["positions"]
            given |= {"positions": positions and chosen(positions), "verify": 0}
        metric = self._arguments.metrics["metric"]
        some = metric | {"by_prompt": chosen(metric["by_prompt"])}
        with _quietly():
            return self._usual(given | {"metric": rebuilt_metric(some, "metric")})

    def _usual(self, options: Json) -> Savable:
        given: Json = self._settings | self._prompts | options
        for name in given.keys() & {"prompt", "baseline"}:
            [given[name]] = given[name]
        if "layers" in given and given["positions"] is not None:
            given["positions"] = PerPrompt(given["positions"])
        if isinstance(to := given.get("to"), list):
            given["to"] = [site if head is None else (site, head) for site, head in to]
        if self._arguments.metrics and "metric" not in given:
            given["metric"] = self._metric()
        if self._arguments.variants is not None:
            given["variants"] = self._variants()
        if self._job in _WITH_PROGRESS:
            given["progress"] = self._progress
        result: Savable = _JOBS[self._job](self._model, experiment=self._experiment(), **given)
        return result

    def _circuit(self) -> Savable:
        prompts = self._prompts
        options: Json = {**self._settings, "progress": self._progress}
        sides = prompts["clean"], prompts["corrupt"]
        circuit = find_circuit(self._model, *sides, metric=self._metric(), **options)
        if "held_out_clean" not in prompts:
            return circuit
        sides = prompts["held_out_clean"], prompts["held_out_corrupt"]
        return circuit.on(*sides, metric=self._metric("held_out_metric"))

    def _head_scores(self) -> Savable:
        return head_scores(self._model, progress=self._progress, **self._settings)

    def _survey(self) -> Savable:
        options: Json = {**self._settings, "progress": self._progress}
        if (corpus := options.pop("corpus", None)) is None:
            return survey_features(self._model, self._prompts["prompts"], **options)
        options |= {name: corpus[name] for name in ("field", "input_format")}
        return survey_features(self._model, self._corpus_file(corpus), **options)

    def _corpus_file(self, corpus: Json) -> Path:
        if (path := find_here(corpus)) and path.is_file() and sha256_of(path) == corpus["sha256"]:
            return path
        raise EmberError(
            f"settings.corpus, {corpus['path']}, is not on this machine with the SHA-256 "
            f"{corpus['sha256']}: put that file beside the result"
        )

    def _scored(self, number: int, tokens: list[int]) -> tuple[list[int], list[int] | None]:
        """The prompt, and any continuation."""
        length = self._settings["prompt_lengths"][number]
        return tokens[:length], tokens[length:] or None

    def _score(self) -> Savable:
        prompt, continuation = self._scored(0, self._prompts["prompt"][0])
        options = {name: self._settings[name] for name in ("window", "stride", "capture")}
        return self._model.score(prompt, self._experiment(), continuation=continuation, **options)

    def items(self, places: Sequence[int]) -> Sequence[Run | Completion | Score]:
        """Some of a batch's items. Each has the bits that it has among all the others."""
        with _quietly():
            if self._job == "strength_sweep":
                return self._steered(places)
            job, items = Job(self._model, self._experiment()), list[Any]()
            self._begin(job, prompts := self._prompts["prompts"])
            seeds = self._settings.get("seeds", [None] * len(prompts))
            for _, together in groupby(places, seeds.__getitem__):
                numbers = list(together)
                items += self._batch(numbers, [prompts[n] for n in numbers], job.part(numbers))
            job.finish(sum(len(prompts[place]) for place in places))
            return items

    def _begin(self, job: Job, prompts: list[list[int]]) -> None:
        if self._job == "score_batch":
            scored = list(map(self._scored, range(len(prompts)), prompts))
            job.begin([start for start, _ in scored], [end or [] for _, end in scored], 0)
        else:
            limit = self._settings.get("max_tokens")
            job.begin(prompts, max_tokens=None if limit is None else max(limit, 1))

    def _batch(
        self, numbers: list[int], prompts: list[list[int]], experiment: AnyExperiment
    ) -> Sequence[Run | Completion | Score]:
        model, settings, capture = self._model, self._settings, self._settings["capture"]
        if self._job == "run_batch":
            positions = settings["positions"]
            positions = positions and PerPrompt(positions[number] for number in numbers)
            logits = settings["logits"]
            return model.run_batch(prompts, capture, logits, experiment, positions=positions)
        if self._job == "score_batch":
            starts, ends = zip(*map(self._scored, numbers, prompts), strict=True)
            after = ends if any(ends) else None
            return model.score_batch(starts, experiment, continuations=after, capture=capture)
        options = {name: settings[name] for name in ("max_tokens", "stop", "logprobs", "capture")}
        sampler = self._sampler(numbers[0])
        return model.complete_batch(prompts, sampler=sampler, experiment=experiment, **options)

    def _sampler(self, place: int) -> SamplerChain | None:
        if (steps := self._settings["sampler"]) is None:
            return None
        with _reading("settings.sampler"):
            return rebuild_chain(steps, self._settings["seeds"][place])

    def _steered(self, places: Sequence[int]) -> list[Completion]:
        settings = self._settings
        with _reading("settings.directions"):
            arrays = {
                each["layer"]: array_from_json(each["array"]) for each in settings["directions"]
            }
            vector = ControlVector(arrays)
        [prompt], strengths = self._prompts["prompt"], [settings["strengths"][i] for i in places]
        limit, sampler = settings["max_tokens"], self._sampler(0)
        found = strength_sweep(self._model, prompt, vector, strengths, limit, sampler)
        return [found[strength] for strength in strengths]


def _rebuilt(steps: Steps, field: str) -> AnyExperiment:
    with _reading(field):
        return Snapshot(list(steps.describe())).rebuilt()
