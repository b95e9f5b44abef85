"""Path patching: what each head does to the metric through chosen receivers, and no other head."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from ember import EmberError, Model, Site
from ember.api.access import require_one_stream
from ember.display import Labelled
from ember.errors import indices_in, is_many, naming
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.plan.values import Doubles
from ember.records.fields import Axes, Stored
from ember.records.result import origin_of
from ember.research.measures import site_of
from ember.research.metrics import AnyMetric
from ember.research.runner.declaration import Prompts, job
from ember.research.runner.runner import Runner
from ember.research.sweeping.cells import Layers, Positions
from ember.research.sweeping.grid import Grid
from ember.research.sweeping.paths import Paths, Receivers

Receiver = str | tuple[str, int | Iterable[int]]
_Named = Literal["logits"] | list[tuple[Site, int | None]]

_WITH_HEADS, _MLP = ("query", "key", "value"), "mlp_input"
_FORMS = "a site and heads such as ('9:query', 6), or a whole site such as '8:mlp_input'"


@dataclass(frozen=True, eq=False)
class PathPatch(Grid):
    """The result of `path_patch`.

    Attributes:
        metric: The metric's name.
        values: The clean run's metric with each sender's paths corrupted, [prompts, layers, heads].
        layers: Each row's layer.
        to: "logits", or each receiver's site and head. An MLP's head is None.
        freeze_mlps: Whether the MLPs on the way were frozen.
        clean: Each clean prompt's metric without a patch, [prompts].
        corrupt: Each corrupt prompt's, [prompts].
    """

    to: _Named
    freeze_mlps: bool
    clean: Annotated[Doubles, Axes("prompt", column="clean")]
    corrupt: Annotated[Doubles, Axes("prompt", column="corrupt")]

    def _effect(self) -> Labelled:
        return self._change_from("clean")

    def _title(self) -> str:
        end = ((origin := origin_of(self)) and origin.metric_site) or "the logits"
        if self.to != "logits":
            names = [site if head is None else f"{site} {head}" for site, head in self.to]
            end = ", ".join(names) if len(names) <= 3 else f"{len(names)} receivers"
        frozen = ", with MLPs frozen" if self.freeze_mlps else ""
        return f"Corrupt paths from each head to\n{end}{frozen}"

    def _note(self) -> str:
        return f"In the clean run, the {self.metric} is {self.clean.mean():.3g}."


def _is_pair(given: object) -> bool:
    if not isinstance(given, tuple | list) or len(given) != 2 or not isinstance(given[0], str):
        return False
    return not isinstance(given[1], str) and not _is_pair(given[1])


def _receiver(model: Model, given: object) -> Receivers:
    name, heads = given if isinstance(given, tuple | list) and _is_pair(given) else (given, None)
    if isinstance(name, str) and name == "logits":
        raise EmberError('the logits cannot be one receiver among others: write to="logits"')
    if not isinstance(name, str):
        raise EmberError(f"a receiver is {_FORMS}, not {given!r:.100}")
    found = {}
    for site in model.expand_sites([name]):
        if site.encoder or site.stage not in (*_WITH_HEADS, _MLP):
            stages = ", ".join(_WITH_HEADS)
            raise EmberError(
                f"{site} cannot receive a path: only a layer's {stages} and {_MLP} can"
            )
        if heads is not None and site.stage == _MLP:
            raise EmberError(f"{site} has no heads: give the site alone")
        size = model.site_shape(site)[0] or 0
        with naming(f"the receiver {site}"):
            found[site] = indices_in("head", range(size) if heads is None else heads, size)
    return found


def _receivers(model: Model, to: object) -> Receivers:
    """Each receiver once, in the order of the pass. With to="logits", there is none."""
    listed = list(to) if is_many(to) and not _is_pair(to) else [to]
    if not listed:
        raise EmberError(f'to must be "logits" or list at least one receiver: {_FORMS}')
    if all(isinstance(each, str) and each == "logits" for each in listed):
        return {}
    chosen = defaultdict[Site, set[int]](set)
    for given in listed:
        for site, indices in _receiver(model, given).items():
            chosen[site].update(indices)
    return {site: sorted(chosen[site]) for site in model.expand_sites(chosen)}


def _as_given(named: _Named) -> object:
    if named == "logits":
        return named
    return [site if head is None else (site, head) for site, head in named]


@job("prompt", "layer", "column")
def path_patch(
    run: Runner,
    clean: Prompts,
    corrupt: Prompts,
    to: Annotated[Receiver | Iterable[Receiver], Stored(_Named, _as_given)] = "logits",
    *,
    metric: AnyMetric,
    freeze_mlps: bool = False,
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
) -> PathPatch:
    """Corrupt each head's paths to the receivers in the clean run, and measure, as Wang et al. do.

    One head, the sender, gets its output from the corrupt run, while all others keep their clean
    outputs. Norms are recomputed. Every value has the bits of full runs.

    Args:
        model: A loaded model.
        clean: One prompt, or a list of prompts.
        corrupt: For each clean prompt, one with as many tokens.
        to: With "logits", that run is measured, at the metric's own site if it has one. Otherwise
            it lists receivers, such as `("9:query", 6)` or `"8:mlp_input"`. What reached them is
            patched, for all of them together, into a run where nothing is frozen.
        metric: A built-in metric such as `logit_difference(...)`, a function of the last logits, or
            a list with one for each prompt.
        freeze_mlps: Keep the clean outputs of the MLPs on the way too, and do not recompute them.
        layers: The senders' layers. By default, all.
        positions: Where a sender is corrupted. By default, everywhere.
        experiment: An edit or a hook, or a list of such, in the background of every run.

    Returns:
        A `PathPatch`, whose `values` are [prompts, layers, heads].
    """
    require_one_stream(run.model, "path patching", "use patch_sweep")
    good, bad, measures = run.pairs(clean, corrupt, metric)
    receivers, named = _receivers(run.model, to), list[tuple[Site, int | None]]()
    for site, heads in receivers.items():
        named += [(site, None)] if site.stage == _MLP else [(site, head) for head in heads]
    run.used(to=named or "logits")
    paths = Paths(run, good, bad, receivers, site_of(measures), freeze_mlps, layers, positions)
    values, of_clean, of_corrupt = paths.measured(measures)
    how: Json = {"to": named or "logits", "freeze_mlps": freeze_mlps}
    return PathPatch(**paths.grid(values), **how, clean=of_clean, corrupt=of_corrupt)
