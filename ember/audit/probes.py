"""Replays a probe, which reads an extraction and needs no model."""

import os
from pathlib import Path

import numpy as np

from ember import EmberError, Model
from ember.audit.differences import Replay, count_numbers, differences, verdict
from ember.formats.json_files import Json
from ember.records.origin import Origin
from ember.records.result import values_of
from ember.research.extraction.directory import Extraction
from ember.research.jobs.probe import Probe, probe_again

# scikit-learn's sums depend on the CPU, so fitted numbers may differ by this share of the largest.
_ROUNDING = 1e-4
_SOURCES = {
    "extraction": "another extraction: its activations are not those that were probed",
    "rows_sha256": "another extraction: its samples, positions, edits, labels or groups differ",
}


def require_same_rows(saved: Origin, other: Origin) -> None:
    """Refuses two probes that differ in more than their model."""
    key = "rows_sha256"
    if other.job == saved.job and saved.settings.get(key) != other.settings.get(key):
        raise EmberError(
            f"these results are not of one job, since the second is of {_SOURCES[key]}"
        )


def probed_again(saved: Probe, given: object) -> Probe:
    """The same probe on the `given` extraction or its directory, or else on the recorded one."""
    settings = saved.origin.settings
    if given is None and not (given := settings["extraction"]["path"].file).is_dir():
        raise EmberError(f"cannot find the extraction {given}: give its directory as the model")
    if isinstance(given, str | os.PathLike) and (Path(given) / "manifest.json").is_file():
        given = Extraction(given)
    if not isinstance(given, Extraction):
        raise EmberError(
            "a probe reads an extraction, and no model: give a run directory. For another model, "
            "extract the same samples with it first"
        )
    again: Probe = probe_again(given, **settings)
    return again


def _is_rounding(old: object, new: object) -> bool:
    """Whether two arrays of fitted numbers differ, but only in their last digits."""
    if not (isinstance(old, np.ndarray) and isinstance(new, np.ndarray)):
        return False
    if old.shape != new.shape or old.dtype.kind != "f":
        return False
    return bool(0 < np.abs(old - new).max() <= _ROUNDING * np.abs(old).max())


def _flat(result: Probe) -> Json:
    values = values_of(result)
    return {f"directions.{site}": x for site, x in values.pop("directions").items()} | values


def replay_probe(result: Probe, given: object) -> Replay:
    """`given` may also be a loaded model, which must be the one that the rows came from."""
    origin, causes = result.origin, []
    if isinstance(given, Model):
        if given.sha256 != origin.model.sha256:
            causes.append(f"another model: the rows are of {origin.model.name}")
        given = None
    again = probed_again(result, given)
    old, new = (each.origin.settings for each in (result, again))
    old, new = (each | {"extraction": each["extraction"]["sha256"]} for each in (old, new))
    causes += [cause for key, cause in _SOURCES.items() if old[key] != new[key]]
    if again.origin.model.sha256 != origin.model.sha256:
        causes.append(f"another model: the extraction is of {again.origin.model.name}")
    saved, computed, notes = _flat(result), _flat(again), []
    fitted = (key for key in saved if not key.endswith("targets"))
    if rounded := [key for key in fitted if _is_rounding(saved[key], computed.get(key))]:
        n_rounded = sum(computed.pop(key).size for key in rounded)
        saved = {key: x for key, x in saved.items() if key not in rounded}
        notes.append(
            f"{n_rounded:,} other value(s) agree to {_ROUNDING:g} of their size, since "
            "scikit-learn's last bits depend on the CPU and on its version"
        )
    found = list(differences(saved, computed, "values"))
    causes += [each.told("file") for each in found[:1]]
    field = found[0].where if found else None
    outcome = Replay(causes, notes=notes, values_checked=count_numbers(saved), field=field)
    return verdict(outcome, [], origin.is_altered)
