"""How much each token of a prompt matters to a metric, by gradients."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ember import EmberError, Model, Prompt, Site
from ember.errors import one_of, warn, whole_number
from ember.experiments import AnyExperiment, Job, PerPrompt, Replace
from ember.research.arrays import Doubles, Floats
from ember.research.estimates import GRADIENT_ROWS, Chosen, Rule, require_gradients
from ember.research.measures import Divergence, Measure, Reading, Sloped, wanted_ids
from ember.research.metrics import Metric, measures_for
from ember.research.origins import Finding, describe_metric, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import require_model, require_pair

METHODS = ("gradient_x_input", "gradient_norm")

_LARGEST_GAP = 0.1  # Of the change in the metric, that integrated gradients may miss unremarked.


@dataclass(frozen=True, eq=False, repr=False)
class Saliency(Finding):
    """How much each token of a prompt matters to a metric.

    Attributes:
        method: How the scores were made.
        metric: The metric's name.
        tokens: The prompt's ids.
        labels: Each token's text.
        scores: A number for each token, [positions].
        value: The metric.
        baseline_value: For integrated gradients, the metric at the baseline. With enough steps, the
            scores add up to `value` minus this.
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

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        metric: One built-in metric, other than `kl_divergence`.
        baseline: A prompt of the same length. By default, the baseline is zeros.
        steps: The straight line from the baseline is cut into this many equal parts, and the
            gradient is taken in the middle of each.
        site: Where the gradient is taken. By default, at the embeddings.
        experiment: Built-in edits, which are differentiated through.
        progress: Show a bar.

    Returns:
        A `Saliency`, whose `scores` are [positions].
    """
    ids, measure, at = _checked(model, prompt, metric, site)
    steps, job = whole_number("steps", steps, 1), Job(model, experiment)
    others = [] if baseline is None else [model.encode(baseline)]
    for other in others:
        require_pair(model, ids, other)
    job.begin([[*ids, *measure.continuation]])
    reading = Reading([measure] * (1 + len(others)), wanted_ids([measure]))
    part = job.part([0] * len(reading.measures))
    own, *base = reading.runs(model, [ids, *others], [], part, [at])
    job.add(part.firings)
    end = own.captures[at][: len(ids)]
    start = base[0].captures[at][: len(ids)] if base else np.zeros_like(end)

    def moved_to(points: list[Floats]) -> AnyExperiment:
        edit = Replace(at, PerPrompt(points), positions=range(len(ids)), axes="all")
        return [job.part([0] * len(points)), edit]

    total, together = np.zeros(end.shape), max(1, GRADIENT_ROWS // len(ids))
    with progress_bar(progress, "integrating", steps, "step") as bar:
        for first in range(0, steps, together):
            shares = [(step + 0.5) / steps for step in range(steps)[first : first + together]]
            points = [start + np.float32(share) * (end - start) for share in shares]
            chosen, prompts = Chosen([Sloped(measure, None)] * len(points)), [ids] * len(points)
            for found in model.gradients_batch(prompts, chosen, [at], "exact", moved_to(points)):
                total += found[at][: len(ids)]
            bar.update(len(points))
    scores = _by_token((end.astype(np.float64) - start) * total / steps, len(ids))
    value = reading.value(0, own.logits, own.logits)
    at_start = metric(model, ids, moved_to([start]))
    job.finish(len(ids))
    change = value - at_start
    if abs(scores.sum() - change) > _LARGEST_GAP * max(abs(change), np.abs(scores).max()):
        advice = "give more steps" if others else "give a prompt as the baseline, or more steps"
        if any(site.stage == "router" for site in model.sites):
            advice += ". If the gap stays, it is from experts that swap, which no gradient shows"
        warn(
            f"the scores add up to {scores.sum():.4g}, but the metric changes by "
            f"{change:.4g} from the baseline: {advice}"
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
