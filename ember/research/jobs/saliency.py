"""How much each token of a prompt matters to a metric, by gradients."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal

import numpy as np

from ember import EmberError, Model, Site
from ember.api.access import with_ngrams
from ember.api.gradients import Rule
from ember.backends.capacity import claim_memory
from ember.display import About, Labelled
from ember.experiments import AnyExperiment, PerPrompt, Replace, Where
from ember.formats.json_files import Json
from ember.plan.sites import FIRST, STREAM_STAGES
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading
from ember.records.fields import AtLeast, Axes, Count, Labels, Stored
from ember.records.result import Result
from ember.research.measures import (
    Divergence,
    Measure,
    Reading,
    Sloped,
    SlopedMetric,
    reaching,
    require_gradients,
    with_answer,
)
from ember.research.metrics import Metric
from ember.research.ngram_shares import shared_out, tokens_read
from ember.research.runner.declaration import Prompt, job
from ember.research.runner.items import GRADIENT_ROWS, Work
from ember.research.runner.runner import Arrays, Runner, Stage

Method = Literal["gradient_x_input", "gradient_norm"]
_Point = dict[Site, Floats]

_LARGEST_GAP = 0.1  # Integrated gradients may miss this share of the change in the metric.
_STEPS_TRIED = (32, 128, 512)


@dataclass(frozen=True, eq=False)
class Saliency(Result):
    """How much each token of a prompt matters to a metric.

    Attributes:
        method: How the scores were made.
        metric: The metric's name.
        tokens: The prompt's ids.
        labels: Each token's text.
        scores: A number for each token, [positions].
        value: The metric.
        baseline_value: For integrated gradients, the metric at the baseline. The scores add up to
            about `value` minus this.
    """

    method: Literal[Method, "integrated_gradients"]
    metric: str
    tokens: Annotated[list[int], Axes("position", column="id")] = field(repr=False)
    labels: Annotated[list[str], Labels("position")]
    scores: Annotated[Doubles, Axes("position")]
    value: float
    baseline_value: float | None = None

    def _effect(self) -> Labelled:
        is_norm = self.method == "gradient_norm"
        legend = f"{'norm of the gradient' if is_norm else 'part'} of the {self.metric}"
        return self._labelled("scores").named("score", legend, signed=not is_norm)

    def _about(self) -> About:
        return self._source(prompts=False)

    def _title(self) -> str:
        return self.method.replace("_x_", " times ").replace("_", " ").capitalize()

    def _note(self) -> str:
        note = f"The {self.metric} is {self.value:.3g}"
        if self.baseline_value is not None:
            note += f", and {self.baseline_value:.3g} at the baseline"
            note += f". The scores add up to {self.scores.sum():.3g}"
        return f"{note}."


def _checked(model: Model, metric: Metric, measure: Measure, site: str) -> Site:
    require_gradients([measure])
    if not isinstance(metric, Metric) or isinstance(measure, Divergence):
        raise EmberError("this needs one built-in metric, and not a KL divergence")
    if None in model.site_shape(site) or (found := model.expand_sites([site])[0]).layer is None:
        raise EmberError(f"{site} has no value for each token: name one such as 0:before_layer")
    return found


def _scored(model: Model, at: Site, measure: Measure) -> list[Site]:
    """The site, and if it is the embeddings, every other way by which tokens enter the model."""
    others = with_ngrams(model, at)[1:]
    if at == FIRST and not is_first_reading():
        others += [site for site in model.sites if site.stage == "per_layer_input"]
    return [at, *reaching(model, others, [measure])]


def _by_token(terms: Doubles) -> Doubles:
    totals: Doubles = terms.reshape(len(terms), -1).sum(axis=1)
    return totals


def _tokens_shares(
    model: Model, site: Site, terms: Doubles, texts: list[list[int]], in_full: bool = False
) -> Doubles:
    if site.stage != "ngrams":
        return _by_token(terms)
    return shared_out(terms, tokens_read(model, *texts), in_full)


def _scores(method: Method, sites: list[Site], rule: Rule, work: Work) -> list[Json]:
    metric, is_norm = SlopedMetric([Sloped(work.data[0], None)]), method == "gradient_norm"
    [found] = work.model.gradients_batch(
        work.prompts, metric, sites, rule, work.experiment, capture=sites
    )

    def terms(site: Site) -> Doubles:
        gradient = with_answer(found, site).astype(np.float64)
        return gradient * (gradient if is_norm else with_answer(found, site, "activations"))

    totals, ids = _by_token(terms(sites[0])), [*found.tokens, *work.data[0].continuation]
    for site in sites[1:]:
        totals += _tokens_shares(work.model, site, terms(site), [ids], in_full=is_norm)
    totals = totals[: len(found.tokens)]
    return [{"scores": np.sqrt(totals) if is_norm else totals, "value": found.value}]


@job()
def saliency(
    run: Runner,
    prompt: Prompt,
    metric: Metric,
    method: Method = "gradient_x_input",
    *,
    site: str = "0:before_layer",
    rule: Rule = "exact",
    experiment: AnyExperiment = None,
) -> Saliency:
    """Score each token by the gradient of a metric.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        metric: One built-in metric, other than `kl_divergence`.
        method: "gradient_x_input" is the token's values at the site times the gradient there,
            summed. "gradient_norm" is that gradient's length.
        site: Where the gradient is taken. By default, at the embeddings.
        rule: "exact", or "relp" for relevance propagation.
        experiment: Built-in edits, which are differentiated through.

    Returns:
        A `Saliency`, whose `scores` are [positions].
    """
    [ids], measures = run.measured(run.prompt(prompt), metric, "prompt")
    run.used(site=(at := _checked(run.model, metric, measures[0], site)))
    sites = _scored(run.model, at, measures[0])
    items = run.items([ids], sites, measures, copies=4, answers=run.answers)
    found = run.only(Stage(partial(_scores, method, sites, rule), "scoring"), items)
    labels = run.model.tokenizer.labels(ids)
    return Saliency(method, metric.name, ids, labels, found["scores"], float(found["value"]))


def _add_up(scores: Doubles, change: float) -> bool:
    return bool(abs(scores.sum() - change) <= _LARGEST_GAP * max(abs(change), np.abs(scores).max()))


def _not_adding_up(model: Model, scores: Doubles, change: float, steps: int) -> EmberError:
    advice = 'give more steps, or patch each token with patch_sweep(over="residual", layers=0)'
    if any(site.stage == "router" for site in model.sites):
        advice += ". If the gap stays, it is from experts that swap, which no gradient shows"
    return EmberError(
        f"with {steps} step(s) the scores add up to {scores.sum():.4g}, but the metric changes by "
        f"{change:.4g} from the baseline: {advice}"
    )


def _rows_and_value(sites: list[Site], measure: Measure, work: Work) -> list[Json]:
    """The sites' rows and the metric. The only item's `data` is None, or rows to put in first."""
    [item], reading = work.items, Reading.of([measure])
    experiment = work.experiment if item.data is None else _moved([item.data], work)
    [own] = reading.runs(work.model, work.prompts, [], experiment, sites)
    # An answer's first n-grams have tokens of the prompt in them.
    rows = {at: own.captures[at][: len(item.tokens) if at == sites[0] else None] for at in sites}
    return [rows | {"value": reading.value(0, own.logits, own.logits)}]


def _moved(points: list[_Point], work: Work) -> AnyExperiment:
    edits = []
    for at, rows in points[0].items():
        where: Where = {"positions": range(len(rows))}
        if at.stage in STREAM_STAGES and rows.ndim == 3:
            where["streams"] = "all"
        edits.append(Replace(at, PerPrompt(each[at] for each in points), axes="all", **where))
    return [work.experiment, edits]


def _gradients(measure: Measure, start: _Point, end: _Point, work: Work) -> list[Arrays]:
    points = [
        {at: start[at] + np.float32(share) * (end[at] - start[at]) for at in end}
        for share in work.data
    ]
    metric = SlopedMetric([Sloped(measure, None)] * len(points))
    found = work.model.gradients_batch(work.prompts, metric, end, "exact", _moved(points, work))
    return [{at: with_answer(each, at)[: len(end[at])] for at in end} for each in found]


@job()
def integrated_gradients(
    run: Runner,
    prompt: Prompt,
    metric: Metric,
    baseline: Prompt | None = None,
    steps: Annotated[int | None, AtLeast(1), Stored(Count)] = None,
    *,
    site: str = "0:before_layer",
    experiment: AnyExperiment = None,
) -> Saliency:
    """For each token: its embedding less the baseline's, times the mean gradient between the two.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        metric: One built-in metric, other than `kl_divergence`.
        baseline: The prompt to compare with, which must be given. It has the same length.
        steps: The straight line from the baseline is cut into this many equal parts, and the
            gradient is taken in the middle of each. By default 32, or as many more as the scores
            need to add up to the change in the metric. Scores that miss it by a tenth are refused.
        site: Where the gradient is taken. By default, at the embeddings.
        experiment: Built-in edits, which are differentiated through.

    Returns:
        A `Saliency`, whose `scores` are [positions].
    """
    read, others = run.prompt(prompt), list[list[int]]()
    if baseline is not None:
        names = "prompt", "baseline"
        [ids], others, [measure] = run.pairs(read, run.prompt(baseline, "baseline"), metric, names)
    elif is_first_reading():  # The baseline was zeros.
        [ids], [measure] = run.measured(read, metric, "prompt")
    else:
        raise EmberError(
            "integrated gradients need a baseline: a prompt of the same length, such as this one "
            "with its key words replaced. saliency scores tokens without one"
        )
    run.used(site=(at := _checked(run.model, metric, measure, site)))
    sites = _scored(run.model, at, measure)
    [item] = run.items([ids], sites, copies=4, answers=[measure.continuation])
    # These runs are too short for a bar.
    reading = Stage(partial(_rows_and_value, sites, measure), "")
    own, *base = (run.only(reading, [item._replace(tokens=each)]) for each in (ids, *others))
    end = {each: own[each] for each in sites}
    start = {each: base[0][each] if base else np.zeros_like(own[each]) for each in sites}
    at_start = run.only(reading._replace(is_aside=True), [item._replace(data=start)])["value"]
    change, compute = float(own["value"] - at_start), partial(_gradients, measure, start, end)
    stage = Stage(compute, "integrating", "step", GRADIENT_ROWS, sharing=False, is_aside=True)
    for count in _STEPS_TRIED if steps is None else [steps]:
        claim_memory(160 * count, f"{count:,} steps")
        items = [item._replace(data=(step + 0.5) / count) for step in range(count)]
        total = run.summed(stage, items)
        terms = {at: (end[at].astype(np.float64) - start[at]) * total[at] / count for at in sites}
        scores = _by_token(terms[sites[0]])
        texts = [[*each, *measure.continuation] for each in (ids, *others)]
        for other in sites[1:]:
            scores += _tokens_shares(run.model, other, terms[other], texts)[: len(ids)]
        if _add_up(scores, change) or is_first_reading():
            break
    else:
        raise _not_adding_up(run.model, scores, change, count)
    run.used(steps=count)
    labels, values = run.model.tokenizer.labels(ids), (float(own["value"]), float(at_start))
    return Saliency("integrated_gradients", metric.name, ids, labels, scores, *values)
