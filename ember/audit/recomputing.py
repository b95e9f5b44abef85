"""Calls a result's job again, with the arguments that its origin records."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model, Site
from ember.audit.differences import Mismatch, differences
from ember.audit.lenses import recorded_lens
from ember.audit.recorded_model import Opening, StrPath, open_recorded
from ember.errors import is_many
from ember.experiments import AnyExperiment
from ember.experiments.patch import with_used_rows
from ember.experiments.snapshot import rebuilt, snapshot_of
from ember.formats.json_files import Json
from ember.records.fields import reading
from ember.records.models import vocabulary_sha256
from ember.records.origin import Origin, Steps
from ember.research.metrics import AnyMetric
from ember.research.runner.declaration import JOBS, checked_options
from ember.research.stored_metrics import rebuilt_metric


class Code(NamedTuple):
    """What the caller of a replay passes in, because it holds functions that no file stores."""

    metric: AnyMetric | None = None
    experiment: AnyExperiment = None
    variants: Sequence[AnyExperiment] | None = None


def code_of(
    metric: AnyMetric | None, experiment: AnyExperiment, variants: Iterable[AnyExperiment] | None
) -> Code:
    if variants is not None and not is_many(variants):
        raise EmberError(f"variants must be a list of experiments, not {variants!r:.100}")
    return Code(metric, experiment, None if variants is None else list(variants))


def check_code(origin: Origin, code: Code, call: str) -> None:
    """Checks that the caller has passed in all the code that the job took, and no other.

    `call` shows how to pass it, with places for the `file` and the `code`.
    """
    needed = origin.arguments.code()
    if missing := [name for name in needed if getattr(code, name) is None]:
        parts = " and ".join(f"{name} ({', '.join(needed[name])})" for name in missing)
        file = repr(str(origin.path)) if origin.path else "result"
        example = call.format(file=file, code="".join(f", {name}=..." for name in needed))
        raise EmberError(
            f"this result needs your own code for its {parts}, which ember never stores or "
            f"imports. Pass it in from Python: research.{example}"
        )
    for name, given in code._asdict().items():
        if given is not None and name not in JOBS[origin.job].hints:
            raise EmberError(f"a {origin.job} takes no {name}")


def _experiment(steps: Steps, field: str, given: AnyExperiment) -> AnyExperiment:
    described = steps.describe()
    _refuse_encoder_sites(step["site"] for step in described if "site" in step)
    if given is not None:
        return given
    with reading(field):
        return rebuilt(described)


def _refuse_encoder_sites(sites: Iterable[str]) -> None:
    for site in map(Site, sites):
        if site.encoder:
            raise EmberError(
                f"a result holds the rows that an image or a clip became, so nothing at {site} "
                "can be computed again. A run's manifest, from record=True, can replay that"
            )


def computed_again(
    origin: Origin,
    model: Model,
    code: Code,
    progress: bool | None,
    wanted: NDArray[np.bool_] | None = None,
) -> Any:
    """The result, or with `wanted` some parts of it. The job has given its warnings before."""
    job, arguments = JOBS[origin.job], origin.arguments
    _refuse_encoder_sites(origin.settings.get("capture", ()))
    given: Json = {}
    for name, described in arguments.metrics.items():
        # A circuit may have two metrics. One that is passed in stands for the one that can be code.
        is_passed = code.metric is not None and name == arguments.last_metric
        given[name] = code.metric if is_passed else rebuilt_metric(described)
    if "experiment" in job.hints:
        given["experiment"] = _experiment(arguments.experiment, "experiment", code.experiment)
    if "lens" in origin.settings:
        given["lens"] = recorded_lens(origin.settings["lens"])
    if "variants" in job.hints:
        given["variants"] = code.variants
        if code.variants is None:
            each = enumerate(arguments.variants or ())
            given["variants"] = [_experiment(steps, f"variants[{i}]", None) for i, steps in each]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # A sample also leaves most edits unfired.
        return job.again(origin, model, given, checked_options({"progress": progress}), wanted)


def open_model(
    origin: Origin,
    model: Model | StrPath | None,
    opening: Opening,
    check: Callable[[Model], None] = lambda model: None,
) -> Model:
    recorded = origin.model.describe()
    opened = open_recorded(recorded, model, opening, check)
    return opened if "saes" in recorded else opened.unspliced()  # Unedited, they change no bit.


def other_tokens(origin: Origin, model: Model) -> Iterator[str]:
    """Yields a cause if the recorded ids mean something else to this model."""
    recorded, shown = origin.model.describe()["tokenizer"], set(origin.spellings.known)
    if recorded["sha256"] != model.describe()["tokenizer"]["sha256"]:
        # Converters spell special tokens differently, so skip those in no prompt or answer.
        shown &= set(model.tokenizer.ordinary_ids())
    ids = sorted(origin.mentioned_ids() | shown)
    both = origin.token_bytes(ids), model.tokenizer.token_bytes(ids)
    for token, old, new in zip(ids, *both, strict=True):
        if old != new:
            old_text, new_text = (each.decode(errors="backslashreplace") for each in (old, new))
            yield f"another tokenizer: the id {token} was {old_text!r}, and is now {new_text!r}"
            return
    if recorded["vocabulary_sha256"] != vocabulary_sha256(model.tokenizer):
        yield "another tokenizer: its ordinary tokens do not have tokenizer.vocabulary_sha256"


def other_code(origin: Origin, code: Code, again: Origin) -> Iterator[Mismatch]:
    """Yields where the code that was passed in, or what the job made of it, is not as recorded."""
    arguments = origin.arguments
    if code.experiment is not None:
        steps = (
            with_used_rows(arguments.experiment.describe()),
            snapshot_of(code.experiment).describe(),
        )
        yield from differences(*steps, "experiment")
    if code.variants is not None:
        recorded = [with_used_rows(variant.describe()) for variant in arguments.variants or ()]
        passed = [snapshot_of(variant).describe() for variant in code.variants]
        yield from differences(recorded, passed, "variants")
    yield from differences(arguments.metrics, again.arguments.metrics, "metrics")
    yield from differences(origin.prompts, again.prompts, "prompts")
