"""Path patching: what each head does to the metric through chosen receivers, and no other head."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Unpack

from ember import EmberError, Model, Site
from ember.errors import flag, indices_in, is_many
from ember.experiments import AnyExperiment
from ember.research.arrays import Doubles
from ember.research.cells import Positions
from ember.research.grids import Layers, _Grid
from ember.research.metrics import AnyMetric, answered_pairs, measures_for, name_of
from ember.research.origins import describe_metric, recorded
from ember.research.paths import Paths, Receivers
from ember.research.prompts import Prompts
from ember.research.sweeps import Options, measure_variants

Receiver = str | tuple[str, int | Iterable[int]]

_WITH_HEADS, _MLP = ("query", "key", "value"), "mlp_input"
_FORMS = "a site and heads such as ('9:query', 6), or a whole site such as '8:mlp_input'"


@dataclass(frozen=True, eq=False, repr=False)
class PathPatch(_Grid):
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

    to: Literal["logits"] | list[tuple[Site, int | None]]
    freeze_mlps: bool
    clean: Doubles
    corrupt: Doubles

    @property
    def change(self) -> Doubles:
        """[layers, heads]: the mean over the pairs of the metric minus the clean run's."""
        mean: Doubles = (self.values - self.clean[:, None, None]).mean(axis=0)
        return mean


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
        try:
            found[site] = indices_in("head", range(size) if heads is None else heads, size)
        except EmberError as error:
            raise EmberError(f"the receiver {site}: {error}") from error
    return found


def _receivers(model: Model, to: object) -> Receivers:
    """In the order of the pass, each once. The logits are none."""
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


def path_patch(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    to: Receiver | Iterable[Receiver] = "logits",
    *,
    metric: AnyMetric,
    freeze_mlps: bool = False,
    layers: Layers = None,
    positions: Positions = None,
    experiment: AnyExperiment = None,
    **options: Unpack[Options],
) -> PathPatch:
    """Corrupt each head's paths to the receivers in the clean run, and measure, as Wang et al. do.

    One head, the sender, gets its output from the corrupt run, while all others keep their clean
    outputs. Norms are recomputed. Every value has the bits of full runs.

    Args:
        model: A loaded model.
        clean: One prompt, or a list of prompts.
        corrupt: For each clean prompt, one with as many tokens.
        to: With "logits", that run is measured. Otherwise it lists receivers, such as `("9:query",
            6)` or `"8:mlp_input"`. What reached them is patched, for all of them together, into a
            run where nothing is frozen.
        metric: A built-in metric such as `logit_difference(...)`, a function of the last logits, or
            a list with one for each prompt.
        freeze_mlps: Keep the clean outputs of the MLPs on the way too, and do not recompute them.
        layers: The senders' layers. By default, all.
        positions: Where a sender is corrupted. By default, everywhere.
        experiment: An edit or a hook, or a list of such, in the background of every run.
        **options: As in `sweep`.

    Returns:
        A `PathPatch`, whose `values` are [prompts, layers, heads].
    """
    freeze_mlps = flag("freeze_mlps", freeze_mlps)
    good, bad, metric = answered_pairs(model, clean, corrupt, metric)
    measures, receivers = measures_for(model, metric, good), _receivers(model, to)
    paths = Paths(model, good, bad, receivers, freeze_mlps, layers, positions)
    measured = measure_variants(model, good, measures, paths, experiment, options)
    named: list[tuple[Site, int | None]] = []
    for site, heads in receivers.items():
        named += [(site, None)] if site.stage == _MLP else [(site, head) for head in heads]
    result = PathPatch(
        **paths.grid(measured.values),
        metric=name_of(metric),
        to=named or "logits",
        freeze_mlps=freeze_mlps,
        clean=measured.baseline,
        corrupt=measured.donors,
    )
    return recorded(
        result,
        model,
        "path_patch",
        {"clean": good, "corrupt": bad},
        {"to": result.to, "freeze_mlps": freeze_mlps} | paths.settings,
        metric=describe_metric(result.metric, measures),
        experiment=experiment,
    )
