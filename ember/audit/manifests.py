"""Runs a manifest again, and says where the two runs part."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from typing import cast

from ember.api.access import parts_of
from ember.api.media_records import place_rows, stored_rows
from ember.api.model import Model
from ember.api.projector import MediumRows
from ember.api.prompts import check_prompt
from ember.audit.differences import Replay, differences, verdict
from ember.audit.recorded_files import find_file
from ember.audit.recorded_model import (
    Opening,
    StrPath,
    open_recorded,
    other_arithmetic,
    other_files,
)
from ember.errors import EmberError, is_many, whole_number
from ember.experiments.lineup import AnyExperiment, rebuild_lineup
from ember.experiments.patch import with_used_rows
from ember.formats.json_files import Json
from ember.media.audio import Audio
from ember.media.image import Image
from ember.media.medium import Medium
from ember.records.documents import is_altered
from ember.records.manifest import Manifest
from ember.row_tokens import RowSource
from ember.text.generation_state import NOT_VALID
from ember.text.roles import with_turns
from ember.text.sampling import rebuild_chain


def replay_manifest(
    recorded: Json,
    model: Model | StrPath | None,
    opening: Opening,
    experiment: AnyExperiment,
    media: Sequence[Medium | StrPath] | None,
) -> Replay:
    """Repeat a recorded run, and compare every hash. `recorded` has passed `check_manifest`."""
    if media is not None:
        media = list(media) if is_many(media) else [cast(Medium, media)]
    if cause := other_arithmetic(recorded["runtime"]):
        return Replay([cause])
    if experiment is None and "experiment" in recorded["execution"]:
        experiment = rebuild_lineup(recorded["execution"]["experiment"])
    model = open_recorded(recorded, model, opening)
    causes, harmless = other_files(recorded, model)
    sources = _row_sources(recorded, model, media)
    try:
        again = _run_again(recorded, model, experiment, sources).data
    except EmberError as error:
        if not (causes or harmless):
            raise
        return Replay([*harmless, *causes, f"it cannot repeat the run: {error}"])
    of_tokenizer = list(_differing(recorded, again, "tokenizer.sha256"))
    of_prompt = list(_other_prompt(recorded, model))
    if harmless and of_tokenizer and again["tokenizer"]["path"] is None:
        harmless += of_tokenizer + of_prompt  # The vocabulary is metadata, and the ids were run.
    else:
        causes += of_tokenizer + of_prompt
    causes += _other_settings(recorded, again)
    causes += _other_media(recorded, again)
    steps = recorded["result"]["steps"], again["result"]["steps"]
    step, site = _first_difference(*steps)
    if step is not None:
        where = f"step {step} ({steps[1][step]['phase']})"
        layer = "the logits" if site == "after_logits" else f"layer {str(site).partition(':')[0]}"
        causes.append(f"the first difference is in {where}, at {layer} ({site})")
    else:
        causes += _other_results(recorded, again)
    if causes:  # By itself, another version of llguidance is no fault.
        causes += _differing(recorded, again, "execution.llguidance_version")
    found = Replay(causes, step, site, steps_checked=min(map(len, steps)))
    return verdict(found, harmless, is_altered(recorded))


def _row_sources(
    recorded: Json, model: Model, media: Sequence[Medium | StrPath] | None
) -> list[RowSource]:
    entries, sources = recorded["execution"].get("media", []), list[RowSource]()
    n_media = sum(entry["kind"] != "rows" for entry in entries)
    if media is not None and len(media) != n_media:
        raise EmberError(f"the run had {n_media} image(s) or clip(s), but {len(media)} are given")
    given = iter(media or ())
    for entry in entries:
        if entry["kind"] == "rows":
            sources.append(stored_rows(entry))
            continue
        if (projector := parts_of(model).projector) is None:
            raise EmberError("the run had a projector, but this model was loaded without mmproj")
        if (medium := next(given, None)) is None:
            if entry["path"] is None:
                raise EmberError(f"the run's {entry['kind']} came from memory: pass media=[...]")
            medium = find_file(entry, "execution.media", "media")
        if not isinstance(medium, Medium):
            tiles = bool(entry["options"].get("tiles"))
            medium = Image(medium, tiles) if entry["kind"] == "image" else Audio(medium)
        model.tokenize(medium)  # Checks that the projector is for this kind.
        sources.append(MediumRows(medium, projector))
    return sources


def _run_again(
    recorded: Json, model: Model, experiment: AnyExperiment, sources: list[RowSource]
) -> Manifest:
    execution, field = recorded["execution"], "result.prompt_token_ids"
    try:
        info, sampler = model.info, None
        ids = check_prompt(recorded["result"]["prompt_token_ids"], info, 0, info.context_length)
        if execution["sampler"] is not None:
            field = "execution.sampler or execution.seed"
            sampler = rebuild_chain(
                execution["sampler"], whole_number("seed", execution["seed"], 0)
            )
    except EmberError as error:
        raise EmberError(f"{field} cannot be used: {error}") from error
    for entry, source in zip(execution.get("media", []), sources, strict=True):
        place_rows(ids, entry, source)
    ids = with_turns(ids, execution.get("turns"))
    if execution["mode"] == "run":
        manifest = model.run(ids, (), execution["logits"], experiment, record=True).manifest
    else:
        # One step more than was recorded is enough to show that the runs differ.
        limit = min(execution["max_tokens"], len(recorded["result"]["steps"]) + 1)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", NOT_VALID)  # The recorded run has said so.
            stop = execution["stop"]
            done = model.complete(ids, limit, sampler, stop, None, experiment, record=True)
        manifest = done.manifest
    assert manifest is not None
    return manifest


def _differing(recorded: Json, again: Json, /, *fields: str) -> Iterator[str]:
    for field in fields:
        old: object = recorded
        new: object = again
        for key in field.split("."):
            old, new = (each.get(key) if isinstance(each, dict) else None for each in (old, new))
        for found in islice(differences(old, new, field), 1):
            yield found.told("manifest")


def _other_settings(recorded: Json, again: Json) -> Iterator[str]:
    fields = ["runtime.backend", "runtime.precision", "runtime.long_rope", "projector.sha256"]
    fields += [f"execution.experiment.{key}" for key in ("name", "sites", "modifies_execution")]
    # These repeat or follow from other keys. What a reader sees must be what was run.
    fields += [f"execution.{key}" for key in ("temperature", "top_k", "top_p", "logits", "seed")]
    if again["execution"]["mode"] == "run":
        fields += [f"execution.{key}" for key in ("max_tokens", "sampler", "stop")]
    if again["execution"].get("experiment", {}).get("modifies_execution"):
        fields += [f"execution.experiment.{key}" for key in ("parameters", "layer", "stage")]
    return _differing(with_used_rows(recorded), again, *fields)


def _other_media(recorded: Json, again: Json) -> Iterator[str]:
    each = (manifest["execution"].get("media", []) for manifest in (recorded, again))
    for old, new in zip(*each, strict=False):
        if old.get("sha256") != new.get("sha256"):
            yield f"another {old['kind']}: {new['path'] or 'it'} lacks the SHA-256 {old['sha256']}"
        elif old.get("input_sha256") != new.get("input_sha256"):
            yield f"the same {old['kind']} was prepared differently, by other options or libraries"


def _other_prompt(recorded: Json, model: Model) -> Iterator[str]:
    text, ids = recorded["execution"]["prompt"], recorded["result"]["prompt_token_ids"]
    if text is not None and model.tokenize(text) != ids:
        yield "execution.prompt is not the text of result.prompt_token_ids"


def _first_difference(old: list[Json], new: list[Json]) -> tuple[int, str] | tuple[None, None]:
    for step, (was, now) in enumerate(zip(old, new, strict=False)):
        for layer, (a, b) in enumerate(zip_longest(was["layers_sha256"], now["layers_sha256"])):
            if a != b:
                return step, f"{layer}:after_layer"
        if was["logits_sha256"] != now["logits_sha256"]:
            return step, "after_logits"
    return None, None


def _other_results(recorded: Json, again: Json) -> Iterator[str]:
    old, new = recorded["result"]["steps"], again["result"]["steps"]
    if len(old) != len(new):
        yield f"result.steps has {len(old)} steps, but the replay took {len(new)}"
    for i, (before, after) in enumerate(zip(old, new, strict=False)):
        for difference in _differing(before, after, "phase", "start_position", "input_token_count"):
            yield f"result.steps[{i}].{difference}"
    results = (f"result.{key}" for key in ("generated_token_ids", "text", "stop_reason"))
    counts = ["execution.experiment.intervention_count"]
    was, now = ("firings" in each["execution"].get("experiment", {}) for each in (recorded, again))
    # 0.4.0 did not count the firings of a subclass of Edits, and took it always to modify.
    if was or not now or recorded["execution"]["experiment"]["built_in"]:
        counts += ["execution.modified", "execution.experiment.firings"]
    yield from _differing(recorded, again, *results, *counts)
