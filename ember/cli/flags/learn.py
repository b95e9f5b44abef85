"""The words of one `--learn` flag, and the edits from which a fit starts."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import ember
from ember.api.access import shelves_streams
from ember.cli.arguments import at_least
from ember.cli.flags.edit import WHERE, parse_words
from ember.errors import one_of
from ember.experiments import Add, AnyExperiment, Interchange, LowRank, Patch, Scale, Zero
from ember.experiments.edits import Edit
from ember.experiments.lineup import experiments_in, may_edit
from ember.plan.sites import STREAM_STAGES

_KINDS = ("vector", "das", "loreft", "mask", "patch-mask")
LEARN_HELP = (
    "what to learn, such as 'vector 8:after_layer positions=-1'. Also 'das SITE rank=1', 'loreft "
    "SITE rank=4', 'mask *:heads' and 'patch-mask SITE'. Each layer gets its own. Repeatable"
)


class LearnFlag(NamedTuple):
    kind: str
    site: str
    rank: int
    where: dict[str, Any]

    @property
    def has_a_source(self) -> bool:
        return self.kind in ("das", "patch-mask")

    def edits(
        self,
        model: ember.Model,
        sources: list[list[int]] | None,
        seed: list[int],
        experiment: AnyExperiment,
    ) -> Iterator[Edit]:
        """An edit for each site. `experiment` is in the background of the sources' runs too."""
        sites, runs = model.expand_sites([self.site]), list[ember.Run]()
        if sources and self.has_a_source:
            editors = list(filter(may_edit, experiments_in(experiment)))
            runs = model.run_batch(sources, sites, experiment=editors)
        draws = np.random.RandomState(np.random.MT19937(seed))
        for site in sites:
            shape = self._chosen_shape(model, site)
            # Among streams, a vector or a mask has no axis of them, unless some are named.
            is_shared = site.stage in STREAM_STAGES and "streams" not in self.where
            own = shape[-1:] if is_shared else shape
            mask = np.ones(own if site.stage in STREAM_STAGES else shape[0])
            if self.kind == "vector":
                yield Add(site, np.zeros(own), axes="chosen", **self.where)
            elif self.kind == "mask":
                yield Scale(site, mask, **self.where)
            elif self.kind == "patch-mask":
                yield Patch(site, runs, keep=mask, **self.where)
            else:  # Uniform draws have the same bits with every C library, unlike normal ones.
                width = math.prod(own if shelves_streams(model) else shape)
                basis = draws.random_sample((self.rank, width)) - 0.5
                others = [runs] if self.kind == "das" else []
                kind: Any = Interchange if self.kind == "das" else LowRank
                yield kind(site, basis, *others, **self.where)

    def _chosen_shape(self, model: ember.Model, site: str) -> list[int]:
        shape = model.site_shape(site)
        if None in shape and "mask" not in self.kind:
            raise ember.EmberError(f"at {site} each position sees other keys: only a mask fits it")
        first = self.where.get("heads") or self.where.get("streams")
        chosen = [None if first == "all" else first, self.where.get("neurons")][-len(shape) :]
        return [len(own) if own else size or 0 for own, size in zip(chosen, shape, strict=True)]


def parse_learn(text: str) -> LearnFlag:
    def parsers(kind: str) -> dict[str, Any]:
        one_of("the first word", kind, _KINDS)
        return WHERE | ({"rank": at_least(1)} if kind in ("das", "loreft") else {})

    kind, plain, options = parse_words(text, parsers)
    if len(plain) != 1:
        raise ValueError(
            f"expected '{kind} SITE', and options with no spaces, such as positions=-1"
        )
    rank = options.pop("rank", 1 if kind == "das" else 4)
    Zero(plain[0], **options)
    return LearnFlag(kind, plain[0], rank, options)
