"""Direct attribution: what each head and MLP adds to a logit difference by itself."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.experiments.protocol import Experiment, Outcome
from ember.api.model import Model
from ember.plan import ops
from ember.plan.sites import LOGIT_STAGES, Site
from ember.research import plots
from ember.research.edit_terms import EditTerms, Watched
from ember.research.metrics import Difference, Metric, measures
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups, token_lists
from ember.runtime.batch import Logits, evaluate, make_span
from ember.runtime.hooks import Hooks

Doubles = NDArray[np.float64]
Kind = TypeVar("Kind", bound=ops.Op)

_CAPTURED = ["0:before_layer", "*:heads", "*:after_mlp", "*:after_layer"]
_PROMPTS_AT_ONCE = 256  # Each layer's output projection is dequantized once for this many.


@dataclass(frozen=True, eq=False)
class Attribution:
    """Every array has the prompts first. `total` is the logit difference before any soft cap.

    It is the sum of `embedding`, `heads` [prompts, layers, heads], `mlps` [prompts, layers] and
    `other`: attention's and the output's biases, and Gemma 4's per-layer inputs. Under an
    experiment, a part counts as far as the edits let it through, and `edits` is what they put in.
    `accumulated` [prompts, layers] is the part of the total that is there after each layer.
    """

    total: Doubles
    embedding: Doubles = field(repr=False)
    heads: Doubles = field(repr=False)
    mlps: Doubles = field(repr=False)
    other: Doubles = field(repr=False)
    accumulated: Doubles = field(repr=False)
    edits: Doubles = field(default_factory=lambda: np.zeros(1), repr=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> plots.Figure:
        """A heat map of the means. Returns the figure, and saves it to `path`."""
        cells = np.column_stack([self.heads.mean(axis=0), self.mlps.mean(axis=0)])
        columns = [*map(str, range(self.heads.shape[2])), "MLP"]
        legend = "added to the logit difference"
        return plots.layer_map(cells, columns, "head", "Direct attribution", legend, path)


def _between(plan: ops.Plan, first: str, last: str, kind: type[Kind]) -> list[Kind]:
    start, end = (plan.ops.index(plan.hooks[Site(site)]) for site in (first, last))
    return [op for op in plan.ops[start:end] if isinstance(op, kind)]


def _through_norm(direction: Doubles, norm: ops.Norm, x: Doubles) -> Doubles:
    """The direction before a norm, with its scale frozen at what its input `x` gives."""
    if norm.weight is not None:
        direction = direction * norm.weight
    if norm.centered:
        direction, x = (each - each.mean(axis=-1, keepdims=True) for each in (direction, x))
    scaled: Doubles = direction / np.sqrt((x * x).mean(axis=-1, keepdims=True) + norm.eps)
    return scaled


def _value_bias(plan: ops.Plan, layer: int, shape: tuple[int, ...]) -> Doubles | float:
    """Patterns sum to 1, so a value bias is in a head's output whatever the head attends to."""
    hook = plan.hooks.get(Site(f"{layer}:value"))
    for op in plan.ops if hook else ():
        if hook and isinstance(op, ops.Linear) and op.out is hook.inputs[0] and op.bias is not None:
            by_head = op.bias.reshape(hook.shape).astype(np.float64)
            return np.repeat(by_head, shape[0] // len(by_head), axis=0)
    return 0.0


def _by_head(
    plan: ops.Plan, layer: int, heads: Doubles, direction: Doubles, edits: EditTerms
) -> Doubles:
    span = f"{layer}:heads", f"{layer}:after_attention"
    [projection] = _between(plan, *span, ops.Linear)
    weight = projection.weight.dequantize(slice(None)).astype(np.float64)
    for norm in _between(plan, *span, ops.Norm):
        bias = 0 if projection.bias is None else projection.bias
        direction = _through_norm(direction, norm, heads.reshape(len(heads), -1) @ weight.T + bias)
    direction = edits.back_through(span[0], (direction @ weight).reshape(heads.shape))
    own = edits.before(span[0], heads) - _value_bias(plan, layer, heads.shape[1:])
    parts: Doubles = (own * direction).sum(axis=-1)
    return parts


def _attribute(
    plan: ops.Plan, last_rows: dict[str, Doubles], answers: NDArray[np.int32], edits: EditTerms
) -> Iterator[Doubles]:
    """The fields of an Attribution, in order."""
    n_layers, head = plan.info.n_layers, plan.head
    right, wrong = (head.weight.dequantize(ids).astype(np.float64) for ids in answers.T)
    [norm] = _between(plan, f"{n_layers - 1}:after_layer", "before_logits", ops.Norm)
    direction = edits.back_through("before_logits", right - wrong)
    constant = np.zeros(len(answers)) if norm.bias is None else direction @ norm.bias
    if head.bias is not None:
        constant += head.bias[answers[:, 0]] - head.bias[answers[:, 1]]
    direction = _through_norm(direction, norm, last_rows[f"{n_layers - 1}:after_layer"])

    def part_at(site: str, direction: Doubles) -> Doubles:
        unedited = edits.before(site, last_rows[site])
        part: Doubles = (unedited * edits.back_through(site, direction)).sum(axis=-1)
        return part

    heads, mlps, accumulated, at_the_end = [], [], [], edits.total.copy()
    for layer in reversed(range(n_layers)):
        direction = edits.back_through(f"{layer + 1}:before_layer", direction)
        accumulated.append((last_rows[f"{layer}:after_layer"] * direction).sum(axis=-1) + constant)
        direction = edits.back_through(f"{layer}:after_layer", direction)
        for op in _between(plan, f"{layer}:after_mlp", f"{layer}:after_layer", ops.Elementwise):
            if op.formula == "scale":  # Of the whole residual stream.
                direction = direction * op.constant
        mlps.append(part_at(f"{layer}:after_mlp", direction))
        direction = edits.back_through(f"{layer}:mid_layer", direction)
        to_heads = edits.back_through(f"{layer}:after_attention", direction)
        heads.append(_by_head(plan, layer, last_rows[f"{layer}:heads"], to_heads, edits))
    total, embedding = accumulated[0] + at_the_end, part_at("0:before_layer", direction)
    yield from (total, embedding, np.stack(heads[::-1], 1), np.stack(mlps[::-1], 1))
    yield total - embedding - np.sum(heads, axis=(0, 2)) - np.sum(mlps, axis=0) - edits.total
    yield from (np.stack(accumulated[::-1], 1), edits.total)


def _last_rows(
    model: Model, hooks: Hooks, ids: list[list[int]], numbers: range, tick: Callable[[int], object]
) -> dict[str, Doubles]:
    session, rows = model._backend.session(), []
    logits: Logits = "last" if hooks.sites & {*LOGIT_STAGES} else "none"
    for group in groups(ids[numbers.start : numbers.stop]):
        own = numbers[group.start : group.stop]
        spans = [make_span(number, 0, ids[number], logits) for number in own]
        evaluate(session, spans, hooks, "prefill", keep_cache=False)
        for number in own:
            rows.append({site: x[-1].copy() for site, x in hooks.take_captures(number).items()})
        tick(len(group))
    return {str(site): np.array([row[site] for row in rows], np.float64) for site in rows[0]}


def direct_attribution(
    model: Model,
    prompts: Prompts,
    metric: Metric,
    experiment: Experiment | None = None,
    *,
    progress: bool = False,
) -> Attribution:
    """Split a `logit_difference` at the last position, with every norm's scale held fixed."""
    ids = token_lists(model, prompts)
    chosen = measures(model, metric, len(ids))
    if not isinstance(chosen[0], Difference):
        raise EmberError("only a logit_difference is a sum of parts")
    answers, results = np.array([measure.ids for measure in chosen], np.int32), []
    plan, watched = model._backend.plan, None
    if isinstance(experiment, Experiment):  # Hooks refuses anything else.
        experiment = watched = Watched(experiment, ids)
    hooks = Hooks(plan, experiment, _CAPTURED)
    if watched and "after_logits" in hooks.sites and not watched.observation_only:
        raise EmberError("attribution ends before after_logits, so it cannot show an edit there")
    hooks.before_prefill(ids)
    with progress_bar(progress, "attributing", len(ids), "prompt") as bar:
        for first in range(0, len(ids), _PROMPTS_AT_ONCE):
            numbers = range(len(ids))[first : first + _PROMPTS_AT_ONCE]
            last_rows = _last_rows(model, hooks, ids, numbers, bar.update)
            for site, rows in last_rows.items():
                if not np.isfinite(rows).all():
                    raise EmberError(f"there is nothing to attribute: {site} is not finite")
            edits = watched.take(numbers) if watched else EditTerms(len(numbers))
            results.append(list(_attribute(plan, last_rows, answers[numbers], edits)))
    hooks.finish(Outcome(sum(map(len, ids)), 0, 0))
    result = Attribution(*map(np.concatenate, zip(*results, strict=True)))
    if not np.isfinite(result.total).all():
        raise EmberError("there is nothing to attribute: the logit difference is not finite")
    return result
