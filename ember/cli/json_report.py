"""The --json file of a research command. It is written piece by piece, since it can be large."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ember
from ember.api.access import parts_of
from ember.experiments import AnyExperiment, Job
from ember.formats.json_files import Json, entry_for, json_line
from ember.formats.output import whole_file
from ember.formats.recorded_paths import with_relative_paths
from ember.records.exact_json import indented


def fields_of(result: Any) -> Json:
    """The public fields of a dataclass. Arrays are not copied."""
    names = (field.name for field in dataclasses.fields(result))
    return {name: getattr(result, name) for name in names if not name.startswith("_")}


def figures_of(result: Any) -> Json:
    """What a report has by default: the ids of the prompts, the job's settings, and the fields."""
    tokens: Json = {
        "tokens" if name in ("prompt", "prompts") else f"{name}_tokens": ids
        for name, ids in result.origin.prompts.items()
    }
    return {**tokens, **result.origin.settings, **fields_of(result)}


def _pieces(value: Any, indent: str) -> Iterator[str]:
    """The text of `value`. An array is turned into Python's numbers one row at a time."""
    if dataclasses.is_dataclass(value):
        value = fields_of(value)
    elif isinstance(value, np.ndarray):
        value = list(value) if value.ndim > 1 else value.tolist()
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    if all(isinstance(item, float | int | str | None) for item in items):
        yield json_line(value)
    else:
        yield from indented(value, indent, _pieces)


def describe_run(model: ember.Model, experiment: AnyExperiment) -> Json:
    """The keys that head a report."""
    about = parts_of(model).identity.location
    about |= entry_for("adapters", model.adapters) | entry_for("saes", model.saes)
    if "long_rope" in model.arithmetic:
        about["long_rope"] = True
    described = Job(model, experiment).describe()
    return {"model": about, "precision": model.precision, "experiment": described}


def write_report(path: Path, head: Json, figures: Json) -> None:
    """Only `head` may name files, since their paths are made relative in a copy of it."""
    report = {"schema_version": 1} | with_relative_paths(head, path.parent) | figures
    with whole_file(path) as draft, draft.open("w", encoding="ascii") as file:
        file.writelines(_pieces(report, ""))
        file.write("\n")
