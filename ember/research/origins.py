"""Gives a job's result its origin. Only here do the jobs reach the records that `api` keeps."""

from collections.abc import Iterable, Sequence

from ember import Model
from ember.api.batches import SavableItems, describe_sampling, mark_items
from ember.api.model import record_of
from ember.api.origins import arguments_of
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.records.models import Spellings
from ember.records.origin import (
    Origin,
    Prompts,
    Result,
    Savable,
    WithSlot,
    origin_of,
    public_fields,
    with_origin,
)
from ember.research.measures import Measure
from ember.research.views import ShownFinding

__all__ = [
    "Finding",
    "Origin",
    "SavableItems",
    "Spellings",
    "WithSlot",
    "describe_metric",
    "describe_sampling",
    "mark_items",
    "origin_of",
    "public_fields",
    "recorded",
    "with_origin",
]


class Finding(Savable, WithSlot, ShownFinding):
    """A research job's result. It can be saved, drawn, and written as a page."""


def describe_metric(name: str, measures: Iterable[Measure]) -> Json:
    return {"name": name, "by_prompt": [measure.describe() for measure in measures]}


def recorded(
    result: Result,
    model: Model,
    job: str,
    prompts: Prompts,
    settings: Json,
    *,
    metric: Json | None = None,
    experiment: AnyExperiment = None,
    variants: Sequence[AnyExperiment] | None = None,
) -> Result:
    """`prompts` and `settings` are as the job used them, by the names of its arguments.

    `metric` is from `describe_metric`.
    """
    metrics = {} if metric is None else {"metric": metric}
    arguments = arguments_of(settings, experiment, metrics, variants)
    origin = Origin.of(job, record_of(model), prompts, arguments)
    origin.spellings.learn(origin.mentioned_ids())  # Now, since the model's file may go.
    return with_origin(result, origin)
