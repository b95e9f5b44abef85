"""The built-in observer: a norm, a maximum and hashes for each stage of each pass."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember._summary import summarize
from ember.errors import as_path
from ember.experiments.protocol import Event, Experiment, Outcome, Phase
from ember.formats.json_files import Json, json_text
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
        self._records += self._waiting_records()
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
        self._waiting.extend([(step, _read(site, row)) for site, row in values.items()])

    def _waiting_records(self) -> Iterator[Json]:
        for (phase, start, count, sequence), (name, shape, figures, digest) in self._waiting:
            layer, _, stage = name.rpartition(":")
            yield {
                "phase": phase,
                "stage": stage,
                **({"layer_index": int(layer)} if layer else {}),
                "start_position": start,
                "input_token_count": count,
                "sequence_length": start + count,
                "shape": list(shape),
                "dtype": "f32",
                "l2_norm": figures[0],
                "abs_max": figures[1],
                "fingerprint": figures[2],
                "sha256": digest.hex(),
                "sequence": sequence,
            }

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
            for i, record in enumerate(chain(self._records, self._waiting_records())):
                lost = {
                    key: None for key in ("l2_norm", "abs_max") if not math.isfinite(record[key])
                }
                file.write(f"{',' * bool(i)}\n    {json.dumps(record | lost if lost else record)}")
            file.write(f"\n  ]{closing}")
