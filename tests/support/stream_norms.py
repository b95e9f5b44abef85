"""How large the residual stream is after each layer."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ember.display import Labelled
from ember.experiments import AnyExperiment
from ember.plan.values import Doubles
from ember.records.fields import Axes
from ember.records.result import Result
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage

SITES = ["*:after_layer"]


@dataclass(frozen=True, eq=False)
class StreamNorms(Result):
    """The largest magnitude in the last token's stream, [prompts, layers]."""

    norms: Annotated[Doubles, Axes("prompt", "layer")]

    def _effect(self) -> Labelled:
        return self._labelled("norms").named("norm", "size of the stream", signed=False)


def _norms(work: Work) -> list[Arrays]:
    runs = work.model.run_batch(work.prompts, SITES, "none", work.experiment, positions=-1)
    return [{"norms": np.abs([*run.captures.values()]).max(axis=(1, 2))} for run in runs]


@job("prompt")
def stream_norms(run: Runner, prompts: Prompts, experiment: AnyExperiment = None) -> StreamNorms:
    """Measure the stream at each prompt's last token."""
    items, shapes = run.items(run.prompts(prompts)), {"norms": [run.model.info.n_layers]}
    return StreamNorms(**run.stacked(Stage(_norms, "measuring"), items, shapes))
