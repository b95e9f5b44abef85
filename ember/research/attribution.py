"""Direct attribution: what each head and MLP adds to a logit difference by itself."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model, Run
from ember.experiments import AnyExperiment, Job
from ember.formats.sae.in_a_model import ADDED_STAGES
from ember.readings import is_first_reading
from ember.research.arrays import Doubles
from ember.research.edit_terms import EditTerms
from ember.research.measures import Difference
from ember.research.metrics import Metric, answered, measures_for, name_of
from ember.research.origins import Finding, describe_metric, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups

_CAPTURED = ["0:before_layer", "*:heads", "*:after_mlp", "*:after_layer"]
_PROMPTS_AT_ONCE = 256  # Each layer's output projection is dequantized once for this many.


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Finding):
    """A logit difference, split into parts that add up to it.

    Under an experiment, a part counts as far as the edits let it through.

    Attributes:
        total: The logit difference before any soft cap, [prompts].
        embedding: The embedding's part, [prompts].
        heads: Each head's part, [prompts, layers, heads]. Where a layer has fewer heads than
            another, the rest of its row is NaN.
        mlps: Each MLP's part, [prompts, layers].
        other: The part of attention's and the output's biases, and of Gemma 4's per-layer inputs,
            [prompts].
        edits: What the experiment's edits put in, [prompts].
        accumulated: No part itself, but how much of the total is there after each layer, [prompts,
            layers].
    """

    total: Doubles
    embedding: Doubles = field(repr=False)
    heads: Doubles = field(repr=False)
    mlps: Doubles = field(repr=False)
    other: Doubles = field(repr=False)
    accumulated: Doubles = field(repr=False)
    edits: Doubles = field(repr=False)


def _value_bias(model: Model, layer: int, n_heads: int) -> Doubles | float:
    """Patterns sum to 1, so a value bias is in a head's output whatever the head attends to.

    With sinks they do not, and the head decides how much of the bias it passes on.
    """
    if f"{layer}:value" not in model.sites or f"blk.{layer}.attn_sinks.weight" in model.weights:
        return 0.0
    if model.info.architecture.startswith("qwen35"):  # A gate decides how much of it passes.
        return 0.0
    bias = model.direct_path(f"{layer}:attention_input", f"{layer}:value").bias
    return np.repeat(bias, n_heads // len(bias), axis=0)


def _answer_direction(model: Model, answers: NDArray[np.int32]) -> tuple[Doubles, Doubles]:
    """What reads the logit difference off `before_logits`, and what the output's bias adds."""
    weights = model.weights
    head = "output" if "output.weight" in weights else "token_embd"
    right, wrong = (weights.rows(f"{head}.weight", ids).astype(np.float64) for ids in answers.T)
    if f"{head}.bias" not in weights:
        return right - wrong, np.zeros(len(answers))
    bias = weights[f"{head}.bias"].astype(np.float64)
    return right - wrong, bias[answers[:, 0]] - bias[answers[:, 1]]


def _attribute(
    model: Model, last_rows: dict[str, Doubles], answers: NDArray[np.int32], edits: EditTerms
) -> Attribution:
    """Carries one direction back from the logits, and reads each part with it on the way."""

    def back(direction: Doubles, start: str, end: str) -> Doubles:
        return model.direct_path(start, end).pull_back(direction, last_rows[start])

    def part_at(site: str, direction: Doubles, constant: Doubles | float = 0.0) -> Doubles:
        unedited = edits.before(site, last_rows[site]) - constant
        part: Doubles = (unedited * edits.back_through(site, direction)).sum(axis=-1)
        return part

    last = f"{model.info.n_layers - 1}:after_layer"
    direction, constant = _answer_direction(model, answers)
    direction = edits.back_through("before_logits", direction)
    constant += (direction * model.direct_path(last, "before_logits").bias).sum(axis=-1)
    direction = back(direction, last, "before_logits")
    heads, mlps, accumulated, at_the_end = [], [], [], edits.total.copy()
    for layer in reversed(range(model.info.n_layers)):
        direction = edits.back_through(f"{layer + 1}:before_layer", direction)
        accumulated.append((last_rows[f"{layer}:after_layer"] * direction).sum(axis=-1) + constant)
        direction = edits.back_through(f"{layer}:after_layer", direction)
        # The MLP's output and the stream are added, so the same direction reads both.
        direction = back(direction, f"{layer}:after_mlp", f"{layer}:after_layer")
        mlps.append(part_at(f"{layer}:after_mlp", direction))
        direction = edits.back_through(f"{layer}:mid_layer", direction)
        to_attention = edits.back_through(f"{layer}:after_attention", direction)
        to_heads = back(to_attention, f"{layer}:heads", f"{layer}:after_attention")
        bias = _value_bias(model, layer, to_heads.shape[1])
        heads.append(part_at(f"{layer}:heads", to_heads, bias))
    most = max(each.shape[1] for each in heads)
    is_absent = np.arange(most) >= np.array([[each.shape[1]] for each in reversed(heads)])
    heads = [np.pad(each, [(0, 0), (0, most - each.shape[1])]) for each in heads]
    total, embedding = accumulated[0] + at_the_end, part_at("0:before_layer", direction)
    # Layer by layer: NumPy's own order would depend on whether there is one prompt or several.
    other = total - embedding - sum(each.sum(axis=1) for each in heads) - sum(mlps) - edits.total
    by_head, by_mlp, so_far = (np.stack(each[::-1], 1) for each in (heads, mlps, accumulated))
    if not is_first_reading():
        by_head[:, is_absent] = np.nan
    return Attribution(
        total=total,
        embedding=embedding,
        heads=by_head,
        mlps=by_mlp,
        other=other,
        accumulated=so_far,
        edits=edits.total,
    )


def _last_rows(
    model: Model, job: Job, ids: list[list[int]], edits: EditTerms, tick: Callable[[int], object]
) -> dict[str, Doubles]:
    runs, numbers = list[Run](), edits.numbers
    runs_the_head = any(site.stage.endswith("_logits") for site in job.sites)
    for group in groups(model, ids[numbers.start : numbers.stop]):
        own = numbers[group.start : group.stop]
        part, prompts = job.part(own), [ids[number] for number in own]
        watched = edits.watching(part, own)
        runs += model.run_batch(
            prompts, _CAPTURED, "last" if runs_the_head else "none", watched, positions=-1
        )
        job.add(part.firings)
        tick(len(group))
    found = {str(site): [run.captures[site][0] for run in runs] for site in runs[0].captures}
    for site, rows in found.items():
        if not np.isfinite(rows).all():
            raise EmberError(f"there is nothing to attribute: {site} is not finite")
    return {site: np.array(rows, np.float64) for site, rows in found.items()}


def direct_attribution(
    model: Model,
    prompts: Prompts,
    metric: Metric,
    experiment: AnyExperiment = None,
    *,
    progress: bool = False,
) -> Attribution:
    """Split a logit difference at the last position, with every norm's scale held fixed.

    Args:
        model: A loaded model.
        prompts: One prompt, or a list of prompts.
        metric: A `logit_difference`.
        experiment: An edit or a hook, or a list of such, in the background of every run.
        progress: Show a bar.

    Returns:
        An `Attribution`, whose `heads` are [prompts, layers, heads].
    """
    ids, metric = answered(model, prompts, metric)
    measures, job = measures_for(model, metric, ids), Job(model, experiment)
    if not all(isinstance(measure, Difference) for measure in measures):
        raise EmberError("only a logit_difference is a sum of parts")
    if "after_logits" in job.edited_sites:
        raise EmberError("attribution ends before after_logits, so it cannot show an edit there")
    if inside := [site for site in job.edited_sites if site.stage in ADDED_STAGES]:
        raise EmberError(
            f"attribution passes by an SAE, so it cannot show an edit at {min(inside)}: use "
            'attribution_patching with over="features"'
        )
    answers, results = np.array([measure.ids for measure in measures], np.int32), []
    job.begin(ids)
    with progress_bar(progress, "attributing", len(ids), "prompt") as bar:
        for first in range(0, len(ids), _PROMPTS_AT_ONCE):
            edits = EditTerms(job, ids, range(len(ids))[first : first + _PROMPTS_AT_ONCE])
            last_rows = _last_rows(model, job, ids, edits, bar.update)
            results.append(vars(_attribute(model, last_rows, answers[edits.numbers], edits)))
    job.finish(sum(map(len, ids)))
    joined = {name: np.concatenate([each[name] for each in results]) for name in results[0]}
    result = Attribution(**joined)
    if not np.isfinite(result.total).all():
        raise EmberError("there is nothing to attribute: the logit difference is not finite")
    return recorded(
        result,
        model,
        "direct_attribution",
        {"prompts": ids},
        {},
        metric=describe_metric(name_of(metric), measures),
        experiment=experiment,
    )
