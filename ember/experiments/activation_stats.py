"""The built-in observer: a norm, a maximum and hashes for each stage of each pass."""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import lru_cache
from hashlib import sha256
from itertools import chain, groupby
from typing import Any

import numpy as np

from ember._summary import summarize
from ember.errors import as_path
from ember.experiments.protocol import Event, Experiment, Outcome, Phase
from ember.formats.json_files import json_line, json_text
from ember.formats.output import check_writable, whole_file
from ember.formats.spool import Spool
from ember.formats.suffixes import check_suffix
from ember.plan.plan import ModelInfo
from ember.plan.sites import Site
from ember.plan.values import Floats

_SCHEMA_VERSION = 2
_LAYER_STAGES = ("before_layer", "after_attention", "after_mlp", "after_layer")

# These are plain tuples because a decode step makes and pickles them, and must stay fast.
# (phase, first position, number of tokens, sequence) of a pass.
_Pass = tuple[Phase, int, int, int]
# (site, shape, index of the array with its values) for each record. Records may share an array.
_Layout = list[tuple[str, tuple[int, ...], int]]
# An array's norm, largest magnitude and fingerprint.
_Figures = tuple[float, float, int]
# A pass, its records, each array's figures and hash, and the figures of each array's rows after
# position 0. Those are None in a pass that lacks that position.
_Readings = tuple[_Pass, _Layout, list[_Figures], list[bytes], list[_Figures] | None]


def _read(
    step: _Pass, layout: _Layout, arrays: list[memoryview], rest: list[_Figures] | None = None
) -> _Readings:
    digests = [sha256(each).digest() for each in arrays]
    return step, layout, list(map(summarize, arrays)), digests, rest


@lru_cache(maxsize=4096)
def _site_fields(site: str, shape: tuple[int, ...]) -> tuple[str, str]:
    """The JSON text that says where a record is, and the text that gives its shape."""
    layer, _, stage = site.rpartition(":")
    index = f'"layer_index": {layer}, ' if layer else ""
    return f'"stage": "{stage}", {index}', f'"shape": {list(shape)}, "dtype": "f32", '


def _as_json(readings: _Readings, number: Callable[[float], str]) -> list[str]:
    """Each record's JSON text. `json` is several times slower, and a token has 100 records."""
    (phase, start, count, sequence), layout, figures, digests, rest = readings
    extent = (
        f'"start_position": {start}, "input_token_count": {count}, '
        f'"sequence_length": {start + count}, '
    )
    measured = [
        f'"l2_norm": {number(norm)}, "abs_max": {number(largest)}, "fingerprint": {mark}, '
        f'"sha256": "{digest.hex()}", "sequence": {sequence}, '
        f'"l2_norm_without_first": {number(later[0])}, "abs_max_without_first": {number(later[1])}'
        for (norm, largest, mark), digest, later in zip(
            figures, digests, rest or figures, strict=True
        )
    ]
    records = []
    for site, shape, index in layout:
        place, kind = _site_fields(site, shape)
        records.append(f'{{"phase": "{phase}", {place}{extent}{kind}{measured[index]}}}')
    return records


def _finite_or_null(number: float) -> str:
    return repr(number) if math.isfinite(number) else "null"


class ActivationStats(Experiment):
    """Records a norm, a maximum and hashes of the values at the main sites of every pass.

    The sites are each layer's "before_layer", "after_attention", "after_mlp" and "after_layer", and
    then "before_logits" and "after_logits". The run keeps its bits. Records wait in a temporary
    file until they are asked for, so a long run does not fill memory.

    Args:
        path: A JSON file to write the records to when the call ends. By default, none is written.
    """

    name = "activation-stats"
    observation_only = True

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else as_path(path)
        if self.path is not None:
            check_writable(check_suffix(self.path, ".json"))
        self.records = []
        self._model: dict[str, object] = {}
        self._inputs: dict[int, tuple[int, int]] = {}

    def __repr__(self) -> str:
        target = "" if self.path is None else f", for {self.path}"
        return f"<ActivationStats, {self.n_records} record(s){target}>"

    @property
    def records(self) -> list[dict[str, Any]]:
        """A dict for each site, pass and sequence since the last prompts began.

        Its keys include `phase`, `stage`, `layer_index`, `shape`, `l2_norm`, `abs_max` and
        `sha256`. Position 0 often swamps the norm and the maximum, so `l2_norm_without_first` and
        `abs_max_without_first` give those of the other rows.
        """
        for readings in self._waiting:
            self._records += map(json.loads, _as_json(readings, json.dumps))
        self.records = self._records  # The setter empties the temporary file.
        return self._records

    @records.setter
    def records(self, records: list[dict[str, Any]]) -> None:
        self._records, self._waiting = records, Spool[_Readings]()
        self._n_waiting = 0

    @property
    def n_records(self) -> int:
        """The number of records. Unlike `len(records)`, this reads none into memory."""
        return len(self._records) + self._n_waiting

    def parameters(self) -> dict[str, object]:
        return {"output": self.path and self.path.name}

    def on_model_loaded(self, model: ModelInfo) -> None:
        self._model = {
            "family": model.architecture,
            "model_identifier": model.name,
            "architecture": model.architecture,
            "layer_count": model.n_layers,
            "hidden_size": model.hidden_size,
        }

    def sites(self, model: ModelInfo) -> list[str]:
        return [*(f"*:{stage}" for stage in _LAYER_STAGES), "before_logits", "after_logits"]

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        self.records = []

    def on_site(self, event: Event, values: Floats) -> None:
        first = 0
        for sequence, rows in groupby(event.sequences.tolist()):
            own = np.ascontiguousarray(values[first : first + len(list(rows))])
            positions = event.positions[first : first + len(own)]
            start, count = int(positions[-1]) + 1 - len(own), len(own)
            # A prefill's logit stages hold fewer rows than the pass, but describe the whole pass.
            if event.phase == "prefill" and event.site.layer is None:
                start, count = self._inputs[sequence]
            elif event.phase == "prefill":
                self._inputs[sequence] = start, count
            rest = None
            if positions[0] == 0:
                rest = [summarize(own[1:].data) if len(own) > 1 else (0.0, 0.0, 0)]
            step = event.phase, start, count, sequence
            self._keep(_read(step, [(str(event.site), own.shape, 0)], [own.data], rest))
            first += len(own)

    def _keep(self, readings: _Readings) -> None:
        if n_records := len(readings[1]):
            self._waiting.append(readings)
            self._n_waiting += n_records

    def _step_reader(self, values: dict[Site, Floats]) -> Callable[[int, int], None]:
        """A function of (position, sequence) that records a whole decode step from these arrays.

        The arrays have one row and are refilled by each step, so the pass need not stop at every
        site.
        """
        layout: _Layout = []
        arrays: list[memoryview] = []
        for site, row in values.items():
            # A layer's input is the output of the one before it, unless a loop has dropped streams.
            if not arrays or site.stage != "before_layer" or row.shape != layout[-1][1]:
                arrays.append(row.data)
            layout.append((str(site), row.shape, len(arrays) - 1))
        return lambda at, sequence: self._keep(_read(("decode", at, 1, sequence), layout, arrays))

    def on_generation_complete(self, outcome: Outcome) -> None:
        if self.path is None:
            return
        report = {
            "schema_version": _SCHEMA_VERSION,
            "experiment": self.name,
            "observation_only": self.observation_only,
            "model": self._model,
            "generation": asdict(outcome),
            "records": [],
        }
        opening, _, closing = json_text(report).rpartition("[]")
        with whole_file(self.path) as draft, draft.open("w") as file:
            file.write(f"{opening}[")
            lines = chain(
                map(json_line, self._records),
                (",\n    ".join(_as_json(each, _finite_or_null)) for each in self._waiting),
            )
            file.writelines(f"{',' if i else ''}\n    {line}" for i, line in enumerate(lines))
            file.write(f"\n  ]{closing}")
