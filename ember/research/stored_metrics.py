"""Makes a metric again of what a result's file holds."""

from dataclasses import replace

from ember import EmberError
from ember.experiments import PerPrompt
from ember.formats.json_files import Json
from ember.plan.values import Doubles
from ember.records.exact_json import read_array
from ember.research.metrics import (
    UNNAMED,
    AnyMetric,
    Metric,
    kl_divergence,
    log_probability,
    logit_difference,
    loss,
    mean_logit,
    probability_difference,
)
from ember.research.site_metrics import activation, projection


def rebuilt_metric(described: Json) -> AnyMetric:
    """The metric whose `name` and measures a file holds."""
    entries = described["by_prompt"]
    kinds = {(each["kind"], "positions" in each) for each in entries}
    if ("code", False) in kinds:
        raise EmberError("the metric is a function of yours, which is never stored")
    directions = list(map(read_array, described.get("directions", ())))
    if described["name"] == UNNAMED or len(kinds) > 1:
        return [_of_one_kind([each], directions) for each in entries]
    metric = _of_one_kind(entries, directions)
    # The name has the site and the index as they were written, which the measures do not keep.
    return replace(metric, name=described["name"]) if "site" in entries[0] else metric


def _of_one_kind(entries: list[Json], directions: list[Doubles]) -> Metric:
    kind = entries[0]["kind"]
    if kind == "log_probability":
        return log_probability(PerPrompt(each["answer"] for each in entries))
    at = PerPrompt(each["positions"] for each in entries) if "positions" in entries[0] else None
    if kind == "activation":
        return activation(entries[0]["site"], PerPrompt(tuple(x["index"]) for x in entries), at)
    if kind == "projection":
        each = PerPrompt(directions[x["direction"]] for x in entries)
        return projection(entries[0]["site"], each, at)
    if kind == "kl_divergence":
        return kl_divergence(at)
    if kind in ("loss", "mean_logit"):
        return loss(at) if kind == "loss" else mean_logit(at)
    right, wrong = ([each[side] for each in entries] for side in ("right", "wrong"))
    if kind == "probability_difference":
        return probability_difference(PerPrompt(right), PerPrompt(wrong), at)
    return logit_difference([token for [token] in right], [token for [token] in wrong], at)
