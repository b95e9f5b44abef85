"""How much each token of a prompt matters to a metric, by gradients."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ember import EmberError, Model, Prompt, Site
from ember.errors import one_of, warn, whole_number
from ember.experiments import AnyExperiment, Job, PerPrompt, Replace
from ember.research.arrays import Doubles, Floats
from ember.research.estimates import Chosen, Rule, require_gradients
from ember.research.measures import Divergence, Measure, Reading, Sloped, wanted_ids
from ember.research.metrics import Metric, measures_for
from ember.research.origins import Finding, describe_metric, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import require_model, require_pair

METHODS = ("gradient_x_input", "gradient_norm")

_GROUP_ROWS = 120
_LARGEST_GAP = 0.1  # Of the change in the metric, that integrated gradients may miss unremarked.


@dataclass(frozen=True, eq=False)
class Saliency(Finding):
    """`scores` has a number for each token of the prompt, whose text is in `labels`.

    `value` is the metric. For integrated gradients, `baseline_value` is the metric at the baseline,
    and with enough steps the scores add up to the difference between the two.
    """

    method: str
    metric: str
    tokens: list[int] = field(repr=False)
    labels: list[str]
    scores: Doubles
    value: float
    baseline_value: float | None = None


def _checked(
    model: Model, prompt: Prompt, metric: Metric, site: str
) -> tuple[list[int], Measure, Site]:
    require_model(model)
    ids = model.encode(prompt)
    require_gradients(measures := measures_for(model, metric, [ids]))
    if not isinstance(metric, Metric) or isinstance(measures[0], Divergence):
        raise EmberError("this needs one built-in metric, and not a KL divergence")
    if None in model.site_shape(site) or (found := model.expand_sites([site])[0]).layer is None:
        raise EmberError(f"{site} has no value for each token: name one such as 0:before_layer")
    return ids, measures[0], found


def _by_token(terms: Doubles, n_tokens: int) -> Doubles:
    """Rows past the prompt are those of a metric's answer."""
    totals: Doubles = terms[:n_tokens].reshape(n_tokens, -1).sum(axis=1)
    return totals


def saliency(
    model: Model,
    prompt: Prompt,
    metric: Metric,
    method: Literal["gradient_x_input", "gradient_norm"] = "gradient_x_input",
    *,
    site: str = "0:before_layer",
    rule: Rule = "exact",
    experiment: AnyExperiment = None,
) -> Saliency:
    """For each token: its embedding times the metric's gradient there, or that gradient's norm."""
    one_of("method", method, METHODS)
    ids, measure, at = _checked(model, prompt, metric, site)
    found = model.gradients(ids, metric, [at], rule, experiment, capture=[at])
    gradient = found[at].astype(np.float64)
    if method == "gradient_norm":
        scores = np.sqrt(_by_token(gradient * gradient, len(ids)))
    else:
        scores = _by_token(gradient * found.activations[at], len(ids))
    return recorded(
        Saliency(method, metric.name, ids, model.tokenizer.labels(ids), scores, found.value),
        model,
        "saliency",
        {"prompt": [ids]},
        {"method": method, "site": at, "rule": rule},
        metric=describe_metric(metric.name, [measure]),
        experiment=experiment,
    )


def integrated_gradients(
    model: Model,
    prompt: Prompt,
    metric: Metric,
    baseline: Prompt | None = None,
    steps: int = 32,
    *,
    site: str = "0:before_layer",
    experiment: AnyExperiment = None,
    progress: bool = False,
) -> Saliency:
    """For each token: its embedding less the baseline's, times the mean gradient between the two.

    `baseline` is a prompt of the same length, or else zeros. The gradient is taken at the middles
    of `steps` equal parts of the straight line.
    """
    ids, measure, at = _checked(model, prompt, metric, site)
    steps, job = whole_number("steps", steps, 1), Job(model, experiment)
    others = [] if baseline is None else [model.encode(baseline)]
    for other in others:
        require_pair(model, ids, other)
    job.begin([[*ids, *measure.continuation]])
    reading = Reading([measure] * (1 + len(others)), wanted_ids([measure]))
    own, *base = reading.runs(
        model, [ids, *others], [], part := job.part([0] * len(reading.measures)), [at]
    )
    job.add(part.firings)
    end = own.captures[at][: len(ids)]
    start = base[0].captures[at][: len(ids)] if base else np.zeros_like(end)

    def moved_to(points: list[Floats]) -> AnyExperiment:
        edit = Replace(at, PerPrompt(points), positions=range(len(ids)), axes="all")
        return [job.part([0] * len(points)), edit]

    total, together = np.zeros(end.shape), max(1, _GROUP_ROWS // len(ids))
    with progress_bar(progress, "integrating", steps, "step") as bar:
        for first in range(0, steps, together):
            shares = [(step + 0.5) / steps for step in range(steps)[first : first + together]]
            points = [start + np.float32(share) * (end - start) for share in shares]
            chosen, prompts = Chosen([Sloped(measure, None)] * len(points)), [ids] * len(points)
            for found in model.gradients_batch(prompts, chosen, [at], "exact", moved_to(points)):
                total += found[at][: len(ids)]
            bar.update(len(points))
    scores = _by_token((end.astype(np.float64) - start) * total / steps, len(ids))
    value, at_start = (
        reading.value(0, own.logits, own.logits),
        metric(model, ids, moved_to([start])),
    )
    job.finish(len(ids))
    if abs(scores.sum() - (value - at_start)) > _LARGEST_GAP * max(
        abs(value - at_start), np.abs(scores).max()
    ):
        advice = "give more steps" if others else "give a prompt as the baseline, or more steps"
        if any(site.stage == "router" for site in model.sites):
            advice += ". If the gap stays, it is from experts that swap, which no gradient shows"
        warn(
            f"the scores add up to {scores.sum():.4g}, but the metric changes by "
            f"{value - at_start:.4g} from the baseline: {advice}"
        )
    labels = model.tokenizer.labels(ids)
    return recorded(
        Saliency("integrated_gradients", metric.name, ids, labels, scores, value, at_start),
        model,
        "integrated_gradients",
        {"prompt": [ids]} | ({"baseline": others} if others else {}),
        {"steps": steps, "site": at},
        metric=describe_metric(metric.name, [measure]),
        experiment=experiment,
    )
