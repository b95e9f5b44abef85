"""`extract`: check every row, compute the shards that are missing, and publish the directory."""

import os
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO

from ember import Model, Site
from ember.api.access import require_model, threads_of
from ember.errors import EmberError, as_path, indices_in, is_many, warn
from ember.experiments import AnyExperiment, Job
from ember.formats.json_files import Json, read_json
from ember.formats.mapped_file import sha256_at
from ember.formats.suffixes import check_suffix
from ember.plan.values import Floats
from ember.readings import reading_version
from ember.research.extraction import shards
from ember.research.extraction.config import config_of
from ember.research.extraction.description import describe_run
from ember.research.extraction.directory import Extraction, array_path, validate_run
from ember.research.extraction.fields import FIELDS_FILE
from ember.research.extraction.samples import ROW_FILES, Samples, Totals, rows_of, write_rows
from ember.research.extraction.settings import SETTING_NAMES, Settings
from ember.research.extraction.shards import LOGITS, Shard, Spec
from ember.research.extraction.sparse import entries_of, is_sparse
from ember.research.extraction.staging import StagingDir, Written, staging_for
from ember.research.runner.checkpoint import digest
from ember.research.runner.cluster import Scheduler, in_order
from ember.research.runner.declaration import checked_options
from ember.research.runner.progress import progress_bar
from ember.research.runner.runner import Options
from ember.text.roles import Region
from ember.text.windows import Windows

_PARTIAL_VERSION = 2  # This covers the layout of the unfinished folder, and where shards are cut.


def extract(
    model: Model,
    samples: Samples,
    out: str | os.PathLike[str],
    *,
    layers: int | Iterable[int] | None = None,
    sites: Iterable[str] | None = None,
    prompt_template: str = "{prompt}",
    token_position: str | Region | None = None,
    positions: int | Iterable[int] | Region | None = None,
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
    checkpoint_key: str | None = None,
    scheduler: Scheduler | None = None,
    progress: bool | None = None,
    memory: int | None = None,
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
        token_position: The rows to keep: "prompt_final" (the default), "word_final_subtoken",
            "word_mean", "full_prompt_mean" or "all".
        positions: A `Role`, a slice or a list. Each sample's vector is the mean over these. With
            `token_position="all"` their rows are kept, and with "prompt_final" the last of them.
        word_field: The field that holds the word, for the two positions by word.
        word_parts: Whether a word may be found inside a longer one.
        first_position: "included" lets the row of position 0 be in a word's or a prompt's vector.
            Otherwise a prompt's mean leaves it out, and any other vector that needs it is refused.
        occurrence: Which occurrence of the word: a number from 1, "first", "last", or a field's
            name.
        sample_id_field: The field that names a sample, or "" to number the rows.
        write_logits: Also write each sample's last logits, [samples, vocabulary].
        prompt_hashes_only: Store each prompt's hash, and neither its words nor its ids.
        max_seq_len: Refuse a prompt with more tokens.
        input_format: The file's format, if its suffix does not tell.
        run_id: The name of the run directory inside `out`.
        run_metadata: Any JSON to keep with the run.
        chat: Send each text as a user's message.
        system: The same, after this system message.
        window: How many tokens of a long prompt are read at a time.
        stride: How far the window moves on. By default, half a window.
        keep_fields: The only other fields of the samples to keep. By default, all.
        experiment: An edit or a hook, or a list of such, in the background of every run.
        checkpoint_key: Any text that you change whenever a hook or a class of your own does.
            Without it, a run under such code is neither resumed nor reused.
        scheduler: A Dask cluster to share the work.
        progress: Whether to show a bar. By default, a long run shows one in a terminal or notebook.
        memory: The bytes that a batch may hold. By default, this is taken from the machine.

    Returns:
        The finished `Extraction`. Each site's array is [samples, ...], or with "all" [tokens, ...].
    """
    if token_position is None and (word_field != "word" or word_parts):
        raise EmberError("to find a word, give token_position as word_final_subtoken or word_mean")
    if isinstance(token_position, Region) and positions is None:
        positions, token_position = token_position, None
    if token_position is None:
        token_position = "prompt_final" if positions is None else "full_prompt_mean"
    given = locals()  # Each setting is an argument of the same name.
    settings = Settings(**{name: given[name] for name in SETTING_NAMES})
    require_model(model)
    windows = None if window is None else Windows.of(window, stride, model.info.context_length)
    options = checked_options({"scheduler": scheduler, "progress": progress, "memory": memory})
    if not isinstance(samples, str | os.PathLike) and not is_many(samples):
        raise EmberError(f"samples must be a path or a list, not {samples!r}")
    chosen, target = _sites(model, layers, sites), _target(as_path(out), run_id)
    job = Job(model, experiment)
    if scheduler is not None:
        job.require_every_batch_here("scheduler=")
    described = job.describe()
    finished = Extraction(target) if (target / "manifest.json").exists() else None
    # The ids are read from a file without a name, so that a killed run leaves none behind.
    with staging_for(target) as staging, tempfile.TemporaryFile("w+", dir=staging.folder) as work:
        rows = staging.from_callers_code(rows_of(samples, settings.fields, input_format))
        totals = write_rows(model, rows, settings, windows, staging.rows, work, bool(job.roles))
        shapes = _shapes(model, chosen, write_logits, totals)
        row_shapes = {name: shape[1:] for name, shape in shapes.items()}
        spec = Spec(row_shapes, settings.pooling, windows, options["memory"])
        identity = _identify(model, staging.rows, shapes, described)
        if job.has_user_code:
            identity["checkpoint_key"] = None if checkpoint_key is None else repr(checkpoint_key)
        if windows and totals.longest > windows.size:
            if by_key := [site for site in chosen if None in model.site_shape(site)]:
                raise EmberError(f"cannot extract {by_key[0]} in windows, which have other keys")
            identity["windows"] = windows._asdict()
        if finished is not None and _may_reuse(finished, identity, job, staging.rows / FIELDS_FILE):
            return _reused(finished)
        config = config_of(model, samples, chosen, settings, bool(job.edited_sites))
        dense = {array_path(name): shape for name, shape in shapes.items() if not is_sparse(name)}
        may_resume = _is_known(identity) and not job.observers
        staging.begin(identity, list(map(array_path, shapes)), dense, may_resume)
        with staging.callers_code():
            job.begin(sample.tokens for sample in shards.read_samples(work))
        _compute(model, spec, job, staging, work, totals, options)
        for name in filter(is_sparse, shapes):
            staging.join_pieces(array_path(name))
        non_finite = _conclude(staging, job, described)
        if finished is not None:
            _require_same_arrays(finished, staging)
            return _reused(finished)
        config |= {"run_id": run_id}
        extras = {"experiment": described, "job": identity}
        describe_run(staging.run, target, model, config, shapes, totals, extras, non_finite)
        staging.run.rename(target)
    return Extraction(target)


def _is_known(identity: Json) -> bool:
    """Whether the job is pinned down. Only the user's key tells versions of their code apart."""
    return identity.get("checkpoint_key", "") is not None


def _may_reuse(finished: Extraction, identity: Json, job: Job, fields: Path) -> bool:
    """Whether the finished arrays may be reused as they are. Another extraction is refused.

    An observer must see that happen. And if the ember that made the extraction read models and
    edits by other rules, only the arrays can show it to be this one.
    """
    if not _is_known(identity):
        raise EmberError(
            f"{finished.path} may be of another version of your own code. Delete it, choose "
            "another output, or make it with a checkpoint_key that you change with the code"
        )
    recorded = finished.manifest.get("job") or {}
    same_rules = recorded.get("reading_version") == identity["reading_version"]
    inputs = "model", "arrays", "samples", "tokenization", "positions"
    keys = recorded | identity if same_rules else inputs
    if differing := [key for key in keys if recorded.get(key) != identity.get(key)]:
        raise EmberError(
            f"{finished.path} holds another extraction, which differs in {', '.join(differing)}: "
            "delete it or choose another output"
        )
    validate_run(finished.path)
    kept = finished.manifest.get("fields_path")
    if kept and sha256_at(finished.path / kept) != sha256_at(fields):
        raise EmberError(
            f"{finished.path} holds these prompts, but with other values of their fields, such as "
            "labels: delete it or choose another"
        )
    return same_rules and not job.observers


def _require_same_arrays(finished: Extraction, staging: StagingDir) -> None:
    checksums = read_json(finished.path / finished.manifest["checksums_path"])
    paths = list(map(array_path, finished.names))
    are_same = all(sha256_at(staging.run / path) == checksums.get(path) for path in paths)
    staging.clear("done")
    if not are_same:
        raise EmberError(
            f"{finished.path} holds another extraction, whose values differ. Open it with "
            "Extraction(path), or delete it or choose another output"
        )


def _reused(finished: Extraction) -> Extraction:
    said = f"ember: {finished.path} already holds this extraction, and is reused"
    if "fields_path" not in finished.manifest:
        said += ". An earlier ember wrote it, so it lacks the samples' other fields"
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
    return target if target.exists() else check_suffix(target, "")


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
        "reading_version": reading_version(),
        "model": model.sha256,
        **({"adapters": [each.fingerprint for each in model.adapters]} if model.adapters else {}),
        **({"saes": [sae.sha256 for sae in model.saes]} if model.saes else {}),
        "arithmetic": list(model.arithmetic),
        "arrays": list(map(str, shapes)),
        "experiment": experiment and digest(experiment),
        **{Path(name).stem: sha256_at(rows / name) for name in ROW_FILES},
    }


def _compute(
    model: Model,
    spec: Spec,
    job: Job,
    staging: StagingDir,
    work: IO[str],
    totals: Totals,
    options: Options,
) -> None:
    n_done = sum(notes["samples"] for notes in staging.notes())
    missing = (
        (shard, shard.part_of(job))
        for shard in shards.read_shards(work, spec)
        if not staging.is_done(shard.first_row)
    )
    compute = partial(shards.compute_shard, spec)
    bar = progress_bar(options["progress"], "extracting", totals.n_samples, "sample", n_done)
    # A shard is stored while the next is computed. Whatever ends the loop, the pool finishes it.
    with bar as advance, ThreadPoolExecutor(threads_of(model)) as pool:
        storing: Future[None] | None = None
        results = staging.from_callers_code(in_order(model, compute, missing, options["scheduler"]))
        for (shard, _), (arrays, firings) in results:
            if storing is not None:
                storing.result()
            writes = [pool.submit(_write, staging, shard, *each) for each in arrays.items()]
            storing = pool.submit(_mark_done, staging, shard, firings, writes)
            advance(shard.n_finished)
            del arrays  # Otherwise the arrays would be held until the next shard has been computed.
        if storing is not None:
            storing.result()


def _write(staging: StagingDir, shard: Shard, name: str, rows: Floats) -> tuple[Written, int]:
    """Write a shard's rows of one array, and count the values that are not finite."""
    first = shard.first_sample if name == LOGITS else shard.first_row
    if is_sparse(name):
        written = staging.write_piece(array_path(name), first, entries_of(rows, first))
    else:
        written = staging.write(array_path(name), first, rows)
    return written, shards.count_non_finite(name, rows)


def _mark_done(
    staging: StagingDir, shard: Shard, firings: list[int], writes: list[Future[tuple[Written, int]]]
) -> None:
    written, non_finite = zip(*(each.result() for each in writes), strict=True)
    notes = {
        "samples": shard.n_finished,
        "tokens": sum(len(excerpt.tokens) for excerpt in shard.excerpts),
        "firings": firings,
        "non_finite": sum(non_finite),
    }
    staging.mark_done(shard.first_row, notes, list(written))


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
