"""Runs a manifest again, and says where the two runs part."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from ember.audit.manifest import Manifest, check_manifest
from ember.errors import EmberError, as_path, whole_number
from ember.experiments import ActivationStats, Edits, ZeroLayerOutput
from ember.experiments.edits import rebuild_edit
from ember.experiments.protocol import Experiment
from ember.formats.json_files import Json
from ember.model import Model, load
from ember.text.sampling import rebuild_chain
from ember.version import ARITHMETIC_VERSION

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Replay:
    """True if everything agreed. Otherwise `causes` says what differs, the likeliest cause first.

    `step` and `site` are where the computed values first differ, if they do. Step 0 is the prefill.
    """

    causes: list[str]
    step: int | None = None
    site: str | None = None
    steps_checked: int = 0

    @property
    def ok(self) -> bool:
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok


def replay(
    manifest: Manifest | StrPath,
    model: Model | StrPath | None = None,
    *,
    threads: int | None = None,
    tokenizer: StrPath | None = None,
    experiment: Experiment | None = None,
) -> Replay:
    """Repeat a recorded run, writing nothing, and compare every hash.

    The model and tokenizer default to the recorded paths, or to files of the same names beside
    the manifest. An experiment that is not built in must be passed.
    """
    folder = Path()
    if isinstance(manifest, Manifest):
        check_manifest(manifest.data, "the manifest")
    else:
        folder, manifest = as_path(manifest).parent, Manifest.load(manifest)
    recorded, runtime = manifest.data, manifest.data["runtime"]
    if runtime["arithmetic_version"] != ARITHMETIC_VERSION:
        return Replay(
            [
                f"another arithmetic version: the run used {runtime['arithmetic_version']} (ember "
                f"{runtime['ember_version']}), and this ember computes {ARITHMETIC_VERSION}"
            ]
        )
    if experiment is None and "experiment" in recorded["execution"]:
        experiment = _built_in(recorded["execution"]["experiment"])
    if not isinstance(model, Model):
        if model is None:
            model = _find(recorded, "model", folder)
        if tokenizer is None and recorded["tokenizer"]["path"] is not None:
            tokenizer = _find(recorded, "tokenizer", folder)
        model = load(model, threads, runtime["precision"], runtime["backend"], tokenizer=tokenizer)

    causes = list(_other_model(recorded["model"], model._identity.description))
    try:
        again = _run_again(recorded, model, experiment).data
    except EmberError as error:
        if not causes:
            raise
        return Replay([*causes, f"it cannot repeat the run: {error}"])
    causes += _other_settings(recorded, again)
    causes += _other_prompt(recorded, model)
    steps = recorded["result"]["steps"], again["result"]["steps"]
    step, site = _first_difference(*steps)
    if step is not None:
        where = f"step {step} ({steps[1][step]['phase']})"
        layer = "the logits" if site == "after_logits" else f"layer {str(site).partition(':')[0]}"
        causes.append(f"the first difference is in {where}, at {layer} ({site})")
    else:
        causes += _other_results(recorded, again)
    return Replay(causes, step, site, min(map(len, steps)))


def _find(recorded: Json, what: str, folder: Path) -> Path:
    """Only ever a local file: a manifest cannot start a download."""
    path = Path(recorded[what]["path"])
    for candidate in (path, folder / path.name):
        if os.path.isfile(candidate):  # noqa: PTH113 (Path's own raises on a name that is too long)
            return candidate
    raise EmberError(f"{what}.path, {path}, is not on this machine: name the file with --{what}")


def _built_in(recorded: Json) -> Experiment:
    name, parameters = recorded["name"], recorded["parameters"]
    if recorded["built_in"] and name == ActivationStats.name:
        return ActivationStats()
    try:
        if recorded["built_in"] and name == ZeroLayerOutput.name:
            return ZeroLayerOutput(parameters.get("layer"), parameters.get("stage"))
        if recorded["built_in"] and name == Edits.name:
            return Edits([rebuild_edit(edit) for edit in parameters.get("edits")])
    except (EmberError, TypeError) as error:
        raise EmberError(f"execution.experiment.parameters is damaged: {error}") from error
    raise EmberError(
        f"the experiment {name!r} is not built in, and a manifest holds no code. Replay it from "
        "Python: ember.research.replay(manifest, experiment=...)"
    )


def _run_again(recorded: Json, model: Model, experiment: Experiment | None) -> Manifest:
    execution, field = recorded["execution"], "result.prompt_token_ids"
    try:
        ids, sampler = model._ids(recorded["result"]["prompt_token_ids"]), None
        if execution["sampler"] is not None:
            field = "execution.sampler or execution.seed"
            sampler = rebuild_chain(
                execution["sampler"], whole_number("seed", execution["seed"], 0)
            )
    except EmberError as error:
        raise EmberError(f"{field} cannot be used: {error}") from error
    if execution["mode"] == "run":
        manifest = model.run(ids, (), execution["logits"], experiment, record=True).manifest
    else:
        # One step more than was recorded is enough to show that the runs differ.
        limit = min(execution["max_tokens"], len(recorded["result"]["steps"]) + 1)
        done = model.complete(ids, limit, sampler, execution["stop"], None, experiment, record=True)
        manifest = done.manifest
    assert manifest is not None
    return manifest


def _other_model(recorded: Json, actual: Json) -> Iterator[str]:
    old, new = recorded["tensor_crc32"], actual["tensor_crc32"]
    changed = [name for name in new | old if old.get(name) != new.get(name)]
    tensors = "no tensor differs"
    if changed:
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        tensors = f"it differs in tensor {changed[0]}{more}"
    if recorded["sha256"] != actual["sha256"]:
        yield (
            f"another model file: model.sha256 is {recorded['sha256']}, but {actual['path']} has "
            f"{actual['sha256']}; {tensors}"
        )
    elif changed:
        yield f"model.tensor_crc32 is damaged at {changed[0]}"


def _differing(recorded: Json, again: Json, /, *fields: str) -> Iterator[str]:
    for field in fields:
        old: object = recorded
        new: object = again
        for key in field.split("."):
            old, new = (each.get(key) if isinstance(each, dict) else None for each in (old, new))
        if old != new:
            yield f"{field} is {old!r:.200} in the manifest, but {new!r:.200} in the replay"


def _other_settings(recorded: Json, again: Json) -> Iterator[str]:
    fields = ["runtime.backend", "runtime.precision", "tokenizer.sha256"]
    fields += [f"execution.experiment.{key}" for key in ("name", "sites", "modifies_execution")]
    if again["execution"]["mode"] == "generate":  # What a reader sees must be what was run.
        fields += [f"execution.{key}" for key in ("temperature", "top_k", "top_p")]
    if again["execution"].get("experiment", {}).get("modifies_execution"):
        fields.append("execution.experiment.parameters")
    return _differing(recorded, again, *fields)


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
    old, new = (len(each["result"]["steps"]) for each in (recorded, again))
    if old != new:
        yield f"result.steps has {old} steps, but the replay took {new}"
    for i, pair in enumerate(
        zip(*(each["result"]["steps"] for each in (recorded, again)), strict=False)
    ):
        for difference in _differing(
            pair[0], pair[1], "phase", "start_position", "input_token_count"
        ):
            yield f"result.steps[{i}].{difference}"
    results = (f"result.{key}" for key in ("generated_token_ids", "text", "stop_reason"))
    counts = (f"execution.experiment.{key}" for key in ("intervention_count", "firings"))
    yield from _differing(recorded, again, *results, "execution.modified", *counts)
