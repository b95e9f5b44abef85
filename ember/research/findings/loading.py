"""`load_result`: from a result file to the object that was saved."""

import json
import os
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ember import EmberError, Manifest, Model
from ember.api.model import record_of
from ember.audit.recorded_model import other_engine, other_files, under_this_reading
from ember.errors import as_path, brief
from ember.experiments.snapshot import Snapshot
from ember.formats.json_files import Json, read_json
from ember.formats.output import as_input
from ember.readings import as_recorded
from ember.records.exact_json import read_array
from ember.records.models import Spellings
from ember.records.origin import Savable, with_origin
from ember.records.result_file import FORMAT, FORMAT_VERSION, DamagedResult, read_origin
from ember.research.circuits.circuit import Circuit
from ember.research.circuits.pairs import read_pairs
from ember.research.findings.axes import check_shapes
from ember.research.findings.recomputing import rebuilt_metric
from ember.research.findings.restoring import restored
from ember.research.prompts import require_model

SCHEMA_PATH = Path(__file__).parents[2] / "audit" / "result.schema.json"

# Keys that only a subcommand's --json report has.
_REPORTS = {"schema_version", "model", "precision"}, {"schema_version", "perplexity"}


def read_record(path: Path) -> Json:
    """The JSON of what may be a manifest or a result file. ember's other files are refused."""
    if os.path.isdir(path) or _start_of(path).startswith((b"GGUF", b"[")):  # noqa: PTH112
        Manifest.load(path)  # It says what this is instead, without reading a whole model.
    document = read_json(path)
    if any(document.keys() >= keys for keys in _REPORTS) and "execution" not in document:
        raise EmberError(
            f"{path} is the result of a research job as --json reports it, which lacks some of "
            "the settings. Run the same command with --save FILE, and give that file"
        )
    return document


def _start_of(path: Path) -> bytes:
    """Nothing for a pipe, which can be read only once."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113
        return b""
    with path.open("rb") as file:
        return file.read(256).lstrip()


def is_result(document: Json) -> bool:
    """Whether this JSON is a result file, even a damaged one."""
    return document.get("format") == FORMAT or document.keys() >= {"job", "values"}


@cache
def _validator() -> Any:
    import jsonschema  # 0.1 s, which only readers of results should pay.

    usual = jsonschema.Draft202012Validator
    # JSON Schema counts 1.0 as an integer, but it is no index.
    types = usual.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    extend: Callable[..., Any] = jsonschema.validators.extend
    return extend(usual, type_checker=types)(json.loads(SCHEMA_PATH.read_bytes()))


def _check_schema(document: Json) -> None:
    if isinstance(document.get("tokens"), dict):  # A lens has a whole vocabulary, which is slow.
        document = document | {"tokens": {}}
    for error in _validator().iter_errors(document):
        field = error.json_path.removeprefix("$").removeprefix(".") or "the top level"
        problem = error.message.replace(repr(error.instance), reprlib.repr(error.instance))
        raise DamagedResult(field, problem)


def _with_arrays(value: Any, field: str) -> Any:
    if isinstance(value, list):
        return [_with_arrays(item, f"{field}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "dtype" not in value:
        return {key: _with_arrays(item, f"{field}.{key}") for key, item in value.items()}
    try:
        return read_array(value)
    except EmberError as error:
        raise DamagedResult(field, error) from error


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts a file's name before any message about its fields."""
    try:
        yield
    except DamagedResult as error:
        raise EmberError(f"{source} {error}") from error


def result_in(document: Json, path: Path) -> Savable:
    if not is_result(document):
        kind = "a run manifest" if "execution" in document else "JSON of another kind"
        raise EmberError(f"{path} is {kind}, and not a file from result.save or --save")
    if type(version := document.get("format_version")) is int and version > FORMAT_VERSION:
        raise EmberError(
            f"{path}: format_version is {version}, but this ember reads up to {FORMAT_VERSION}: "
            "upgrade ember"
        )
    with naming(path):
        _check_schema(document)
        origin = read_origin(document, as_input(path, "result"), Snapshot)
        values = _with_arrays(document["values"], "values")
        check_shapes(origin, values)
        return with_origin(restored(origin, values), origin)


def as_result(given: object) -> Savable:
    """A result, or the path of one."""
    if isinstance(given, str | os.PathLike):
        return result_in(read_record(as_path(given)), as_path(given))
    if not isinstance(given, Savable):
        raise EmberError(
            f"expected a path, or a result that has save, not {brief(given)}. A batch must be "
            "whole, and a single run is replayed from its manifest"
        )
    if given.origin.arguments is None:
        raise EmberError(f"this is one item of a {given.origin.job}: give the whole list")
    return given


def _runnable(circuit: Circuit, model: Model) -> Circuit:
    origin = circuit.origin
    assert origin.arguments is not None
    prefix = "held_out_" if "held_out_clean" in origin.prompts else ""
    metric = rebuilt_metric(origin.arguments.metrics[f"{prefix}metric"], f"{prefix}metric")
    sides = origin.prompts[f"{prefix}clean"], origin.prompts[f"{prefix}corrupt"]
    pairs, _ = read_pairs(model, *sides, metric)
    origin.spellings = Spellings(record_of(model), origin.spellings.known)  # For other pairs.
    return with_origin(replace(circuit, _model=model, _pairs=pairs), origin)


def load_result(path: str | os.PathLike[str], model: Model | None = None) -> Any:
    """Read what a result's `save`, or a subcommand's `--save`, wrote. No code is run or imported.

    Args:
        path: The result file.
        model: Needed only to run a `Circuit`, as `faithfulness` does. It must be the model that
            made the result.

    Returns:
        An object of the class that was saved, with the same bits. Its `origin` has the model's
        name and hash, the prompts and the settings.
    """
    result = as_result(as_path(path))
    if model is None:
        return result
    require_model(model)
    recorded = result.origin.model.describe()
    with as_recorded(recorded["runtime"]):
        model = under_this_reading(model if "saes" in recorded else model.unspliced())
        causes, n_harmless = other_files(recorded, model)
        causes += other_engine(recorded["runtime"], model)
        if len(causes) > n_harmless:
            raise EmberError(f"{path} was not made by this model: {'; '.join(causes)}")
        return _runnable(result, model) if isinstance(result, Circuit) else result
