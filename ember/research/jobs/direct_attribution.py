"""Direct attribution: what each head and MLP adds to a logit difference by itself."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model, Site
from ember.api.access import require_one_stream
from ember.display import Axis, Labelled, View
from ember.experiments import AnyExperiment, PerPrompt
from ember.formats.json_files import Json
from ember.formats.sae import ADDED_STAGES
from ember.intervals import Sample
from ember.plan.sites import STREAM_STAGES
from ember.plan.values import Doubles
from ember.readings import is_first_reading
from ember.records.fields import Axes
from ember.records.result import Result, origin_of
from ember.research.jobs.edit_terms import EditTerms
from ember.research.measures import Difference, Measure, site_of
from ember.research.metrics import Metric
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.items import Work, site_bytes
from ember.research.runner.runner import Arrays, Runner, Stage
from ember.research.site_measures import Projection
from ember.research.span_measures import Averaged, MeanLogit
from ember.runtime.spans import Logits

_BATCH_ROWS = 4096  # Each layer's output projection is dequantized once for a batch.
_MEAN = -1  # In the place of a wrong token, it stands for the vocabulary's mean.
_HEAD_ROWS = 2048  # So many rows of the output head are dequantized at a time.

_ByPrompt = Annotated[Doubles, Axes("prompt")]


@dataclass(frozen=True, eq=False)
class Attribution(Result):
    """A logit difference, or a projection of the stream, split into parts that add up to it.

    Under an experiment, a part counts as far as the edits let it through. With a metric over
    several positions, each part is the mean over those.

    Attributes:
        total: The metric, for logits before any soft cap, [prompts].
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

    total: _ByPrompt
    embedding: _ByPrompt
    heads: Annotated[Doubles, Axes("prompt", "layer", "head")]
    mlps: Annotated[Doubles, Axes("prompt", "layer")]
    other: _ByPrompt
    accumulated: Annotated[Doubles, Axes("prompt", "layer")]
    edits: _ByPrompt

    @property
    def _quantity(self) -> str:
        origin = origin_of(self)
        return str(origin.arguments.metrics["metric"]["name"]) if origin else "metric"

    def _effect(self) -> Labelled:
        n_prompts, n_layers, n_heads = self.heads.shape
        parts: list[tuple[str, str, int | None, int | None]] = [
            ("embedding", "embedding", None, None)
        ]
        parts += [(f"layer {n}, head {h}", "head", n, h) for n, h in np.ndindex(n_layers, n_heads)]
        parts += [(f"layer {n}, MLP", "mlp", n, None) for n in range(n_layers)]
        parts += [(name, name, None, None) for name in ("other", "edits")]
        names, *columns = zip(*parts, strict=True)
        by_part = Axis(
            "", names, own_columns=dict(zip(("part", "layer", "head"), columns, strict=True))
        )
        heads = self.heads.reshape(n_prompts, -1)
        values = np.column_stack([self.embedding, heads, self.mlps, self.other, self.edits])
        axes = self._axis("prompt", n_prompts), by_part
        return Labelled(values, axes, "value", f"part of the {self._quantity}")

    def _samples(self) -> dict[str, Sample]:
        return {"heads": Sample(self.heads)} | super()._samples()

    def _compared(self, saved: Self) -> Labelled:
        """The parts to compare. The biases and the edits are no components, so they are NaN."""
        parts = self._drawn()
        parts.values[-2:] = np.nan
        return parts

    def _views(self) -> list[View]:
        cells = np.concatenate([self.heads, self.mlps[..., None]], axis=2)
        columns = Axis("head", [*map(str, range(self.heads.shape[2])), "MLP"])
        axes = self._axis("prompt", len(cells)), self._axis("layer", cells.shape[1]), columns
        rest = (self.embedding + self.other + self.edits).mean()
        note = f"The total is {self.total.mean():.3g}, of which {rest:.3g} is from no head or MLP."
        parts = Labelled(cells, axes, legend=f"added to the {self._quantity}").mean()
        return [parts.view("Direct attribution", note), self._largest()]


def _value_bias(model: Model, layer: int, n_heads: int) -> Doubles | float:
    """A layer's value bias. Patterns sum to 1, so it is in a head's output wherever it attends.

    With sinks they do not, and the head decides how much of the bias it passes on.
    """
    if f"{layer}:value" not in model.sites or f"blk.{layer}.attn_sinks.weight" in model.weights:
        return 0.0
    if model.info.architecture.startswith(("qwen35", "lfm3")):  # A gate scales what passes.
        return 0.0
    bias = model.direct_path(f"{layer}:attention_input", f"{layer}:value").bias
    return np.repeat(bias, n_heads // len(bias), axis=0)


def _answer_direction(model: Model, answers: NDArray[np.int32]) -> tuple[Doubles, Doubles]:
    """What reads the logit difference off `before_logits`, and what the output's bias adds."""
    weights = model.weights
    head = "output" if "output.weight" in weights else "token_embd"
    name, size = f"{head}.weight", model.info.vocab_size
    right, wrong = (weights.rows(name, ids % size).astype(np.float64) for ids in answers.T)
    if (answers == _MEAN).any():
        parts = (range(size)[first : first + _HEAD_ROWS] for first in range(0, size, _HEAD_ROWS))
        total = sum(weights.rows(name, part).sum(axis=0, dtype=np.float64) for part in parts)
        wrong[answers[:, 1] == _MEAN] = total / size
    if f"{head}.bias" not in weights:
        return right - wrong, np.zeros(len(answers))
    bias = weights[f"{head}.bias"].astype(np.float64)
    bias = np.append(bias, bias.mean())
    return right - wrong, bias[answers[:, 0]] - bias[answers[:, 1]]


def _captured(model: Model, end: Site | None) -> list[Site]:
    """The sites that hold the parts of the stream at `end`, or after the last layer."""
    names = ["0:before_layer", "*:heads", "*:after_mlp", "*:after_layer", end or "-1:after_layer"]
    sites = model.expand_sites(names)
    return sites[: sites.index(end) + 1] if end else sites


def _attribute(
    model: Model, rows_at: dict[str, Doubles], end: Site | None, read: list[Any], edits: EditTerms
) -> Arrays:
    """Carries one direction back from the logits or `end`, and reads each part with it on the way.

    For each row, `read` has its right and its wrong token, or its direction at `end`.
    """

    def back(direction: Doubles, start: str, end: str) -> Doubles:
        return model.direct_path(start, end).pull_back(direction, rows_at[start])

    def part_at(site: str, direction: Doubles, constant: Doubles | float = 0.0) -> Doubles:
        unedited = edits.before(site, rows_at[site]) - constant
        part: Doubles = (unedited * edits.back_through(site, direction)).sum(axis=-1)
        return part

    if end:
        direction, constant = np.array(read), np.zeros(len(read))
    else:
        end = Site(f"{model.info.n_layers - 1}:after_layer")
        direction, constant = _answer_direction(model, np.array(read, np.int32))
        direction = edits.back_through("before_logits", direction)
        constant += (direction * model.direct_path(end, "before_logits").bias).sum(axis=-1)
        direction = back(direction, end, "before_logits")
    total = (rows_at[end] * direction).sum(axis=-1) + constant + edits.total
    heads, mlps, accumulated, nothing = [], [], [], np.zeros(len(read))
    for layer in reversed(range(model.info.n_layers)):
        if f"{layer + 1}:before_layer" == end or f"{layer + 1}:heads" in rows_at:
            direction = edits.back_through(f"{layer + 1}:before_layer", direction)
        if (after := f"{layer}:after_layer") in rows_at:
            accumulated.append((rows_at[after] * direction).sum(axis=-1) + constant)
            direction = edits.back_through(after, direction)
            # The MLP's output and the stream are added, so the same direction reads both.
            direction = back(direction, f"{layer}:after_mlp", after)
            mlps.append(part_at(f"{layer}:after_mlp", direction))
        else:  # What comes after the end has no part.
            accumulated.append(total)
            mlps.append(nothing)
        if f"{layer}:heads" not in rows_at:
            heads.append(np.zeros((len(read), model.site_shape(f"{layer}:heads")[0] or 0)))
            continue
        direction = edits.back_through(f"{layer}:mid_layer", direction)
        to_attention = edits.back_through(f"{layer}:after_attention", direction)
        to_heads = back(to_attention, f"{layer}:heads", f"{layer}:after_attention")
        bias = _value_bias(model, layer, to_heads.shape[1])
        heads.append(part_at(f"{layer}:heads", to_heads, bias))
    most = max(each.shape[1] for each in heads)
    is_absent = np.arange(most) >= np.array([[each.shape[1]] for each in reversed(heads)])
    heads = [np.pad(each, [(0, 0), (0, most - each.shape[1])]) for each in heads]
    embedding = part_at("0:before_layer", direction)
    # The sum goes layer by layer, since NumPy's own order depends on the number of prompts.
    other = total - embedding - sum(each.sum(axis=1) for each in heads) - sum(mlps) - edits.total
    by_head, by_mlp, so_far = (np.stack(each[::-1], 1) for each in (heads, mlps, accumulated))
    if not is_first_reading():
        by_head[:, is_absent] = np.nan
    parts = {"total": total, "embedding": embedding, "heads": by_head, "mlps": by_mlp}
    return parts | {"other": other, "accumulated": so_far, "edits": edits.total}


def _readouts(width: int, measure: Measure, length: int) -> dict[int, Any]:
    """For each position that the measure reads, its right and its wrong token, or a direction."""
    if isinstance(measure, MeanLogit):
        return {at - 1: (t, _MEAN) for at, t in zip(measure.positions, measure.tokens, strict=True)}
    positions: tuple[int, ...] = (length - 1,)
    if isinstance(measure, Averaged):
        positions, measure = measure.positions, measure.of_row
    if measure.site and measure.site.stage not in STREAM_STAGES:
        raise EmberError(
            f"{measure.site} is no sum of what heads and MLPs write, as the stream is at "
            f"{', '.join(STREAM_STAGES)}: use attribution_patching or path_patch"
        )
    if isinstance(measure, Projection):
        return dict.fromkeys(positions, measure.direction)
    if measure.site:
        return dict.fromkeys(positions, np.isin(range(width), measure.ids or ()).astype(float))
    if not isinstance(measure, Difference):
        raise EmberError(
            "only a logit_difference is a sum of parts, or for the tokens of a reply a mean_logit"
        )
    return dict.fromkeys(positions, measure.ids)


def _attributed(end: Site | None, logits: Logits, work: Work) -> list[Json]:
    positions = list(map(list, work.data))
    edits = EditTerms(work, positions)
    runs = work.model.run_batch(
        work.prompts,
        _captured(work.model, end),
        logits,
        edits.watching(),
        positions=PerPrompt(positions),
    )
    rows_at: dict[str, Doubles] = {}
    for site in runs[0].captures:
        rows_at[site] = np.concatenate([run.captures[site] for run in runs], dtype=np.float64)
        if not np.isfinite(rows_at[site]).all():
            raise EmberError(f"there is nothing to attribute: {site} is not finite")
    read = [each for own in work.data for each in own.values()]
    parts = _attribute(work.model, rows_at, end, read, edits)
    if not np.isfinite(parts["total"]).all():
        raise EmberError("there is nothing to attribute: the logit difference is not finite")
    ends = pairwise(accumulate(map(len, positions), initial=0))
    # The sum goes row by row, so that its order is the same for each part and in any batch.
    return [{k: reduce(np.add, x[a:b]) / (b - a) for k, x in parts.items()} for a, b in ends]


@job("prompt")
def direct_attribution(
    run: Runner, prompts: Prompts, metric: Metric, experiment: AnyExperiment = None
) -> Attribution:
    """Split a logit difference or a projection, with every norm's scale held fixed.

    Args:
        model: A loaded model.
        prompts: One prompt, or a list of prompts.
        metric: A `logit_difference`, or for the tokens of a span a `mean_logit`. Or a `projection`
            or an `activation` of the residual stream, in which the later layers have no part.
        experiment: An edit or a hook, or a list of such, in the background of every run.

    Returns:
        An `Attribution`, whose `heads` are [prompts, layers, heads].
    """
    require_one_stream(run.model, "direct attribution", "use attribution_patching or patch_sweep")
    model, (ids, measures) = run.model, run.measured(prompts, metric)
    readouts = list(map(partial(_readouts, model.info.hidden_size), measures, map(len, ids)))
    if not (end := site_of(measures)) and "after_logits" in run.job.edited_sites:
        raise EmberError("attribution ends before after_logits, so it cannot show an edit there")
    if inside := [site for site in run.job.edited_sites if site.stage in ADDED_STAGES]:
        raise EmberError(
            f"attribution passes by an SAE, so it cannot show an edit at {min(inside)}: use "
            'attribution_patching with over="features"'
        )
    runs_the_head = any(site.stage.endswith("_logits") for site in run.job.sites)
    rows: Logits = "all" if any(measure.n_rows > 1 for measure in measures) else "last"
    compute = partial(_attributed, end, rows if runs_the_head else "none")
    stage = Stage(compute, "attributing", rows=_BATCH_ROWS)
    # Each captured row is held as float32 and as float64.
    n_bytes = 3 * site_bytes(model, _captured(model, end))(max(map(len, readouts)))
    items = run.items(ids, data=readouts, n_bytes=n_bytes)
    layers = [model.info.n_layers]
    n_heads = max(model.site_shape(site)[0] or 0 for site in model.expand_sites(["*:heads"]))
    shapes: dict[str, list[int]] = {name: [] for name in ("total", "embedding", "other", "edits")}
    shapes |= {"heads": [*layers, n_heads], "mlps": layers, "accumulated": layers}
    return Attribution(**run.stacked(stage, items, shapes))
