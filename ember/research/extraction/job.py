"""`extract`: check every row, compute the shards that are missing, and publish the directory."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ember import Model, Site
from ember.errors import EmberError, as_path, flag, indices_in, is_many, warn
from ember.experiments import AnyExperiment, Job
from ember.formats.json_files import Json
from ember.research.arrays import Floats
from ember.research.cluster import Scheduler, run_shards
from ember.research.extraction import shards
from ember.research.extraction.description import describe_run
from ember.research.extraction.directory import Extraction, array_path, sha256_of, validate_run
from ember.research.extraction.fields import FIELDS_FILE
from ember.research.extraction.samples import ROW_FILES, Samples, Totals, records_of, write_rows
from ember.research.extraction.settings import Settings
from ember.research.extraction.shards import LOGITS, Shard, Task
from ember.research.extraction.sparse import entries_of, is_sparse
from ember.research.extraction.staging import StagingDir, Written, staging_for
from ember.research.progress import progress_bar
from ember.research.prompts import require_model

_PARTIAL_VERSION = 1  # Of the unfinished folder, and of where shards are cut.
_WINDOWS_VERSION = 1  # Of which tokens a window reads.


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
    chat: bool = False,
    system: str | None = None,
    window: int | None = None,
    stride: int | None = None,
    keep_fields: Iterable[str] | None = None,
    experiment: AnyExperiment = None,
    scheduler: Scheduler | None = None,
    progress: bool = False,
) -> Extraction:
    """Write many prompts' activations to a run directory. The same call resumes a killed one.

    Args:
        model: A loaded model.
        samples: A file, a list of prompts or of dicts, a dict of columns, or a DataFrame. A prompt
            is text, ids or messages.
        out: The run directory, or with `run_id` the folder that holds it.
        layers: Those whose outputs are written. Without `layers` and `sites`, all.
        sites: Other sites to write, such as `["*:heads"]`.
        prompt_template: Makes a prompt of a sample's fields, as "Is {word} a noun?" does.
        token_position: The rows to keep: "prompt_final", "word_final_subtoken", "word_mean",
            "full_prompt_mean" or "all".
        word_field: The field that holds the word, for the two positions by word.
        word_parts: Whether a word may be found inside a longer one. None allows it with a warning.
        first_position: A mean leaves out position 0, unless this is "included".
        occurrence: Which occurrence of the word: a number from 1, "first", "last", or a field's
            name.
        sample_id_field: The field that names a sample.
        write_logits: Also write each sample's last logits, [samples, vocabulary].
        prompt_hashes_only: Store each prompt's hash in place of its text.
        max_seq_len: Refuse a prompt with more tokens.
        input_format: The file's format, if its name and first line do not tell.
        run_id: The name of the run directory inside `out`.
        run_metadata: Any JSON to keep with the run.
        chat: Send each text as a user's message.
        system: The same, after this system message.
        window: How many tokens of a long prompt are read at a time.
        stride: How far the window moves on. By default, a whole window.
        keep_fields: The only other fields of the samples to keep. By default, all.
        experiment: An edit or a hook, or a list of such, in the background of every run.
        scheduler: A Dask cluster to share the work.
        progress: Show a bar.

    Returns:
        The finished `Extraction`. Each site's array is [samples, ...], or with "all" [tokens, ...].
    """
    settings = Settings(
        prompt_template=prompt_template,
        token_position=token_position,
        word_field=word_field,
        occurrence=occurrence,
        sample_id_field=sample_id_field,
        write_logits=write_logits,
        prompt_hashes_only=prompt_hashes_only,
        max_seq_len=max_seq_len,
        input_format=input_format,
        run_metadata=run_metadata,
        word_parts=word_parts,
        first_position=first_position,
        chat=chat,
        system=system,
        window=window,
        stride=stride,
        keep_fields=keep_fields,
    )
    require_model(model)
    if (settings.window or 0) > (context := model.info.context_length):
        raise EmberError(f"the window ({window}) must not exceed the context ({context})")
    progress = flag("progress", progress)
    if not isinstance(samples, str | os.PathLike) and not is_many(samples):
        raise EmberError(f"samples must be a path or a list, not {samples!r}")
    chosen, target = _sites(model, layers, sites), _target(as_path(out), run_id)
    job = Job(model, experiment)
    described = job.describe()
    finished = Extraction(target) if (target / "manifest.json").exists() else None
    with staging_for(target) as staging:
        records = staging.from_callers_code(records_of(samples, settings.fields, input_format))
        totals = write_rows(model, records, settings, staging.rows)
        shapes = _shapes(model, chosen, write_logits, totals)
        row_shapes = {name: shape[1:] for name, shape in shapes.items()}
        task = Task(row_shapes, settings.pooling, settings.windows)
        identity = _identify(model, staging.rows, shapes, described)
        if task.windows and totals.longest > task.windows.size:
            _check_windows(model, chosen, described)
            identity["windows"] = {"version": _WINDOWS_VERSION, **task.windows._asdict()}
        if finished is not None:
            if finished.manifest.get("job") != identity:
                raise EmberError(f"{target} holds another extraction: delete it or choose another")
            return _reused(finished, job.is_identified, staging.rows / FIELDS_FILE)
        files = {array_path(name): shape for name, shape in shapes.items() if not is_sparse(name)}
        staging.begin(identity, files, job.is_identified)
        with staging.callers_code():
            job.begin(sample.tokens for sample in shards.read_samples(staging.run))
        _compute(model, task, job, staging, totals, scheduler, progress)
        for name in filter(is_sparse, shapes):
            staging.join_pieces(array_path(name))
        non_finite = _conclude(staging, job, described)
        config = _config(model, samples, as_path(out), run_id, chosen) | asdict(settings)
        extras = {"run_dir": str(target), "experiment": described, "job": identity}
        describe_run(staging.run, model, config, shapes, totals, extras, non_finite)
        staging.run.rename(target)
    return Extraction(target)


def _check_windows(model: Model, sites: list[Site], experiment: Json | None) -> None:
    if by_key := [site for site in sites if None in model.site_shape(site)]:
        raise EmberError(f"cannot extract {by_key[0]} in several windows, which have other keys")
    if _names_positions(experiment):
        warn(
            "an edit's positions count within each window, and not within the sample. To edit "
            "one place, cut the sample yourself"
        )


def _names_positions(described: object) -> bool:
    if isinstance(described, dict):
        return "positions" in described or _names_positions(list(described.values()))
    return isinstance(described, list) and any(map(_names_positions, described))


def _reused(finished: Extraction, identified: bool, fields: Path) -> Extraction:
    if not identified:
        raise EmberError(
            f"{finished.path} may be of another experiment, since this one has no parameters() to "
            "compare: delete it, choose another output, or give the experiment that method"
        )
    validate_run(finished.path)
    said = f"ember: {finished.path} already holds this extraction, and is reused"
    if "fields_path" not in finished.manifest:
        said += ". An earlier ember wrote it, so it lacks the samples' other fields"
    elif sha256_of(finished.path / finished.manifest["fields_path"]) != sha256_of(fields):
        raise EmberError(
            f"{finished.path} holds these prompts, but with other values of their fields, such as "
            "labels: delete it or choose another"
        )
    print(said, file=sys.stderr)
    return finished


def _sites(
    model: Model, layers: int | Iterable[int] | None, sites: Iterable[str] | None
) -> list[Site]:
    names: list[str] = [] if sites is None else list(model.expand_sites(sites))
    if inside := [name for name in names if name not in model.sites]:
        raise EmberError(f"cannot extract {inside[0]}: it is no site of the language model")
    if layers is not None:
        names += [f"{n}:after_layer" for n in indices_in("layer", layers, model.info.n_layers)]
    return model.expand_sites(names or ["*:after_layer"])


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
    shapes: dict[str, tuple[int, ...]] = {}
    for site in sites:  # A pattern has room for the longest prompt's keys.
        shapes[site] = (totals.n_rows, *(n or totals.longest for n in model.site_shape(site)))
    return shapes | ({LOGITS: (totals.n_samples, model.info.vocab_size)} if logits else {})


def _identify(
    model: Model, rows: Path, shapes: dict[str, tuple[int, ...]], experiment: Json | None
) -> Json:
    """Everything that decides the arrays' bytes."""
    return {
        "version": _PARTIAL_VERSION,
        "model": model.sha256,
        **({"adapters": [each.fingerprint for each in model.adapters]} if model.adapters else {}),
        **({"saes": [sae.sha256 for sae in model.saes]} if model.saes else {}),
        "arithmetic": list(model.arithmetic),
        "arrays": list(map(str, shapes)),
        "experiment": experiment and hashlib.sha256(json.dumps(experiment).encode()).hexdigest(),
        **{Path(name).stem: sha256_of(rows / name) for name in ROW_FILES},
    }


def _compute(
    model: Model,
    task: Task,
    job: Job,
    staging: StagingDir,
    totals: Totals,
    scheduler: Scheduler | None,
    progress: bool,
) -> None:
    n_done = sum(notes["samples"] for notes in staging.notes())
    missing = (
        (shard, job.part(shard.numbers))
        for shard in shards.read_shards(staging.run, task)
        if not staging.is_done(shard.first_row)
    )
    work = partial(shards.compute_shard, task)
    with progress_bar(progress, "extracting", totals.n_samples, "sample", n_done) as bar:
        results = staging.from_callers_code(run_shards(model, work, missing, scheduler))
        for (shard, _), (arrays, firings) in results:
            written = [_write(staging, shard, name, rows) for name, rows in arrays.items()]
            notes = {
                "samples": shard.n_finished,
                "tokens": sum(len(piece.tokens) for piece in shard.pieces),
                "firings": firings,
                "non_finite": shards.count_non_finite(arrays),
            }
            staging.mark_done(shard.first_row, notes, written)
            bar.update(shard.n_finished)


def _write(staging: StagingDir, shard: Shard, name: str, rows: Floats) -> Written:
    first = shard.first_sample if name == LOGITS else shard.first_row
    if is_sparse(name):
        return staging.write_piece(array_path(name), first, entries_of(rows, first))
    return staging.write(array_path(name), first, rows)


def _conclude(staging: StagingDir, job: Job, described: Json | None) -> int:
    """Sums up the shards, those of earlier attempts too. Returns how many values are not finite."""
    notes = list(staging.notes())
    for shard in notes:
        job.add(shard["firings"])
    if described is not None and job.firings:
        described["firings"] = job.firings
    with staging.callers_code():
        job.finish(sum(shard["tokens"] for shard in notes))
    if non_finite := sum(shard["non_finite"] for shard in notes):
        warn(f"{non_finite} of the extracted values are not finite")
    return int(non_finite)


def _config(
    model: Model, samples: Samples, out: Path, run_id: str | None, sites: list[Site]
) -> Json:
    setting = model.describe()
    from_file = isinstance(samples, str | os.PathLike)
    adapters = [[str(adapter.path), adapter.strength] for adapter in model.adapters]
    return {
        "model_path": setting["model"]["path"],
        **({"lora": adapters} if adapters else {}),
        "architecture": model.info.architecture,
        "tokenizer_path": setting["tokenizer"]["path"],
        "backend": model.backend,
        "precision": model.precision,
        "input_jsonl_path": str(as_path(samples).absolute()) if from_file else None,
        "output_dir": str(out.absolute()),
        "run_id": run_id,
        "layers": [site.layer for site in sites if site.stage == "after_layer"],
        "sites": [str(site) for site in sites if site.stage != "after_layer"],
        "dtype": "f32",
        "output_format": "npy",
    }
