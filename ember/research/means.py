"""A site's mean over a set of prompts, and the edit that puts it in place."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.experiments.edits import Replace, Where
from ember.model import Model
from ember.plan.sites import Site, resolve_sites
from ember.research.prompts import Prompts, groups, require_one_length, token_lists
from ember.runtime.backend import Floats


def mean_activations(
    model: Model, prompts: Prompts, sites: Iterable[str], by_position: bool = False
) -> dict[Site, Floats]:
    """Each site's mean over all rows of all prompts, or with `by_position` one for each position.

    The logit sites have the last position alone. Sums are float64, in the order of the prompts.
    """
    ids, chosen = (
        token_lists(model, prompts),
        resolve_sites(sites, model.sites, model.info.n_layers),
    )
    if by_position:
        require_one_length(model, ids, "the means are by position")
    elif any(site.stage == "pattern" for site in chosen):
        raise EmberError("a pattern's rows see different keys: take its mean by position")
    logits = any(site.layer is None for site in chosen)
    sums: dict[Site, NDArray[np.float64]] = {}
    counts = dict.fromkeys(chosen, 0)
    for group in groups(ids):
        for run in model.run_batch([ids[i] for i in group], chosen, "last" if logits else "none"):
            for site, values in run.captures.items():
                terms = values[None] if by_position else values
                sums[site] = sums.get(site, 0) + terms.sum(axis=0, dtype=np.float64)
                counts[site] += len(terms)
    return {site: (total / counts[site]).astype(np.float32) for site, total in sums.items()}


def mean_ablation(
    model: Model, prompts: Prompts, site: str, *, by_position: bool = False, **where: Unpack[Where]
) -> list[Replace]:
    """The edits that replace a site, or each that `*` matches, with its mean over `prompts`."""
    means = mean_activations(model, prompts, [site], by_position)
    return [Replace(name, mean, **where) for name, mean in means.items()]
