"""`load_result`: from a result file to the object that was saved, by its job's declaration."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Union, get_args

import msgspec

from ember import Completion, EmberError, Manifest, Model
from ember.api.access import require_model
from ember.api.batches import Items, loaded_items
from ember.audit.recorded_model import other_engine, other_files, under_this_reading
from ember.backends.capacity import claim_memory
from ember.errors import as_path, brief
from ember.formats.json_files import Json, read_json, start_of
from ember.formats.output import as_input
from ember.readings import as_recorded
from ember.records import envelope
from ember.records.fields import Axes, DamagedResult, require_below
from ember.records.origin import Origin
from ember.records.result import Savable, require_whole, with_origin
from ember.records.result_file import FORMAT, FORMAT_VERSION, read_origin
from ember.records.schema import Restorer, check, closed, file_type
from ember.research.jobs.probe import Probe
from ember.research.runnable import Runnable, runnable
from ember.research.runner.declaration import JOBS, Declaration

# Keys that only a subcommand's --json report has.
_REPORTS = {"schema_version", "model", "precision"}, {"schema_version", "perplexity"}
_READING_FACTOR = 3  # Reading a file holds its bytes, its text and its values.


def read_record(path: Path) -> Json:
    """The JSON of what may be a manifest or a result file. ember's other files are refused."""
    if os.path.isdir(path) or start_of(path).startswith((b"GGUF", b"[")):  # noqa: PTH112
        Manifest.load(path)  # This raises an error that names the kind of file, and reads little.
    if os.path.isfile(path):  # noqa: PTH113
        claim_memory(_READING_FACTOR * path.stat().st_size, f"the contents of {path}")
    document = read_json(path)
    if any(document.keys() >= keys for keys in _REPORTS) and "execution" not in document:
        raise EmberError(
            f"{path} is the result of a research job as --json reports it, which lacks some of "
            "the settings. Run the same command with --save FILE, and give that file"
        )
    return document


def is_result(document: Json) -> bool:
    """Whether this JSON is a result file, even a damaged one."""
    return document.get("format") == FORMAT or document.keys() >= {"job", "values"}


def _items_of(job: Declaration) -> Any:
    """The type of a batch's list of items."""
    [item] = get_args(job.hints["return"]) or [Completion]
    return Annotated[list[item], Axes("item")]  # type: ignore[valid-type]


@cache
def _document_type(job: Declaration) -> Any:
    is_batch, prompts = issubclass(job.result_class, Items), {}
    for name, reads in job.prompts.items():
        least = 0 if is_batch and not reads.is_one else 1
        count = msgspec.Meta(min_length=least, max_length=1 if reads.is_one else None)
        prompts[name] = Annotated[list[envelope.Prompt], count]
    metrics = {name: envelope.Metric for name in job.hints if name.endswith("metric")}
    settings = {name: file_type(stored.kind) for name, stored in job.settings.items()}
    optional = [name for name in (*prompts, *metrics) if job.is_optional(name)]
    optional += [name for name, stored in job.settings.items() if stored.optional]
    sections: dict[str, Json] = {"prompts": prompts, "metrics": metrics, "settings": settings}
    types = {name: closed(f"{job.name}_{name}", each, optional) for name, each in sections.items()}
    if is_batch:
        types["values"] = closed(f"{job.name}_values", {"items": file_type(_items_of(job))})
    else:
        types["values"] = file_type(job.values.kind)
    if "extraction" in settings:
        types |= {"model": envelope.ExtractedModel, "tokenizer": envelope.ExtractedTokenizer}
    steps = list[envelope.Step]
    types["experiment"] = Annotated[
        steps, msgspec.Meta(max_length=None if "experiment" in job.hints else 0)
    ]
    if "variants" in job.hints:
        types["variants"] = Annotated[list[list[envelope.Step]], msgspec.Meta(min_length=1)]
    return msgspec.defstruct(
        job.name, types.items(), bases=(envelope.Envelope,), kw_only=True, tag=job.name
    )


def _saved_jobs() -> dict[str, Declaration]:
    return {name: job for name, job in JOBS.items() if issubclass(job.result_class, Savable)}


def result_schema() -> Json:
    """The JSON Schema of the files that a result's `save` writes, with an entry for each job."""
    return msgspec.json.schema(Union[tuple(map(_document_type, _saved_jobs().values()))])  # noqa: UP007


@contextmanager
def naming_file(source: object) -> Iterator[None]:
    """Puts a file's name before any message about its fields."""
    try:
        yield
    except DamagedResult as error:
        raise EmberError(f"{source} {error}") from error


def result_in(document: Json, path: Path) -> Savable:
    if not is_result(document):
        other = "a run manifest" if "execution" in document else "JSON of another kind"
        raise EmberError(f"{path} is {other}, and not a file from result.save or --save")
    if type(version := document.get("format_version")) is int and version > FORMAT_VERSION:
        raise EmberError(
            f"{path}: format_version is {version}, but this ember reads up to {FORMAT_VERSION}: "
            "upgrade ember"
        )
    with naming_file(path):
        name = document.get("job")
        job = JOBS.get(name) if isinstance(name, str) else None
        if job is None or not issubclass(job.result_class, Savable):
            raise DamagedResult("job", f"{brief(name)} is not one of this ember's jobs")
        check(document, _document_type(job))
        origin = read_origin(document, as_input(path, "result"))
        restorer = Restorer(origin, _known_sizes(origin))
        _check_arguments(job, origin, restorer)
        if issubclass(kind := job.result_class, Items):
            items = restorer.restored(_items_of(job), document["values"]["items"], "values.items")
            return loaded_items(kind, items, origin)
        values = restorer.restored(job.values.kind, document["values"], "values")
        result: Savable = job.values.given(values) if job.values.given else values
        return with_origin(result, origin)


def _known_sizes(origin: Origin) -> dict[str, int]:
    """The lengths of the axes that the prompts and the model decide."""
    info, variants = origin.model.info, origin.arguments.variants
    sizes = {"item": origin.n_items, "token": info.vocab_size, "site": info.n_layers + 1}
    if origin.n_prompts:
        sizes["prompt"] = origin.n_prompts
    if "prompt" in origin.prompts:
        sizes |= dict.fromkeys(("position", "query", "key"), len(origin.prompts["prompt"][0]))
    return sizes | ({"variant": len(variants)} if variants else {})


def _check_arguments(job: Declaration, origin: Origin, restorer: Restorer) -> None:
    """Checks that the metrics, the corrupt prompts and the positions fit the prompts."""
    for name, value in origin.settings.items():
        restorer.restored(job.settings[name].kind, value, f"settings.{name}")
    for prefix in ("", "held_out_"):
        first = origin.prompts.get(f"{prefix}clean", [] if prefix else origin.main_prompts)
        metric = origin.arguments.metrics.get(f"{prefix}metric", {}).get("by_prompt")
        corrupt = origin.prompts.get(f"{prefix}corrupt")
        if f"{prefix}clean" in origin.prompts and not (metric and corrupt):
            raise DamagedResult(f"prompts.{prefix}clean", "it has no corrupt prompts, or no metric")
        if metric and len(metric) != len(first):
            raise DamagedResult(f"metrics.{prefix}metric", f"it is not of {len(first)} prompts")
        if corrupt and list(map(len, corrupt)) != list(map(len, first)):
            raise DamagedResult(f"prompts.{prefix}corrupt", "they do not fit the clean prompts")
    lengths = list(map(len, origin.main_prompts))
    for number, each in enumerate(origin.arguments.metrics.get("metric", {}).get("by_prompt", ())):
        require_below("metrics.metric", each.get("positions"), lengths[number])
        lengths[number] += len(each.get("answer", ())[1:])  # A slice or a role goes on into it.
    for own, length in zip(origin.settings.get("positions") or (), lengths, strict=False):
        require_below("settings.positions", own if isinstance(own, list) else [own], length)


def as_result(given: object) -> Savable:
    """The result that is given, or the one that is loaded from a given path."""
    if isinstance(given, str | os.PathLike):
        return result_in(read_record(as_path(given)), as_path(given))
    if not isinstance(given, Savable):
        raise EmberError(
            f"expected a path, or a result that has save, not {brief(given)}. A batch must be "
            "whole, and a single run is replayed from its manifest"
        )
    if not given.origin.is_savable:
        raise EmberError(f"this is one item of a {given.origin.job}: give the whole list")
    require_whole(given)
    return given


def load_result(path: str | os.PathLike[str], model: Model | None = None) -> Any:
    """Read what a result's `save`, or a subcommand's `--save`, wrote. No code is run or imported.

    Args:
        path: The result file.
        model: Needed only to run more, as a circuit's `faithfulness` and a graph's `verify` do. It
            must be the model that made the result.

    Returns:
        An object of the class that was saved, with the same bits. Its `origin` has the model's
        name and hash, the prompts and the settings.
    """
    result = as_result(as_path(path))
    if model is None:
        return result
    require_model(model)
    if isinstance(result, Probe):  # A probe has no use for a model.
        return result
    recorded = result.origin.model.describe()
    with as_recorded(recorded["runtime"]):
        model = under_this_reading(model if "saes" in recorded else model.unspliced())
        causes, harmless = other_files(recorded, model)
        causes += other_engine(recorded["runtime"], model)
        if causes:
            raise EmberError(f"{path} was not made by this model: {'; '.join(harmless + causes)}")
        return runnable(result, model) if isinstance(result, Runnable) else result
