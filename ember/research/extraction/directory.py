"""A finished run directory: reading it, and checking it."""

import json
import os
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, cast

import numpy as np

from ember import Site
from ember.errors import EmberError, as_path, brief, flag
from ember.formats.delimited import field_key
from ember.formats.json_files import Json, read_json
from ember.formats.mapped_file import sha256_at
from ember.formats.rows import Row
from ember.plan.values import Floats
from ember.research.extraction.fields import FIELDS_VERSION
from ember.research.extraction.samples import SCHEMA_VERSION, Fnv1a
from ember.research.extraction.sparse import ENTRY, STORAGE, Entries, dense

LAYOUT = "ember.layer_sharded_npy.v1"


def array_path(name: str) -> str:
    """The path, within a run, of the array of a site or of "logits"."""
    site = Site(name)
    if site.stage == "after_layer":
        return f"layers/layer_{site.layer:04}.npy"
    if site.layer is not None:
        return f"sites/{site.stage}_{site.layer:04}.npy"
    return "logits.npy" if name == "logits" else f"sites/{name}.npy"


class Extraction:
    """A run directory. `run["4:after_layer"]` and `run["logits"]` are read-only mapped arrays."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path)
        if not self.path.exists() and Path(f"{self.path}.partial").is_dir():
            raise EmberError(f"{self.path} is unfinished: run the same extraction again to resume")
        self.manifest = read_json(self.path / "manifest.json")
        found = self.manifest.get("schema_version"), self.manifest.get("layout")
        if found != (SCHEMA_VERSION, LAYOUT):
            raise self._error(
                f"its manifest has schema_version {found[0]} and layout {found[1]!r}, "
                f"but this ember reads {SCHEMA_VERSION} and {LAYOUT!r}"
            )
        self._kinds = ["samples", "tokenization", "positions"]
        if "fields_path" in self.manifest:
            self._kinds.append("fields")
            if (version := self.manifest.get("fields_version")) != FIELDS_VERSION:
                raise self._error(
                    f"its manifest has fields_version {version}, but this ember reads "
                    f"{FIELDS_VERSION}"
                )
        try:
            contract = self.manifest["tensor_contract"]
            self._arrays: dict[str, Json] = {
                f"{entry['layer_index']}:after_layer": entry for entry in contract["layers"]
            } | {entry["site"]: entry for entry in contract.get("sites", ())}
            if contract.get("logits"):
                self._arrays["logits"] = contract["logits"]
        except (AttributeError, KeyError, TypeError) as error:
            raise self._error(f"its manifest's tensor_contract is damaged: {error!r}") from error

    def __repr__(self) -> str:
        n_samples = self.manifest.get("sample_count")
        return f"<Extraction at {self.path}: {n_samples} sample(s) of {brief(self.names)}>"

    def _error(self, problem: str) -> EmberError:
        return EmberError(f"{self.path} is not a valid run: {problem}")

    def _file(self, name: object) -> Path:
        relative = Path(str(name))
        if relative.is_absolute() or ".." in relative.parts:
            raise self._error(f"the path {name} leads outside it")
        if not (self.path / relative).is_file():
            raise self._error(f"{name} is missing")
        return self.path / relative

    @property
    def names(self) -> list[str]:
        """The run's sites, and "logits" if it has them."""
        return list(self._arrays)

    def _stored(self, name: str) -> tuple[Json, Any]:
        """The array's entry in the manifest, and its file."""
        if (entry := self._arrays.get(Site(name).tidied)) is None:
            raise EmberError(f"{self.path} has no {name!r}, only {', '.join(self._arrays)}")
        if (storage := entry.get("storage")) not in (None, STORAGE):
            raise self._error(f"{name} is stored as {storage!r}, but this ember reads {STORAGE!r}")
        try:
            array = np.load(self._file(entry.get("path")), mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise self._error(f"{entry['path']} cannot be read: {error}") from error
        if storage and (array.ndim, array.dtype) != (1, ENTRY):
            raise self._error(f"{entry['path']} is not a list of rows, features and values")
        if not storage and (list(array.shape), array.dtype.str) != (entry.get("shape"), "<f4"):
            raise self._error(f"{entry['path']} is not float32 of shape {entry.get('shape')}")
        return entry, array

    def __getitem__(self, name: str) -> Floats:
        """The array of a site or of "logits". It is mapped, but for features, which are sparse."""
        entry, array = self._stored(name)
        try:
            rows: Floats = dense(array, entry["shape"]) if "storage" in entry else array
        except MemoryError:
            raise EmberError(f"{name} does not fit in memory as a whole: use sparse()") from None
        except IndexError as error:
            raise self._error(f"{entry['path']} does not fit its shape: {error}") from error
        return rows

    def sparse(self, name: str) -> Entries:
        """The features of the site `name` that are not 0.

        Returns:
            A mapped array with the fields `row`, `feature` and `value`.
        """
        entry, array = self._stored(name)
        if "storage" not in entry:
            raise EmberError(f"{name} is not stored sparsely: only features are")
        return cast(Entries, array)

    def _lines(self, kind: str) -> Iterator[Any]:
        path = self._file(self.manifest.get(f"{kind}_path"))
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield dict(json.loads(line))
                except (TypeError, ValueError) as error:
                    raise self._error(
                        f"{path.name}, line {number}, is not a JSON object"
                    ) from error

    def samples(self) -> Iterator[Json]:
        """For each sample, its rows of the JSON Lines files together."""
        files = map(self._lines, self._kinds)
        for index, rows in enumerate(zip_longest(*files)):
            if None in rows:
                raise self._error(f"one of its JSON Lines files ends after {index} rows")
            merged: Json = {key: value for row in rows for key, value in row.items()}
            expected = merged | {"sample_index": index, "schema_version": SCHEMA_VERSION}
            for key, value in (item for row in rows for item in row.items()):
                if value != expected[key]:
                    raise self._error(f"line {index + 1} of its JSON Lines files has a wrong {key}")
            yield merged

    def field(self, name: str) -> list[Any]:
        """For each sample, its field `name`, such as "label", or None if it has none."""
        if "fields" not in self._kinds:
            raise EmberError(f"{self.path} is from an earlier ember, which kept no other fields")
        values, names = [], dict[str, None]()
        for row in self._lines("fields"):
            if not isinstance(fields := row.get("fields"), dict):
                raise self._error("a line of its fields file has no fields")
            values.append(Row.of(0, str(self.path), fields).get(str(name)))
            names |= dict.fromkeys(fields)
        if field_key(name) not in map(field_key, names):
            raise EmberError(f"{self.path} has no field {name!r}, only {list(names)!r:.200}")
        return values


def _check_samples(run: Extraction) -> tuple[int, int]:
    """Returns the number of samples, and of a site's rows."""
    order, n_samples, n_rows = Fnv1a(), 0, 0
    for sample in run.samples():
        n_samples += 1
        prompt, count = sample.get("prompt"), sample["token_count"]
        chosen = sample["selected_token_positions"]
        for field, holds in {
            "prompt_hash": prompt is None or str(Fnv1a(prompt)) == sample["prompt_hash"],
            "token_count": "token_ids_hash" in sample or count == len(sample["token_ids"]),
            "selected_token_positions": chosen and all(0 <= at < count for at in chosen),
            "first_row": sample.get("first_row", n_rows) == n_rows,
        }.items():
            if not holds:
                raise run._error(f"line {n_samples} of its JSON Lines files has a wrong {field}")
        order.update(f"{sample['sample_id']}\t{sample['prompt_hash']}\n")
        n_rows += len(chosen) if sample["pooling"] == "none" else 1
    for key, actual in (("sample_count", n_samples), ("sample_order_hash", str(order))):
        if run.manifest[key] != actual:
            raise run._error(
                f"the manifest's {key} is {run.manifest[key]}, but the rows give {actual}"
            )
    return n_samples, n_rows


def _check_files(run: Extraction) -> None:
    checksums = read_json(run._file(run.manifest["checksums_path"]))
    required = [run.manifest[f"{kind}_path"] for kind in run._kinds]
    for name in required + [entry["path"] for entry in run._arrays.values()]:
        if name not in checksums:
            raise run._error(f"it has no checksum for {name}")
    for name, expected in checksums.items():
        if sha256_at(run._file(name)) != expected:
            raise run._error(f"{name} has changed: its SHA-256 is not the recorded one")


def validate_run(path: str | os.PathLike[str], require_layers: bool = False) -> Json:
    """Check every row, shape and hash of an extraction, and raise an error at the first fault.

    Args:
        path: The run directory.
        require_layers: Count it as a fault if no layer's output was extracted.

    Returns:
        A summary, as `ember validate-run` prints it.
    """
    run, require_layers = Extraction(path), flag("require_layers", require_layers)
    try:
        n_samples, n_rows = _check_samples(run)
        for name in run.names:
            found = run._stored(name)[0]["shape"][0]
            if found != (expected := n_samples if name == "logits" else n_rows):
                raise run._error(f"{name} has {found} rows, not {expected}")
        _check_files(run)
        report = read_json(run._file(run.manifest["report_path"]))
        if report["status"] != "complete":
            raise run._error(f"its status is {report['status']!r}")
        n_layers = len(run.manifest["tensor_contract"]["layers"])
        if require_layers and not n_layers:
            raise run._error("it has no layers")
        return {
            "schema_version": 1,
            "kind": "validate_run",
            "status": "pass",
            "run_dir": run.path.resolve().name,
            "artifact_kind": run.manifest["artifact_kind"],
            "backend": run.manifest["backend"]["name"],
            "sample_count": n_samples,
            "layer_count": n_layers,
            "sites": [name for name in run.names if name != "logits"],
            "logits_present": "logits" in run.names,
            "sample_order_hash": run.manifest["sample_order_hash"],
            "markers": {
                "experiment": (run.manifest.get("experiment") or {}).get("name"),
                "non_finite_values": report.get("non_finite_values"),
            },
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise run._error(f"a field is missing or of the wrong kind: {error!r}") from error
    except OSError as error:
        raise EmberError(f"cannot read {error.filename}: {error.strerror}") from error
