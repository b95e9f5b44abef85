"""The built-in observer: a norm, a maximum and hashes for each stage of each pass."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember._summary import summarize
from ember.errors import as_path
from ember.experiments.protocol import Event, Experiment, Outcome, Phase
from ember.formats.json_files import json_line, json_text
from ember.formats.output import check_writable, whole_file
from ember.formats.spool import Spool
from ember.plan.ops import ModelInfo
from ember.plan.sites import Site

_SCHEMA_VERSION = 1
_LAYER_STAGES = ("before_layer", "after_attention", "after_mlp", "after_layer")

Floats = NDArray[np.float32]
# A pass's phase, start, count and sequence; then a site, its shape, its figures and its hash.
_Pass = tuple[Phase, int, int, int]
_Reading = tuple[str, tuple[int, ...], tuple[float, float, int], bytes]


def _read(site: Site, values: Floats) -> _Reading:
    return str(site), values.shape, summarize(values), hashlib.sha256(values).digest()  # type: ignore[arg-type]


def _as_json(step: _Pass, reading: _Reading, number: Callable[[float], str]) -> str:
    """Written out, because `json` takes five times as long, and a token has a hundred records."""
    (phase, start, count, sequence), (site, (rows, width), (norm, largest, mark), digest) = (
        step,
        reading,
    )
    layer, _, stage = site.rpartition(":")
    index = f'"layer_index": {layer}, ' if layer else ""
    return (
        f'{{"phase": "{phase}", "stage": "{stage}", {index}"start_position": {start}, '
        f'"input_token_count": {count}, "sequence_length": {start + count}, '
        f'"shape": [{rows}, {width}], "dtype": "f32", "l2_norm": {number(norm)}, '
        f'"abs_max": {number(largest)}, "fingerprint": {mark}, "sha256": "{digest.hex()}", '
        f'"sequence": {sequence}}}'
    )


def _finite_or_null(number: float) -> str:
    return repr(number) if math.isfinite(number) else "null"


class ActivationStats(Experiment):
    """Fills `records`, anew for each prompt, and writes them to `path` when the call ends.

    They wait in a temporary file until they are asked for, so a long run does not fill memory.
    """

    name = "activation-stats"
    observation_only = True

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else as_path(path)
        if self.path is not None:
            check_writable(self.path)
        self.records = []
        self._model: dict[str, object] = {}
        self._inputs: dict[int, tuple[int, int]] = {}

    @property
    def records(self) -> list[dict[str, Any]]:
        self._records += (json.loads(_as_json(*each, json.dumps)) for each in self._waiting)
        self._waiting.clear()
        return self._records

    @records.setter
    def records(self, records: list[dict[str, Any]]) -> None:
        self._records, self._waiting = records, Spool[tuple[_Pass, _Reading]]()

    def _count(self) -> int:
        return len(self._records) + len(self._waiting)

    def parameters(self) -> dict[str, object]:
        return {"output": None if self.path is None else str(self.path)}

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
            if event.site.layer is not None:
                self._inputs[sequence] = int(event.positions[first]), len(own)
            # The logit stages hold fewer rows than the pass, but describe the whole pass.
            self._waiting.extend(
                [((event.phase, *self._inputs[sequence], sequence), _read(event.site, own))]
            )
            first += len(own)

    def _on_step(self, values: dict[Site, Floats], position: int, sequence: int) -> None:
        """A whole decode step of one row, which the runtime then need not cut at every site."""
        step: _Pass = "decode", position, 1, sequence
        readings: list[_Reading] = []
        for site, row in values.items():
            # A layer's input is the output of the one before it.
            repeats = readings and site.endswith(":before_layer")
            readings.append((str(site), *readings[-1][1:]) if repeats else _read(site, row))
        self._waiting.extend([(step, reading) for reading in readings])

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
                (_as_json(*each, _finite_or_null) for each in self._waiting),
            )
            file.writelines(f"{',' if i else ''}\n    {line}" for i, line in enumerate(lines))
            file.write(f"\n  ]{closing}")
