"""The built-in observer: a norm, a maximum and hashes for each stage of each pass."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.audit import fingerprints
from ember.errors import as_path
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.formats.json_files import write_json
from ember.formats.output import check_writable
from ember.plan.ops import ModelInfo

_SCHEMA_VERSION = 1
_LAYER_STAGES = ("before_layer", "after_attention", "after_mlp", "after_layer")


class ActivationStats(Experiment):
    """Fills `records`, anew for each prompt, and writes them to `path` when the call ends."""

    name = "activation-stats"
    observation_only = True

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else as_path(path)
        if self.path is not None:
            check_writable(self.path)
        self.records: list[dict[str, Any]] = []
        self._model: dict[str, object] = {}
        self._inputs: dict[int, tuple[int, int]] = {}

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

    def on_site(self, event: Event, values: NDArray[np.float32]) -> None:
        sequences = event.sequences.tolist()
        starts = [
            i for i, sequence in enumerate(sequences) if not i or sequence != sequences[i - 1]
        ]
        for first, end in pairwise([*starts, len(sequences)]):
            self._record(event, sequences[first], int(event.positions[first]), values[first:end])

    def _record(
        self, event: Event, sequence: int, position: int, values: NDArray[np.float32]
    ) -> None:
        record: dict[str, Any] = {"phase": event.phase, "stage": event.site.stage}
        if event.site.layer is not None:
            record["layer_index"] = event.site.layer
            self._inputs[sequence] = position, len(values)
        # The logit stages hold fewer rows than the pass, but describe the whole pass.
        start, count = self._inputs[sequence]
        record.update(
            start_position=start,
            input_token_count=count,
            sequence_length=start + count,
            shape=list(values.shape),
            dtype="f32",
            **fingerprints.summary(values),
            sha256=fingerprints.sha256(values),
            sequence=sequence,
        )
        self.records.append(record)

    def on_generation_complete(self, outcome: Outcome) -> None:
        if self.path is None:
            return
        report = {
            "schema_version": _SCHEMA_VERSION,
            "experiment": self.name,
            "observation_only": self.observation_only,
            "model": self._model,
            "generation": asdict(outcome),
            "records": self.records,
        }
        write_json(self.path, report)
