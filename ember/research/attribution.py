"""Direct attribution: what each head and MLP adds to a logit difference by itself."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.experiments.protocol import Experiment
from ember.model import Model
from ember.plan import ops
from ember.plan.sites import Site
from ember.research import plots
from ember.research.metrics import Difference, Metric, measures
from ember.research.progress import progress_bar
from ember.research.prompts import Prompts, groups, token_lists

Doubles = NDArray[np.float64]
Kind = TypeVar("Kind", bound=ops.Op)

_CAPTURED = ["0:before_layer", "*:heads", "*:after_mlp", "*:after_layer"]
_PROMPTS_AT_ONCE = 256  # Each layer's output projection is dequantized once for this many.


@dataclass(frozen=True, eq=False)
class Attribution:
    """Every array has the prompts first. `total` is the logit difference before any soft cap.

    It is the sum of `embedding`, `heads` [prompts, layers, heads], `mlps` [prompts, layers] and
    `other`: attention's and the output's biases, and Gemma 4's per-layer inputs. `accumulated`
    [prompts, layers] is the part of it that is there after each layer.
    """

    total: Doubles
    embedding: Doubles = field(repr=False)
    heads: Doubles = field(repr=False)
    mlps: Doubles = field(repr=False)
    other: Doubles = field(repr=False)
    accumulated: Doubles = field(repr=False)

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


def _by_head(plan: ops.Plan, layer: int, heads: Doubles, direction: Doubles) -> Doubles:
    span = f"{layer}:heads", f"{layer}:after_attention"
    [projection] = _between(plan, *span, ops.Linear)
    weight = projection.weight.dequantize(slice(None)).astype(np.float64)
    for norm in _between(plan, *span, ops.Norm):
        bias = 0 if projection.bias is None else projection.bias
        direction = _through_norm(direction, norm, heads.reshape(len(heads), -1) @ weight.T + bias)
    own = heads - _value_bias(plan, layer, heads.shape[1:])
    parts: Doubles = (own * (direction @ weight).reshape(heads.shape)).sum(axis=-1)
    return parts


def _attribute(
    plan: ops.Plan, last_rows: dict[str, Doubles], answers: NDArray[np.int32]
) -> Iterator[Doubles]:
    """The fields of an Attribution, in order."""
    n_layers, head = plan.info.n_layers, plan.head
    right, wrong = (head.weight.dequantize(ids).astype(np.float64) for ids in answers.T)
    [norm] = _between(plan, f"{n_layers - 1}:after_layer", "before_logits", ops.Norm)
    constant = np.zeros(len(answers)) if norm.bias is None else (right - wrong) @ norm.bias
    if head.bias is not None:
        constant += head.bias[answers[:, 0]] - head.bias[answers[:, 1]]
    direction = _through_norm(right - wrong, norm, last_rows[f"{n_layers - 1}:after_layer"])

    def along(site: str) -> Doubles:
        projected: Doubles = (last_rows[site] * direction).sum(axis=-1)
        return projected

    heads, mlps, accumulated = [], [], []
    for layer in reversed(range(n_layers)):
        accumulated.append(along(f"{layer}:after_layer") + constant)
        for op in _between(plan, f"{layer}:after_mlp", f"{layer}:after_layer", ops.Elementwise):
            if op.formula == "scale":  # Of the whole residual stream.
                direction = direction * op.constant
        mlps.append(along(f"{layer}:after_mlp"))
        heads.append(_by_head(plan, layer, last_rows[f"{layer}:heads"], direction))
    total, embedding = accumulated[0], along("0:before_layer")
    yield from (total, embedding, np.stack(heads[::-1], 1), np.stack(mlps[::-1], 1))
    yield total - embedding - np.sum(heads, axis=(0, 2)) - np.sum(mlps, axis=0)
    yield np.stack(accumulated[::-1], 1)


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
    with progress_bar(progress, "attributing", len(ids), "prompt") as bar:
        for first in range(0, len(ids), _PROMPTS_AT_ONCE):
            part, rows = ids[first : first + _PROMPTS_AT_ONCE], []
            for group in groups(part):
                for run in model.run_batch([part[i] for i in group], _CAPTURED, "none", experiment):
                    rows.append({site: values[-1].copy() for site, values in run.captures.items()})
                bar.update(len(group))
            last_rows = {str(s): np.array([row[s] for row in rows], np.float64) for s in rows[0]}
            own = answers[first : first + _PROMPTS_AT_ONCE]
            results.append(list(_attribute(model._backend.plan, last_rows, own)))
    return Attribution(*map(np.concatenate, zip(*results, strict=True)))
