"""What an ablation puts in a site's place: its mean over prompts, or another prompt's values."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Literal, NamedTuple, Unpack

import numpy as np

from ember import EmberError, Model, Site
from ember.api.access import reader_of, require_model, with_ngrams
from ember.api.prompts import Positions
from ember.errors import naming, whole_number
from ember.experiments import Patch, PerPrompt, Replace, Where
from ember.experiments.signatures import with_keywords
from ember.formats.json_files import Json
from ember.plan.sites import STREAM_STAGES
from ember.plan.values import Floats
from ember.records.fields import Stored
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.items import Work
from ember.research.runner.runner import Ids, Runner, Stage
from ember.row_tokens import shared_length

FirstPosition = Literal["apart", "included"]
#: The positions that a mean is over. A job that is given any records each prompt's.
Pooled = Annotated[Positions, Stored(list[list[int]], PerPrompt, optional=True)]


class Mean(NamedTuple):
    """A site's mean. `first` is the mean of position 0, if that was kept apart from the `rest`."""

    rest: Floats
    first: Floats | None = None
    by_position: bool = False

    def rows(self, n_rows: int) -> Floats:
        """The mean for `n_rows` positions. A mean by position ends where its prompts end."""
        if self.by_position:
            return self.rest
        rows = np.broadcast_to(self.rest, (n_rows, *self.rest.shape))
        return rows if self.first is None else np.concatenate([self.first[None], rows[1:]])


def require_one_length(model: Model, prompts: Ids, why: str) -> None:
    for index, prompt in enumerate(prompts):
        if len(prompt) != len(prompts[0]):
            raise EmberError(
                f"{why}, so all prompts must have one length, but prompt 0 has {len(prompts[0])} "
                f"tokens and prompt {index} has {len(prompt)}: {reader_of(model).shown(prompt)}"
            )


def pooled_positions(model: Model, prompts: Ids, given: Positions, name: str) -> list[list[int]]:
    """For each prompt, the positions of a mean. Position 0 is left out, and refused by itself."""
    reader = reader_of(model)
    with naming(name):
        chosen = [[at for at in own if at] for own in reader.positions(given, prompts)]
    for number in (number for number, own in enumerate(chosen) if not own):
        with naming(f"{name}[{number}]"):
            reader.one(prompts[number]).refuse_first_position([0], "a prompt's vector")
    return chosen


def _sums(sites: list[Site], apart: set[Site], by_position: bool, work: Work) -> list[Json]:
    """For each prompt and site: the sum of its rows, their count, and any first row apart."""
    positions = None if work.data[0] is None else PerPrompt(work.data)
    has_logits = positions is None and any(site.layer is None for site in sites)
    runs = work.model.run_batch(
        work.prompts, sites, "last" if has_logits else "none", work.experiment, positions=positions
    )
    found: list[Json] = [{} for _ in runs]
    for own, run in zip(found, runs, strict=True):
        for site, rows in run.captures.items():
            if site in apart:
                own[f"first {site}"], rows = rows[0], rows[1:]
            own[site] = rows if by_position else rows.sum(axis=0, dtype=np.float64)
            own[f"count {site}"] = 1 if by_position else len(rows)
    return found


def means_of(
    run: Runner,
    ids: Ids,
    sites: Iterable[str],
    by_position: bool,
    first_position: FirstPosition,
    positions: list[list[int]] | None = None,
) -> dict[Site, Mean]:
    model = run.model
    chosen = model.expand_sites(sites)
    has_keys = any(None in model.site_shape(site) for site in chosen)
    if by_position and (has_keys or not positions):
        require_one_length(model, ids, "the means are by position")
    if by_position and len(counts := sorted(set(map(len, positions or ())))) > 1:
        raise EmberError(f"a mean by position needs as many positions in each prompt, not {counts}")
    if has_keys and not by_position:
        raise EmberError("a pattern's rows see different keys: take its mean by position")
    apart = {site for site in chosen if site.layer is not None}
    if by_position or positions or first_position == "included":
        apart = set()
    if apart and max(map(len, ids)) == 1:
        raise EmberError(
            "these prompts have only position 0, which a mean leaves out: give longer ones, or "
            'first_position="included"'
        )
    stage = Stage(partial(_sums, chosen, apart, by_position), "averaging", is_aside=True)
    sums = run.summed(stage, run.items(ids, chosen, positions))
    return {
        site: Mean(
            (sums[site] / sums[f"count {site}"]).astype(np.float32),
            (sums[f"first {site}"] / len(ids)).astype(np.float32) if site in apart else None,
            by_position,
        )
        for site in chosen
    }


@job()
def mean_activations(
    run: Runner,
    prompts: Prompts,
    sites: Iterable[str],
    by_position: bool = False,
    *,
    first_position: FirstPosition = "apart",
    positions: Pooled = None,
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
        positions: The only rows that count, such as `Role("assistant")`. By default, all.

    Returns:
        For each site, one row, or with `by_position` [positions, ...].
    """
    run.used(sites=(chosen := run.model.expand_sites(sites)))
    ids, rows = run.prompts(prompts), None
    if positions is not None:
        if by_position or first_position == "included":
            rows = reader_of(run.model).positions(positions, ids)
        else:
            rows = pooled_positions(run.model, ids, positions, "prompts")
        run.used(positions=rows)
    means = means_of(run, ids, chosen, by_position, first_position, rows)
    return {site: mean.rest for site, mean in means.items()}


@job()
def _means(
    run: Runner,
    prompts: Prompts,
    sites: list[Site],
    by_position: bool,
    first_position: FirstPosition,
) -> dict[Site, Mean]:
    ids = run.prompts(prompts)
    if by_position and all(shared_length(ids[0], each) == len(each) == len(ids[0]) for each in ids):
        raise EmberError(
            "one prompt's mean by position is that prompt's own values, so it would ablate nothing "
            "there: give several prompts. To copy these values into another run, use Patch"
        )
    return means_of(run, ids, sites, by_position, first_position)


@with_keywords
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
        prompts: The prompts that the mean is over.
        site: One site, or a pattern such as "*:heads", which gives an edit for each.
        by_position: Take a mean for each position.
        first_position: Position 0 gets its own mean and the others theirs, unless this is
            "included".
        **where: `heads`, `neurons`, `positions` and `phase`, as in any edit.
    """
    require_model(model)
    sites = model.expand_sites([site])
    if where.get("streams") is None and where.get("neurons") is None:
        sites = with_ngrams(model, *sites)
    means, edits = _means(model, prompts, sites, by_position, first_position), []
    has_streams = any(at.stage in STREAM_STAGES and len(model.site_shape(at)) > 1 for at in sites)
    for at in sites:
        own = where.copy()
        if has_streams and at.stage in STREAM_STAGES and own.get("streams") is None:
            own["streams"] = "all"
        edits.append(Replace(at, means[at].rest, axes="all", at_first=means[at].first, **own))
    return edits


def resampled(model: Model, prompts: Ids, pool: Ids, seed: int | None) -> Ids:
    """For each prompt, another of its length from the pool."""
    by_length = defaultdict[int, Ids](list)
    for other in pool:
        by_length[len(other)].append(other)
    draw, drawn = random.Random(whole_number("seed", seed, 0)), []
    for number, prompt in enumerate(prompts):
        if not (others := [other for other in by_length[len(prompt)] if other != prompt]):
            raise EmberError(
                f"to resample prompt {number}, resample_from needs another prompt of its "
                f"{len(prompt)} tokens: {reader_of(model).shown(prompt):.300}"
            )
        # Python keeps random() the same across its versions, but not choice().
        drawn.append(others[int(draw.random() * len(others))])
    return drawn


@with_keywords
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
        seed: The seed of that draw.
        **where: `heads`, `neurons`, `positions` and `phase`, as in any edit.
    """
    read = reader_of(model).one_or_many
    ids = pool = [each.ids for each in read(prompts)]
    if resample_from is not None:
        pool = [each.ids for each in read(resample_from, "resample_from")]
    donors = resampled(model, ids, pool, seed)
    has_logits = any(each.layer is None for each in model.expand_sites([site]))
    return Patch(site, model.run_batch(donors, [site], "all" if has_logits else "none"), **where)
