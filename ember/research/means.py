"""What an ablation puts in a site's place: its mean over prompts, or another prompt's values."""

import random
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple, Unpack

import numpy as np

from ember import EmberError, Model, Site
from ember.errors import one_of, whole_number
from ember.experiments import AnyExperiment, Job, Patch, Replace, Where
from ember.research.arrays import Doubles, Floats
from ember.research.prompts import Prompts, groups, require_one_length, shown, token_lists
from ember.row_tokens import shared_length

FirstPosition = Literal["apart", "included"]
FIRST_POSITIONS = ("apart", "included")


class Mean(NamedTuple):
    """`first` is that of position 0, if it was kept apart from the `rest`."""

    rest: Floats
    first: Floats | None = None
    by_position: bool = False

    def rows(self, n_rows: int) -> Floats:
        """A mean by position has no rows past its prompts' end."""
        if self.by_position:
            return self.rest
        rows = np.broadcast_to(self.rest, (n_rows, *self.rest.shape))
        return rows if self.first is None else np.concatenate([self.first[None], rows[1:]])


def means_of(
    model: Model,
    prompts: Prompts,
    sites: Iterable[str],
    by_position: bool,
    first_position: FirstPosition,
    experiment: AnyExperiment = None,
) -> dict[Site, Mean]:
    one_of("first_position", first_position, FIRST_POSITIONS)
    ids = token_lists(model, prompts)
    chosen = model.expand_sites(sites)
    if by_position:
        require_one_length(model, ids, "the means are by position")
    elif any(None in model.site_shape(site) for site in chosen):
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
    sums: dict[Site, Doubles] = {}
    firsts: dict[Site, Doubles] = {}
    counts = dict.fromkeys(chosen, 0)
    job = Job(model, experiment)
    job.begin(ids)
    for group in groups(model, ids):
        batch = [ids[i] for i in group]
        for run in model.run_batch(batch, chosen, "last" if logits else "none", job.part(group)):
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
            by_position,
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
    """Each site's mean over the rows of all prompts. Sums are float64, in the prompts' order.

    Args:
        model: A loaded model.
        prompts: One prompt, or a list of prompts.
        sites: Such as `["*:heads"]`. The logit sites have the last position alone.
        by_position: Take a mean for each position. The prompts must then have one length.
        first_position: Models park their attention at position 0, whose values can be hundreds of
            times as large as the others'. A mean over all positions leaves it out, unless this is
            "included".

    Returns:
        For each site, one row, or with `by_position` [positions, ...].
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
    """The edits that replace a site with its mean over some prompts.

    Args:
        model: A loaded model.
        prompts: Those that the mean is over.
        site: One site, or a pattern such as "*:heads", which gives an edit for each.
        by_position: Take a mean for each position.
        first_position: Position 0 gets its own mean and the others theirs, unless this is
            "included".
        **where: `heads`, `neurons`, `positions` and `phase`, as in any edit.
    """
    ids = token_lists(model, prompts)
    if by_position and all(shared_length(ids[0], each) == len(each) == len(ids[0]) for each in ids):
        raise EmberError(
            "one prompt's mean by position is that prompt's own values, so it would ablate nothing "
            "there: give several prompts. To copy these values into another run, use Patch"
        )
    means = means_of(model, ids, [site], by_position, first_position)
    return [
        Replace(name, mean.rest, axes="all", at_first=mean.first, **where)
        for name, mean in means.items()
    ]


def resampled(
    model: Model, prompts: list[list[int]], pool: Prompts | None, seed: int
) -> list[list[int]]:
    """For each prompt, another of its length."""
    by_length = defaultdict[int, list[list[int]]](list)
    for other in prompts if pool is None else token_lists(model, pool, "resample_from"):
        by_length[len(other)].append(other)
    draw, drawn = random.Random(whole_number("seed", seed, 0)), []
    for number, prompt in enumerate(prompts):
        if not (others := [other for other in by_length[len(prompt)] if other != prompt]):
            raise EmberError(
                f"to resample prompt {number}, resample_from needs another prompt of its "
                f"{len(prompt)} tokens: {shown(model, prompt):.300}"
            )
        # Python keeps random() the same across its versions, but not choice().
        drawn.append(others[int(draw.random() * len(others))])
    return drawn


def resample_ablation(
    model: Model,
    prompts: Prompts,
    site: str,
    *,
    resample_from: Prompts | None = None,
    seed: int = 0,
    **where: Unpack[Where],
) -> Patch:
    """The edit that gives each prompt the values that another prompt has at a site.

    Args:
        model: A loaded model.
        prompts: Use the edit with these same prompts, in the same order.
        site: One site, or a pattern such as "*:heads".
        resample_from: Each prompt gets one of these that has its length. By default, another of
            `prompts`.
        seed: Of that draw.
        **where: `heads`, `neurons`, `positions` and `phase`, as in any edit.
    """
    donors = resampled(model, token_lists(model, prompts), resample_from, seed)
    has_logits = any(each.layer is None for each in model.expand_sites([site]))
    return Patch(site, model.run_batch(donors, [site], "all" if has_logits else "none"), **where)
