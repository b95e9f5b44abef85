"""Writes `--dump-logits` and `--dump-layers`, each with a sidecar that says what it is."""

import io
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ember.api.model import Model
from ember.api.results import Run
from ember.errors import EmberError
from ember.formats.json_files import Json, entry_for, json_text
from ember.formats.output import whole_file
from ember.formats.recorded_paths import with_relative_paths
from ember.records.documents import with_checksum
from ember.records.manifest import Manifest, located_data


def sidecar_of(path: Path) -> Path:
    """`logits.npy` has `logits_metadata.json`. Any other name is kept whole, so two never meet."""
    return path.parent / f"{path.name.removesuffix('.npy')}_metadata.json"


def write_dumps(
    model: Model, run: Run, manifest: Manifest, logits: Path | None, layers: Path | None
) -> None:
    """No file is replaced until all are written."""
    if layers and len({values.shape for values in run.captures.values()}) > 1:
        raise EmberError(
            "--dump-layers writes one array, but this model's layers have different numbers of "
            "streams: use ember extract"
        )
    with ExitStack() as drafts:

        def describe(path: Path, **shape: object) -> None:
            sidecar = with_relative_paths(_sidecar(model, located_data(manifest)), path.parent)
            sidecar["run_manifest"] = with_checksum(sidecar["run_manifest"])
            sidecar |= {"output_path": path.name} | shape
            drafts.enter_context(whole_file(sidecar_of(path))).write_text(json_text(sidecar))

        if logits:
            np.save(saved := io.BytesIO(), run.logits)  # To a file, it can miss a full disk.
            drafts.enter_context(whole_file(logits)).write_bytes(saved.getvalue())
            describe(logits, logits_shape=run.logits.shape)
        if layers:
            outputs = np.stack([values[-1] for values in run.captures.values()])
            drafts.enter_context(whole_file(layers)).write_bytes(outputs.tobytes())
            describe(layers, layers_shape=outputs.shape)


def _sidecar(model: Model, manifest: Json) -> Json:
    execution, ids = manifest["execution"], manifest["result"]["prompt_token_ids"]
    source = {
        "prompt": execution["prompt"],
        "tokenizer_path": manifest["tokenizer"]["path"],
        "tokenizer_sha256": manifest["tokenizer"]["sha256"],
    }
    offsets, matches = None, None  # A chat's ids come from no one text.
    if execution["prompt"] is not None:
        located = model.tokenizer.byte_offsets(execution["prompt"])
        added = len(ids) - len(located)
        offsets = [(0, 0)] * added + [span for _, span in located]
        matches = [token for token, _ in located] == ids[added:]
    return {
        "schema_version": 1,
        "model_path": manifest["model"]["path"],
        "architecture": manifest["model"]["architecture"],
        "model_file_size_bytes": manifest["model"]["file_size_bytes"],
        "model_sha256": manifest["model"]["sha256"],
        **entry_for("adapters", model.adapters),
        "gguf_metadata": manifest["model"]["gguf_metadata"],
        "context_limit": execution["max_seq_len"],
        "experiment": execution.get("experiment"),
        **source,
        "token_audit": {
            "schema_version": 1,
            **source,
            "bos_token_id": model.tokenizer.bos_id,
            "token_ids": ids,
            "token_count": len(ids),
            "offsets": offsets,
            "encode_with_offsets_matches_encode": matches,
        },
        "run_manifest": manifest,
    }
