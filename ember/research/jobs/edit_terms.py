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

#: A prompt's index in the batch, and a position.
_Place = tuple[int, int]
_Rows = dict[str, dict[_Place, Floats]]


class EditTerms:
    """The edits' part at some positions of each of a batch's prompts. `total` gathers it."""

    def __init__(self, work: Work, positions: list[list[int]]) -> None:
        self._places = [(index, at) for index, own in enumerate(positions) for at in own]
        self._part, self.total = work.experiment, np.zeros(len(self._places))
        editors = [each for each in self._part.experiments if not each.observation_only]
        self._job = job = Job(work.model, editors)
        prompts, numbers = work.prompts, self._part.numbers
        rows = [(at, numbers[i], prompts[i][at], len(prompts[i])) for i, at in self._places]
        #: What an event says of those rows.
        self._columns = np.array(rows, np.int32).T
        stages = (*_DIRECT, "before_logits")
        self._sites = [at for at in job.edited_sites if at.stage in stages and not at.encoder]
        self._before: _Rows = defaultdict(dict)
        self._after: _Rows = defaultdict(dict)

    def watching(self) -> AnyExperiment:
        """The batch's experiment, between two hooks that keep the rows of those positions."""
        if not self._sites:
            return self._part
        before, after = (
            hook(self._sites, partial(_keep, set(self._places), rows), observation_only=True)
            for rows in (self._before, self._after)
        )
        return [before, self._part, after]

    def _stacked(self, rows: _Rows, site: str) -> Doubles:
        return np.array([rows[site][place] for place in self._places], np.float64)

    def before(self, site: str, after: Doubles) -> Doubles:
        """A site's value before any edit there."""
        return self._stacked(self._before, site) if site in self._sites else after

    def back_through(self, site: str, direction: Doubles) -> Doubles:
        """The direction that reads the site's value before its edits."""
        if site not in self._sites:
            return direction
        before, after = self._stacked(self._before, site), self._stacked(self._after, site)
        event = Event(Site(site), "prefill", *self._columns)
        if not self._job.pull_back(event, earlier := direction.copy(), before):
            # Of other experiments, only what they set to zero is known to be cut off.
            earlier = np.where((after == 0) & (before != 0), 0, direction)
        self.total += (after * direction - before * earlier).reshape(len(after), -1).sum(axis=1)
        return earlier


def _keep(wanted: set[_Place], rows: _Rows, event: Event, values: Floats) -> None:
    places = zip(event.sequences.tolist(), event.positions.tolist(), strict=True)
    for place, row in zip(places, values, strict=True):
        if place in wanted:
            rows[event.site][place] = row.copy()
