"""The files that describe a finished run: its config, report, manifest and checksums."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ember import Model, Site
from ember.api.access import parts_of, threads_of
from ember.api.recording import describe_setting
from ember.formats.json_files import Json, entry_for, write_json
from ember.formats.mapped_file import sha256_at
from ember.formats.output import whole_file
from ember.formats.recorded_paths import with_relative_paths
from ember.research.extraction.config import as_toml
from ember.research.extraction.directory import LAYOUT, array_path
from ember.research.extraction.fields import FIELDS_FILE, FIELDS_VERSION
from ember.research.extraction.samples import ROW_FILES, SCHEMA_VERSION, Fnv1a, Totals
from ember.research.extraction.sparse import STORAGE, is_sparse


def _contract(shapes: dict[str, tuple[int, ...]], all_positions: bool) -> Json:
    entries = {name: {"path": array_path(name), "shape": shape} for name, shape in shapes.items()}
    for name in filter(is_sparse, entries):
        entries[name]["storage"] = STORAGE
    logits = entries.pop("logits", None)
    layers = {site: Site(site).layer for site in entries if Site(site).stage == "after_layer"}
    has_streams = any(len(shapes[site]) > 2 for site in layers)
    return {
        "storage": "layer-sharded-npy",
        "dtype": "f32",
        "byte_order": "little-endian",
        "sample_axis": 0,
        **({"stream_axis": 1, "hidden_axis": 2} if has_streams else {"hidden_axis": 1}),
        "row_unit": "token" if all_positions else "sample",
        "logits": logits,
        "layers": [
            {"layer_index": layer, "layer_name": f"layer_{layer:04}", **entries[site]}
            for site, layer in layers.items()
        ],
        "sites": [{"site": site, **entry} for site, entry in entries.items() if site not in layers],
    }


def describe_run(
    folder: Path,
    target: Path,
    model: Model,
    config: Json,
    shapes: dict[str, tuple[int, ...]],
    totals: Totals,
    extras: Json,
    non_finite: int,
) -> None:
    """Describe the run in `folder`, with paths from its `target` and `extras` in the manifest."""
    text = as_toml(with_relative_paths(config, target))
    with whole_file(folder / "config.toml") as draft:
        draft.write_text(text, "utf-8", "replace")
    contract = _contract(shapes, config["token_position"] == "all")
    report = {
        "schema_version": SCHEMA_VERSION,
        "status": "complete",
        "sample_count": totals.n_samples,
        "row_count": totals.n_rows,
        "layer_count": len(contract["layers"]),
        "logits_written": "logits" in shapes,
        "non_finite_values": non_finite,
    }
    write_json(folder / "report.json", report)
    names = ["config.toml", *ROW_FILES, FIELDS_FILE, "checksums.json", "report.json"]
    setting = describe_setting(parts_of(model), in_brief=True)
    manifest = {
        "schema_version": SCHEMA_VERSION,
        "layout": LAYOUT,
        "artifact_kind": "ember_hidden_states",
        "created_at_unix": int(time.time()),
        "run_id": config["run_id"],
        **{f"{Path(name).stem}_path": name for name in names},
        "fields_version": FIELDS_VERSION,
        "logits_path": array_path("logits") if "logits" in shapes else None,
        "sample_count": totals.n_samples,
        "sample_order_hash": totals.order_hash,
        "config_hash": str(Fnv1a(text)),
        "dtype": "f32",
        "output_format": "npy",
        "model": {**setting["model"], **vars(model.info)},
        **entry_for("adapters", model.adapters),
        **entry_for("saes", model.saes),
        "tokenizer": {"path": config["tokenizer_path"], "sha256": setting["tokenizer"]["sha256"]},
        "backend": {"name": model.backend, **setting["runtime"]},
        "extraction_config": config,
        "tensor_contract": contract,
        "run_dir": target.name,
        **extras,
    }
    write_json(folder / "manifest.json", with_relative_paths(manifest, target))
    covered = sorted({*names, "manifest.json", *map(array_path, shapes)} - {"checksums.json"})
    with ThreadPoolExecutor(threads_of(model)) as pool:
        hashes = list(pool.map(sha256_at, [folder / name for name in covered]))
    write_json(folder / "checksums.json", dict(zip(covered, hashes, strict=True)))
