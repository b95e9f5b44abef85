"""The axes of each job's values: to check their shapes in a file, and to say where a cell is."""

from collections.abc import Iterator, Sequence
from typing import Any

from ember.formats.json_files import Json
from ember.records.origin import Origin
from ember.records.result_file import DamagedResult
from ember.research.cells import column_name
from ember.research.examples import EXAMPLE_TOKENS

_GRID = {
    "layers": "layer",
    "columns": "column",
    "positions": "column",
    "values": "prompt layer column",
    **dict.fromkeys(("baseline", "clean", "corrupt"), "prompt"),
    **{f"verification.{name}": "estimate" for name in ("cells", "estimated", "exact")},
}
_SALIENCY = dict.fromkeys(("tokens", "labels", "scores"), "position")
_BATCH = {"items": "item"}

#: By job, the names of the axes of each list or array. Axes of one name have one length.
_AXES = {
    "sweep": {"values": "prompt variant", "baseline": "prompt"},
    **dict.fromkeys(("patch_sweep", "attribution_patching", "ablation_sweep", "path_patch"), _GRID),
    "direct_attribution": {
        **dict.fromkeys(("total", "embedding", "other", "edits"), "prompt"),
        **dict.fromkeys(("mlps", "accumulated"), "prompt layer"),
        "heads": "prompt layer head",
    },
    "find_circuit": {
        **dict.fromkeys(("clean", "corrupt"), "prompt"),
        "receivers": "receiver",
        "senders": "sender",
        "scores": "receiver sender",
    },
    **dict.fromkeys(("saliency", "integrated_gradients"), _SALIENCY),
    "logit_lens": {
        "tokens": "position",
        "sites": "site",
        "positions": "column",
        "logits": "site column token",
    },
    "attention_patterns": {
        **dict.fromkeys(("tokens", "labels"), "position"),
        "heads": "pattern",
        "patterns": "pattern query key",
    },
    "head_scores": dict.fromkeys(("induction", "previous_token", "duplicate_token"), "layer head"),
    "survey_features": {
        **dict.fromkeys(("frequency", "largest"), "feature"),
        "examples.features": "kept",
        "examples.activations": "kept example",
        "examples.places": "kept example sample_or_position",
        "examples.tokens": "kept example context",
    },
    "score": {"tokens": "position", "logprobs": "scored", "ranks": "scored"},
    **dict.fromkeys(("run_batch", "complete_batch", "score_batch", "strength_sweep"), _BATCH),
}


def _fields(values: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _known_sizes(origin: Origin, values: Json) -> dict[str, int]:
    info, prompts = origin.model.info, origin.prompts
    sizes = {"prompt": len(prompts.get("held_out_clean", ())) or origin.n_prompts}
    sizes |= {"item": origin.n_items, "token": info.vocab_size, "site": info.n_layers + 1}
    sizes |= {"sample_or_position": 2, "context": EXAMPLE_TOKENS}
    sizes["sender"] = 1 + info.n_layers * (info.n_heads + 1)
    if origin.arguments and origin.arguments.variants:
        sizes["variant"] = len(origin.arguments.variants)
    if "prompt" in prompts:
        sizes |= dict.fromkeys(("position", "query", "key"), len(prompts["prompt"][0]))
    if "start" in values:
        sizes["scored"] = sizes["position"] - values["start"]
    return sizes


def _lists_by_item(origin: Origin) -> Iterator[tuple[str, Sequence[Any] | None]]:
    """The arguments that have an entry for each prompt, or for each item of a batch."""
    yield "prompts.corrupt", origin.prompts.get("corrupt")
    yield "settings.seeds", origin.settings.get("seeds")
    yield "settings.prompt_lengths", origin.settings.get("prompt_lengths")
    if origin.job != "logit_lens":  # Its positions are all of one prompt.
        yield "settings.positions", origin.settings.get("positions")
    if origin.arguments and origin.arguments.metrics:
        yield "metrics.metric.by_prompt", origin.arguments.metrics["metric"]["by_prompt"]


def check_shapes(origin: Origin, values: Json) -> None:
    """That the values fit each other, the prompts and the model."""
    for field, entries in _lists_by_item(origin):
        if entries is not None and len(entries) != origin.n_items:
            raise DamagedResult(field, f"it has {len(entries)} entries, and not {origin.n_items}")
    for place, item in enumerate(values.get("items", ())):
        _check_item(item, f"values.items[{place}]")
    sizes, named = _known_sizes(origin, values), _AXES[origin.job]
    for field, value in _fields(values):
        if field not in named:
            continue
        shape = getattr(value, "shape", (len(value),))
        for axis, size in zip(named[field].split(), shape, strict=True):
            if sizes.setdefault(axis, size) != size or (not size and axis != "item"):
                problem = (
                    f"its {axis} axis has {size} entries, where {sizes[axis] or 'some'} belong"
                )
                raise DamagedResult(f"values.{field}", problem)


def _check_item(item: Json, field: str) -> None:
    """A score or a completion has a figure of each kind for each token that it scored."""
    n_scored = len(item["tokens"]) - item.get("start", 0)
    for name in ("logprobs", "ranks", "top_logprobs"):
        if item.get(name) is not None and len(item[name]) != n_scored:
            problem = f"it has {len(item[name])} entries, for {n_scored} tokens"
            raise DamagedResult(f"{field}.{name}", problem)


def labels_along(axis: str, size: int, origin: Origin, values: Json, prompt: int = 0) -> list[str]:
    """What each index of an axis stands for, such as "layer 4" or "position 2 ' Mary'".

    Positions and tokens are those of one `prompt`.
    """

    def positions(chosen: Sequence[int]) -> list[str]:
        ids = origin.main_prompts[prompt]
        name = axis if axis in ("query", "key") else "position"
        return [f"{name} {at} {origin.labels([ids[at]])[0]!r}" for at in chosen]

    if axis in ("position", "query", "key"):
        return positions(range(size))
    if axis == "scored":
        return positions(range(values["start"], values["start"] + size))
    if axis == "column" and values["positions"] is not None:
        return positions(origin.settings["positions"][prompt] if prompt else values["positions"])
    if axis == "column":
        return [f"{column_name(values['over'])} {column}" for column in values["columns"]]
    if axis == "layer" and "layers" in values:
        return [f"layer {layer}" for layer in values["layers"]]
    if axis == "pattern":
        return [f"layer {layer}, head {head}" for layer, head in values["heads"]]
    if axis == "kept":
        return [f"feature {feature}" for feature in values["examples"]["features"]]
    if axis in ("site", "sender", "receiver"):
        return [f"{axis} {name}" for name in values[f"{axis}s"]]
    return [f"{axis} {index}" for index in range(size)]


def place_of(field: str, index: Sequence[int], origin: Origin, values: Json) -> str:
    """Such as "prompt 0, layer 4, head 2". Empty for a field whose axes have no names."""
    axes = _AXES[origin.job].get(field, "").split()
    if not axes or len(axes) != len(index):
        return ""
    cell = dict(zip(axes, index, strict=True))
    prompt = cell.get("prompt", 0)
    return ", ".join(
        labels_along(axis, at + 1, origin, values, prompt)[at] for axis, at in cell.items()
    )
