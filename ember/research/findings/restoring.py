"""Makes each job's result again from the values in its file."""

from collections.abc import Callable, Iterable
from typing import Any

from ember import Completion, ResultList, Run, Score, Site
from ember.api.batches import mark_items
from ember.api.results import Timings, captures_of
from ember.formats.json_files import Json
from ember.records.origin import Origin, Savable
from ember.records.result_file import DamagedResult
from ember.research.attention import HeadScores, Patterns
from ember.research.attribution import Attribution
from ember.research.circuits.circuit import Circuit
from ember.research.circuits.graph import Graph
from ember.research.examples import TopExamples
from ember.research.grids import AblationSweep, PatchSweep, Verification
from ember.research.lens import Lens
from ember.research.path_patching import PathPatch
from ember.research.steering import StrengthSweep
from ember.research.survey import FeatureSurvey
from ember.research.sweeps import Sweep
from ember.research.token_scores import Saliency


def _require_below(field: str, indices: Iterable[int] | None, size: int) -> None:
    if (largest := max(indices or (), default=0)) >= size:
        raise DamagedResult(f"values.{field}", f"it has {largest}, but only 0 to {size - 1} exist")


def _grid(origin: Origin, values: Json) -> Json:
    _require_below("positions", values["positions"], len(origin.main_prompts[0]))
    _require_below("layers", values["layers"], origin.model.info.n_layers)
    return values


def _patch_sweep(origin: Origin, values: Json) -> PatchSweep:
    if found := values["verification"]:
        found = Verification(**found | {"cells": list(map(tuple, found["cells"]))})
    return PatchSweep(**_grid(origin, values) | {"verification": found})


def _path_patch(origin: Origin, values: Json) -> PathPatch:
    if (to := values["to"]) != "logits":
        to = [(Site(site), head) for site, head in to]
    return PathPatch(**_grid(origin, values) | {"to": to})


def _circuit(origin: Origin, values: Json) -> Circuit:
    info, n_kv_heads = origin.model.info, values["n_kv_heads"]
    if info.n_heads % n_kv_heads:
        raise DamagedResult("values.n_kv_heads", f"it does not divide the {info.n_heads} heads")
    graph = Graph(info, n_kv_heads, values["is_parallel"])
    names = {"senders": graph.senders, "receivers": [each.name for each in graph.receivers]}
    for field, expected in names.items():
        if values[field] != expected:
            raise DamagedResult(f"values.{field}", "they are not those of this model's shape")
    _require_below("n_edges", [values["n_edges"]], graph.n_edges + 1)
    public = {k: values[k] for k in ("metric", "method", "steps", "n_edges", "clean", "corrupt")}
    scores = values["scores"]
    return Circuit(**public, _model=None, _pairs=[], _graph=graph, _scores=scores, _last=None)


def _saliency(origin: Origin, values: Json) -> Saliency:
    numbers: Json = {
        k: float(values[k]) for k in ("value", "baseline_value") if values[k] is not None
    }
    return Saliency(**values | numbers)


def _lens(origin: Origin, values: Json) -> Lens:
    _require_below("positions", values["positions"], len(values["tokens"]))
    if values["positions"] != origin.settings["positions"]:
        raise DamagedResult("values.positions", "they are not those of settings.positions")
    sites = list(map(Site, values["sites"]))
    return Lens(values["tokens"], values["positions"], sites, values["logits"], origin.spellings)


def _patterns(origin: Origin, values: Json) -> Patterns:
    by_head = dict(zip(map(tuple, values["heads"]), values["patterns"], strict=True))
    return Patterns(values["tokens"], values["labels"], by_head)


def _survey(origin: Origin, values: Json) -> FeatureSurvey:
    fields: Json = values | {name: float(values[name]) for name in ("l0", "explained_variance")}
    fields["site"], examples = Site(values["site"]), fields.pop("examples")
    _require_below("examples.features", examples["features"], len(values["frequency"]))
    return FeatureSurvey(**fields, _top=TopExamples.restored(examples), _tokenizer=origin.spellings)


def _item_fields(origin: Origin, values: Json, tokens_field: str, prompt: list[int]) -> Json:
    """The captures get their order back, and the tokens the images or clips that they stand for."""
    order = {site: place for place, site in enumerate(origin.settings.get("capture", ()))}
    sites = sorted(values["captures"], key=lambda site: order.get(site, len(order)))
    captures = {Site(site): values["captures"][site] for site in sites}
    tokens = list(prompt) if values[tokens_field] == prompt else values[tokens_field]
    n_layers = origin.model.info.n_layers
    return values | {"captures": captures_of(captures, n_layers), tokens_field: tokens}


def _run(origin: Origin, values: Json, prompt: list[int]) -> Run:
    fields = _item_fields(origin, values, "tokens", prompt)
    fields["chunks"] = [range(*ends) for ends in values["chunks"]]
    return Run(**fields)


def _score(origin: Origin, values: Json, prompt: list[int]) -> Score:
    return Score(**_item_fields(origin, values, "tokens", prompt))


def _completion(origin: Origin, values: Json, prompt: list[int]) -> Completion:
    fields = _item_fields(origin, values, "prompt_tokens", prompt)
    if (tops := values["top_logprobs"]) is not None:
        fields["top_logprobs"] = [[(token, float(each)) for token, each in top] for top in tops]
    fields["timings"] = Timings(**values["timings"])
    # Version 1 told no thought from the answer.
    fields.setdefault("answer", None if values["valid"] is False else values["text"])
    return Completion(**fields, manifest=None)


def _batch(origin: Origin, values: Json) -> Savable:
    make = {"run_batch": _run, "score_batch": _score, "complete_batch": _completion}[origin.job]
    pairs = zip(values["items"], origin.prompts["prompts"], strict=True)
    items: list[Any] = [make(origin, item, prompt) for item, prompt in pairs]
    return ResultList(mark_items(items, origin))


def _strength_sweep(origin: Origin, values: Json) -> StrengthSweep:
    items = [_completion(origin, item, origin.prompts["prompt"][0]) for item in values["items"]]
    strengths = map(float, origin.settings["strengths"])
    return StrengthSweep(zip(strengths, mark_items(items, origin), strict=True))


_BY_JOB: dict[str, Callable[[Origin, Json], Savable]] = {
    "sweep": lambda origin, values: Sweep(**values),
    "patch_sweep": _patch_sweep,
    "attribution_patching": _patch_sweep,
    "ablation_sweep": lambda origin, values: AblationSweep(**_grid(origin, values)),
    "path_patch": _path_patch,
    "direct_attribution": lambda origin, values: Attribution(**values),
    "find_circuit": _circuit,
    "saliency": _saliency,
    "integrated_gradients": _saliency,
    "logit_lens": _lens,
    "attention_patterns": _patterns,
    "head_scores": lambda origin, values: HeadScores(**values),
    "survey_features": _survey,
    "score": lambda origin, values: _score(origin, values, origin.prompts["prompt"][0]),
    "run_batch": _batch,
    "complete_batch": _batch,
    "score_batch": _batch,
    "strength_sweep": _strength_sweep,
}


def restored(origin: Origin, values: Json) -> Savable:
    """`values` have passed the schema and `check_shapes`, and their arrays have been read."""
    return _BY_JOB[origin.job](origin, values)
