"""`extract`: check every row, compute the shards that are missing, and publish the directory."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from ember.errors import EmberError, as_path, flag, is_many, warn, whole_numbers
from ember.experiments import Edits
from ember.experiments.protocol import Experiment, Outcome
from ember.formats.json_files import Json
from ember.api.model import Model, require_model
from ember.plan.sites import Site, resolve_sites
from ember.api.recording import describe_experiment
from ember.research.cluster import Scheduler, run_shards
from ember.research.extraction import shards
from ember.research.extraction.description import describe_run
from ember.research.extraction.directory import Extraction, array_path, sha256_of, validate_run
from ember.research.extraction.samples import ROW_FILES, Samples, Totals, records_of, write_rows
from ember.research.extraction.settings import Settings
from ember.research.extraction.shards import LOGITS, Task
from ember.research.extraction.staging import Workshop, workshop_for
from ember.research.progress import progress_bar
from ember.runtime.hooks import Hooks
from ember.version import ARITHMETIC_VERSION

_PARTIAL_VERSION = 1  # Of the unfinished folder, and of where shards are cut.


def extract(
    model: Model,
    samples: Samples,
    out: str | os.PathLike[str],
    *,
    layers: int | Iterable[int] | None = None,
    sites: Iterable[str] | None = None,
    prompt_template: str = "{prompt}",
    token_position: str = "prompt_final",
    word_field: str = "word",
    word_parts: bool | None = None,
    first_position: str | None = None,
    occurrence: int | str | None = None,
    sample_id_field: str = "id",
    write_logits: bool = False,
    prompt_hashes_only: bool = False,
    max_seq_len: int | None = None,
    input_format: str | None = None,
    run_id: str | None = None,
    run_metadata: Json | None = None,
    experiment: Experiment | None = None,
    scheduler: Scheduler | None = None,
    progress: bool = False,
) -> Extraction:
    """Write the outputs of `layers`, and any other `sites`, for each sample. Default: all layers.

    `samples` is a file, a list of prompts or of dicts, a dict of columns or a DataFrame. The same
    call resumes a killed one.
    """
    settings = Settings(
        *(prompt_template, token_position, word_field, occurrence, sample_id_field, write_logits),
        *(prompt_hashes_only, max_seq_len, input_format, run_metadata, word_parts, first_position),
    )
    require_model(model)
    progress = flag("progress", progress)
    if not isinstance(samples, str | os.PathLike) and not is_many(samples):
        raise EmberError(f"samples must be a path or a list, not {samples!r}")
    chosen, target = _sites(model, layers, sites), _target(as_path(out), run_id)
    hooks = Hooks(model._backend.plan, experiment)
    described = None if experiment is None else describe_experiment(experiment, hooks)
    # Without its parameters, nothing tells an experiment from another of its class.
    identified = experiment is None or type(experiment).parameters is not Experiment.parameters
    finished = Extraction(target) if (target / "manifest.json").exists() else None
    with workshop_for(target) as shop:
        records = shop.from_callers_code(records_of(samples, settings))
        totals = write_rows(model, records, settings, shop.rows)
        shapes = _shapes(model, chosen, write_logits, totals)
        task = Task(
            {name: shape[1:] for name, shape in shapes.items()}, settings.pooling, experiment
        )
        job = _identify(model, shop.rows, shapes, described)
        if finished is not None:
            if finished.manifest.get("job") != job:
                raise EmberError(f"{target} holds another extraction: delete it or choose another")
            return _reused(finished, identified)
        shop.begin(job, {array_path(name): shape for name, shape in shapes.items()}, identified)
        if experiment is not None:
            every = (each for shard in shards.read_shards(shop.run, task) for each in shard.samples)
            prompts = [tuple(sample.tokens) for sample in every]
            with shop.callers_code():
                experiment.before_prefill(prompts)
        _compute(model, task, shop, totals, scheduler, progress)
        non_finite = _conclude(shop, experiment, described)
        config = _config(model, samples, as_path(out), run_id, chosen) | asdict(settings)
        extras = {"run_dir": str(target), "experiment": described, "job": job}
        describe_run(shop.run, model, config, shapes, totals, extras, non_finite)
        shop.run.rename(target)
    return Extraction(target)


def _reused(finished: Extraction, identified: bool) -> Extraction:
    if not identified:
        raise EmberError(
            f"{finished.path} may be of another experiment, since this one has no parameters() to "
            "compare: delete it, choose another output, or give the experiment that method"
        )
    validate_run(finished.path)
    print(f"ember: {finished.path} already holds this extraction, and is reused", file=sys.stderr)
    return finished


def _sites(
    model: Model, layers: int | Iterable[int] | None, sites: Iterable[str] | None
) -> list[Site]:
    available, n_layers = model.sites, model.info.n_layers
    names: list[str] = [] if sites is None else list(resolve_sites(sites, available, n_layers))
    if layers is not None:
        if max(numbers := whole_numbers("layers", layers)) >= n_layers:
            raise EmberError(f"there is no layer {max(numbers)}, only 0 to {n_layers - 1}")
        names += [f"{layer}:after_layer" for layer in numbers]
    return resolve_sites(names or "*:after_layer", available, n_layers)


def _target(out: Path, run_id: str | None) -> Path:
    if run_id is not None and (
        not isinstance(run_id, str) or run_id in ("", "..") or as_path(run_id).name != run_id
    ):
        raise EmberError(f"run_id must be the name of a folder, not {run_id!r}")
    target = Path(os.path.realpath(out / (run_id or "")))
    if target.exists() and not (target / "manifest.json").exists():
        if not target.is_dir() or any(target.iterdir()):
            raise EmberError(f"{target} is already in use: choose a new or empty folder")
        if target.is_mount():
            raise EmberError(f"{target} is a mount point: choose a folder inside it")
    return target


def _shapes(
    model: Model, sites: list[Site], logits: bool, totals: Totals
) -> dict[str, tuple[int, ...]]:
    hooks, shapes = model._backend.plan.hooks, dict[str, tuple[int, ...]]()
    for site in sites:  # A pattern has room for the longest prompt's keys.
        shapes[site] = (totals.n_rows, *(totals.longest if n < 0 else n for n in hooks[site].shape))
    return shapes | ({LOGITS: (totals.n_samples, model.info.vocab_size)} if logits else {})


def _identify(
    model: Model, rows: Path, shapes: dict[str, tuple[int, ...]], experiment: Json | None
) -> Json:
    """Everything that decides the arrays' bytes."""
    return {
        "version": _PARTIAL_VERSION,
        "model": model.sha256,
        "arithmetic": [ARITHMETIC_VERSION, model._backend.name, model._backend.precision],
        "arrays": list(map(str, shapes)),
        "experiment": experiment and hashlib.sha256(json.dumps(experiment).encode()).hexdigest(),
        **{Path(name).stem: sha256_of(rows / name) for name in ROW_FILES},
    }


def _compute(
    model: Model,
    task: Task,
    shop: Workshop,
    totals: Totals,
    scheduler: Scheduler | None,
    progress: bool,
) -> None:
    n_done = sum(notes["samples"] for notes in shop.notes())
    missing = (s for s in shards.read_shards(shop.run, task) if not shop.is_done(s.first_sample))
    work = partial(shards.compute_shard, task)
    with progress_bar(progress, "extracting", totals.n_samples, "sample", n_done) as bar:
        results = shop.from_callers_code(run_shards(model, work, missing, scheduler))
        for shard, (arrays, firings) in results:
            written = [
                shop.write(
                    array_path(name),
                    shard.first_sample if name == LOGITS else shard.first_row,
                    rows,
                )
                for name, rows in arrays.items()
            ]
            notes = {
                "samples": len(shard.samples),
                "tokens": sum(len(sample.tokens) for sample in shard.samples),
                "firings": firings,
                "non_finite": sum(int((~np.isfinite(rows)).sum()) for rows in arrays.values()),
            }
            shop.mark_done(shard.first_sample, notes, written)
            bar.update(len(shard.samples))


def _conclude(shop: Workshop, experiment: Experiment | None, described: Json | None) -> int:
    """Sums up the shards, those of earlier attempts too. Returns how many values are not finite."""
    notes = list(shop.notes())
    if type(experiment) is Edits and described is not None:
        each = (shard["firings"] for shard in notes)
        experiment.firings = described["firings"] = list(map(sum, zip(*each, strict=True)))
    if experiment is not None:
        outcome = Outcome(sum(shard["tokens"] for shard in notes), 0, 0)
        with shop.callers_code():
            experiment.on_generation_complete(outcome)
    if non_finite := sum(shard["non_finite"] for shard in notes):
        warn(f"{non_finite} of the extracted values are not finite")
    return int(non_finite)


def _config(
    model: Model, samples: Samples, out: Path, run_id: str | None, sites: list[Site]
) -> Json:
    tokenizer = model.tokenizer._path
    from_file = isinstance(samples, str | os.PathLike)
    return {
        "model_path": str(model._parts.identity.path),
        "architecture": model.info.architecture,
        "tokenizer_path": tokenizer and str(tokenizer),
        "backend": model._backend.name,
        "precision": model._backend.precision,
        "input_jsonl_path": str(as_path(samples).absolute()) if from_file else None,
        "output_dir": str(out.absolute()),
        "run_id": run_id,
        "layers": [site.layer for site in sites if site.stage == "after_layer"],
        "sites": [str(site) for site in sites if site.stage != "after_layer"],
        "dtype": "f32",
        "output_format": "npy",
    }
