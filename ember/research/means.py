"""A site's mean over a set of prompts, and the edit that puts it in place."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, one_of
from ember.experiments import Replace
from ember.experiments.edits import Where
from ember.api.model import Model
from ember.plan.sites import Site, resolve_sites
from ember.research.prompts import Prompts, groups, require_one_length, token_lists
from ember.backends.protocol import Floats

FirstPosition = Literal["apart", "included"]
FIRST_POSITIONS = ("apart", "included")


class Mean(NamedTuple):
    """`first` is that of position 0, if it was kept apart from the `rest`."""

    rest: Floats
    first: Floats | None

    def rows(self, shape: tuple[int, ...]) -> Floats:
        """For a prompt whose values have this shape."""
        rows = np.array(np.broadcast_to(self.rest, shape))
        if self.first is not None:
            rows[0] = self.first
        return rows


def means_of(
    model: Model,
    prompts: Prompts,
    sites: Iterable[str],
    by_position: bool,
    first_position: FirstPosition,
) -> dict[Site, Mean]:
    one_of("first_position", first_position, FIRST_POSITIONS)
    ids = token_lists(model, prompts)
    chosen = resolve_sites(sites, model.sites, model.info.n_layers)
    if by_position:
        require_one_length(model, ids, "the means are by position")
    elif any(site.stage == "pattern" for site in chosen):
        raise EmberError("a pattern's rows see different keys: take its mean by position")
    logits = any(site.layer is None for site in chosen)
    apart = {site for site in chosen if site.layer is not None}
    if by_position or first_position == "included":
        apart = set()
    if apart and max(map(len, ids)) == 1:
        raise EmberError(
            "these prompts have only position 0, which a mean leaves out: give longer ones, or "
            'first_position="included"'
        )
    sums: dict[Site, NDArray[np.float64]] = {}
    firsts: dict[Site, NDArray[np.float64]] = {}
    counts = dict.fromkeys(chosen, 0)
    for group in groups(ids):
        for run in model.run_batch([ids[i] for i in group], chosen, "last" if logits else "none"):
            for site, values in run.captures.items():
                terms = values[None] if by_position else values
                if site in apart:
                    firsts[site] = firsts.get(site, 0) + terms[0].astype(np.float64)
                    terms = terms[1:]
                sums[site] = sums.get(site, 0) + terms.sum(axis=0, dtype=np.float64)
                counts[site] += len(terms)
    return {
        site: Mean(
            (total / counts[site]).astype(np.float32),
            (firsts[site] / len(ids)).astype(np.float32) if site in apart else None,
        )
        for site, total in sums.items()
    }


def mean_activations(
    model: Model,
    prompts: Prompts,
    sites: Iterable[str],
    by_position: bool = False,
    *,
    first_position: FirstPosition = "apart",
) -> dict[Site, Floats]:
    """Each site's mean over the rows of all prompts, or with `by_position` one for each position.

    Position 0 is left out of the first kind unless `first_position="included"`: models park their
    attention there, and its values can be hundreds of times as large as the others'. The logit
    sites have the last position alone. Sums are float64, in the order of the prompts.
    """
    means = means_of(model, prompts, sites, by_position, first_position)
    return {site: mean.rest for site, mean in means.items()}


def mean_ablation(
    model: Model,
    prompts: Prompts,
    site: str,
    *,
    by_position: bool = False,
    first_position: FirstPosition = "apart",
    **where: Unpack[Where],
) -> list[Replace]:
    """The edits that replace a site, or each that `*` matches, with its mean over `prompts`.

    Position 0 gets its own mean and the others theirs, unless `first_position="included"`.
    """
    means = means_of(model, prompts, [site], by_position, first_position)
    return [
        Replace(name, mean.rest, axes="all", at_first=mean.first, **where)
        for name, mean in means.items()
    ]
