"""What the jobs, the audit and the commands need of a `Model`, beyond what its users call."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ember.api.loading import LoadedModel
from ember.api.model import Model
from ember.api.reader import Reader
from ember.api.results import Run
from ember.errors import require_instance
from ember.experiments.lineup import AnyExperiment
from ember.levels import Team
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.records.models import ModelRecord

if TYPE_CHECKING:
    from ember.api.context import Batch, Context
    from ember.formats.sae.sae import SAE


def record_of(model: Model) -> ModelRecord:
    """What the model's results keep of it."""
    return model._in_use.record


def require_model(value: object, name: str = "model") -> None:
    require_instance(name, value, Model, "a model that ember.load has opened")


def reader_of(model: Model) -> Reader:
    """The model's front door."""
    require_model(model)
    return model._parts.reader


def sae_choices(model: Model, sae: SAE) -> dict[str, bool]:
    """The values of the options `center` and `fold_value_biases`, where they matter for `sae`."""
    from ember.plan.transforms.splice_points import choices_for

    return {name: bool(value) for name, value in choices_for(model._plan, sae).items()}


def parts_of(model: Model) -> LoadedModel:
    return model._parts


def require_one_stream(model: Model, job: str, instead: str) -> None:
    model._plan.require_one_stream(job, instead)


def shelves_streams(model: Model) -> bool:
    """Whether a vector of the model's width stands for the last stream, and not for each."""
    return model._plan.shelves_streams


def with_ngrams(model: Model, *sites: Site) -> list[Site]:
    """The sites that a job changes or scores together with these. See `Plan.with_ngrams`."""
    return model._plan.with_ngrams(*sites)


def context_ending_at(model: Model, site: Site) -> Context:
    """A context that computes nothing after a site, whose flat rows stand for its logits."""
    from ember.api.context import Context
    from ember.plan.transforms.outputs import ending_at

    parts, plan = model._parts, model._plan.derive(ending_at, site, site)
    return Context(parts.backend, parts.identity, None, parts.reader, plan)


def decode_capturing(
    context: Context, batch: Batch, experiment: AnyExperiment, capture: Iterable[str]
) -> tuple[Floats, dict[int, dict[Site, Floats]]]:
    """`context.decode`, and by sequence the new rows' values at the sites in `capture`."""
    return context._decode(batch, None, experiment, capture)


def run_with(model: Model, tokens: list[int], captures: dict[Site, Floats]) -> Run:
    """The run without logits that has these captures, which were made in another way."""
    no_logits = np.empty((0, model.info.vocab_size), np.float32)
    return Run(tokens, no_logits, captures, _model=weakref.ref(model))


def team_of(model: Model) -> Team | None:
    """The model's threads, for the kernels that work on its results."""
    return model._parts.backend.team


def threads_of(model: Model) -> int:
    return int(model._parts.backend.describe()["threads"])
