"""How much each token of a prompt matters to a metric, by gradients."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ember import EmberError, Model, Prompt, Site
from ember.errors import one_of, whole_number
from ember.experiments import AnyExperiment, Job, PerPrompt, Replace
from ember.readings import is_first_reading
from ember.research.arrays import Doubles, Floats
from ember.research.estimates import GRADIENT_ROWS, Chosen, Rule, require_gradients
from ember.research.measures import Divergence, Measure, Reading, Sloped, wanted_ids
from ember.research.metrics import Metric, answered, answered_pairs, measures_for
from ember.research.origins import Finding, describe_metric, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import reader_of

METHODS = ("gradient_x_input", "gradient_norm")

_LARGEST_GAP = 0.1  # Integrated gradients may miss this share of the change in the metric.
_STEPS_TRIED = (32, 128, 512)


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
        baseline_value: For integrated gradients, the metric at the baseline. The scores add up to
            about `value` minus this.
    """

    method: str
    metric: str
    tokens: list[int] = field(repr=False)
    labels: list[str]
    scores: Doubles
    value: float
    baseline_value: float | None = None


def _checked(model: Model, ids: list[int], metric: Metric, site: str) -> tuple[Measure, Site]:
    require_gradients(measures := measures_for(model, metric, [ids]))
    if not isinstance(metric, Metric) or isinstance(measures[0], Divergence):
        raise EmberError("this needs one built-in metric, and not a KL divergence")
    if None in model.site_shape(site) or (found := model.expand_sites([site])[0]).layer is None:
        raise EmberError(f"{site} has no value for each token: name one such as 0:before_layer")
    return measures[0], found


def _by_token(terms: Doubles) -> Doubles:
    totals: Doubles = terms.reshape(len(terms), -1).sum(axis=1)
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
    [ids], metric = answered(model, reader_of(model).one(prompt), metric)
    measure, at = _checked(model, ids, metric, site)
    found = model.gradients(ids, metric, [at], rule, experiment, capture=[at])
    gradient = found[at].astype(np.float64)
    if method == "gradient_norm":
        scores = np.sqrt(_by_token(gradient * gradient))
    else:
        scores = _by_token(gradient * found.activations[at])
    return recorded(
        Saliency(method, metric.name, ids, model.tokenizer.labels(ids), scores, found.value),
        model,
        "saliency",
        {"prompt": [ids]},
        {"method": method, "site": at, "rule": rule},
        metric=describe_metric(metric.name, [measure]),
        experiment=experiment,
    )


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


def integrated_gradients(
    model: Model,
    prompt: Prompt,
    metric: Metric,
    baseline: Prompt | None = None,
    steps: int | None = None,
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
        baseline: The prompt to compare with, which must be given. It has the same length.
        steps: The straight line from the baseline is cut into this many equal parts, and the
            gradient is taken in the middle of each. By default 32, or as many more as the scores
            need to add up to the change in the metric. Scores that miss it by a tenth are refused.
        site: Where the gradient is taken. By default, at the embeddings.
        experiment: Built-in edits, which are differentiated through.
        progress: Show a bar.

    Returns:
        A `Saliency`, whose `scores` are [positions].
    """
    reader, others = reader_of(model), list[list[int]]()
    if baseline is not None:
        [ids], others, metric = answered_pairs(
            model, reader.one(prompt), reader.one(baseline), metric
        )
    elif is_first_reading():  # The baseline was zeros.
        ids = reader.one(prompt).ids
    else:
        raise EmberError(
            "integrated gradients need a baseline: a prompt of the same length, such as this one "
            "with its key words replaced. saliency scores tokens without one"
        )
    counts = _STEPS_TRIED if steps is None else (whole_number("steps", steps, 1),)
    (measure, at), job = _checked(model, ids, metric, site), Job(model, experiment)
    job.begin([ids], [measure.continuation])
    reading = Reading([measure] * (1 + len(others)), wanted_ids([measure]))
    part = job.part([0] * len(reading.measures))
    own, *base = reading.runs(model, [ids, *others], [], part, [at])
    job.add(part.firings)
    end = own.captures[at][: len(ids)]
    start = base[0].captures[at][: len(ids)] if base else np.zeros_like(end)

    def moved_to(points: list[Floats]) -> AnyExperiment:
        edit = Replace(at, PerPrompt(points), positions=range(len(ids)), axes="all")
        return [job.part([0] * len(points)), edit]

    def integral(count: int) -> Doubles:
        total, together = np.zeros(end.shape), max(1, GRADIENT_ROWS // len(ids))
        with progress_bar(progress, "integrating", count, "step") as bar:
            for first in range(0, count, together):
                shares = [(step + 0.5) / count for step in range(count)[first : first + together]]
                points = [start + np.float32(share) * (end - start) for share in shares]
                chosen, prompts = Chosen([Sloped(measure, None)] * len(points)), [ids] * len(points)
                for each in model.gradients_batch(prompts, chosen, [at], "exact", moved_to(points)):
                    total += each[at]
                bar.update(len(points))
        return _by_token((end.astype(np.float64) - start) * total / count)

    value = reading.value(0, own.logits, own.logits)
    at_start = metric(model, ids, moved_to([start]))
    for count in counts:
        if _add_up(scores := integral(count), value - at_start) or is_first_reading():
            break
    else:
        raise _not_adding_up(model, scores, value - at_start, count)
    job.finish(len(ids))
    labels = model.tokenizer.labels(ids)
    return recorded(
        Saliency("integrated_gradients", metric.name, ids, labels, scores, value, at_start),
        model,
        "integrated_gradients",
        {"prompt": [ids]} | ({"baseline": others} if others else {}),
        {"steps": count, "site": at},
        metric=describe_metric(metric.name, [measure]),
        experiment=experiment,
    )
