"""Lets direct attribution pass back through an experiment's edits."""

from collections import defaultdict
from functools import partial

import numpy as np

from ember import Event, Site, hook
from ember.experiments import AnyExperiment, Job
from ember.plan.values import Doubles, Floats
from ember.research.runner.items import Work

# What is edited anywhere else reaches the logits through a head or an MLP, and counts as theirs.
_DIRECT = ("before_layer", "heads", "after_attention", "mid_layer", "after_mlp", "after_layer")

_Rows = dict[str, dict[int, Floats]]


class EditTerms:
    """For the prompts of a batch. `total` gathers what the edits put in, for each."""

    def __init__(self, work: Work) -> None:
        self._part, self.total = work.experiment, np.zeros(len(work.items))
        editors = [each for each in self._part.experiments if not each.observation_only]
        self._job = job = Job(work.model, editors)
        self._lengths = np.array(list(map(len, work.prompts)), np.int32)
        self._last_tokens = np.array([ids[-1] for ids in work.prompts], np.int32)
        stages = (*_DIRECT, "before_logits")
        self._sites = [at for at in job.edited_sites if at.stage in stages and not at.encoder]
        self._before: _Rows = defaultdict(dict)
        self._after: _Rows = defaultdict(dict)

    def watching(self) -> AnyExperiment:
        """The batch's experiment, between two hooks that keep the last row of each prompt."""
        if not self._sites:
            return self._part
        before, after = (
            hook(self._sites, partial(_keep_last, rows), observation_only=True)
            for rows in (self._before, self._after)
        )
        return [before, self._part, after]

    def _stacked(self, rows: _Rows, site: str) -> Doubles:
        return np.array([rows[site][number] for number in range(len(self.total))], np.float64)

    def before(self, site: str, after: Doubles) -> Doubles:
        """A site's value before any edit there."""
        return self._stacked(self._before, site) if site in self._sites else after

    def back_through(self, site: str, direction: Doubles) -> Doubles:
        """The direction that reads the site's value before its edits."""
        if site not in self._sites:
            return direction
        before, after = self._stacked(self._before, site), self._stacked(self._after, site)
        positions, sequences = self._lengths - 1, np.array(self._part.numbers, np.int32)
        event = Event(Site(site), "prefill", positions, sequences, self._last_tokens, self._lengths)
        if not self._job.pull_back(event, earlier := direction.copy()):
            # Of other experiments, only what they set to zero is known to be cut off.
            earlier = np.where((after == 0) & (before != 0), 0, direction)
        self.total += (after * direction - before * earlier).reshape(len(after), -1).sum(axis=1)
        return earlier


def _keep_last(rows: _Rows, event: Event, values: Floats) -> None:
    # A prompt comes whole, so its last row is the last that is written here.
    for sequence, row in dict(zip(event.sequences.tolist(), values, strict=True)).items():
        rows[event.site][sequence] = row.copy()
