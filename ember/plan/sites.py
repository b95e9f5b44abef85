"""Sites: the named points of a forward pass where values can be read or changed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from ember.errors import EmberError, is_many
from ember.formats.sae import ADDED_STAGES

LOGIT_STAGES = ("before_logits", "after_logits")
#: The residual stream's stages. In a model with several streams, they have an axis of those.
STREAM_STAGES = ("before_layer", "mid_layer", "after_layer")
TOWERS = ("vision", "audio")

_LAYER = r"-?[0-9]{1,9}"
_LAYER_RANGE = re.compile(f"({_LAYER})(?:-({_LAYER}))?")
_LAYER_FORMS = "* for all, a number, a range such as 2-5, or a list such as 0,-1"


class Site(str):
    """The name of a point in a forward pass where values can be read or changed.

    It is a `str`, such as "4:after_mlp", "after_logits" or "vision.2:heads", whose parts are also
    properties. A plain string works wherever a site is expected.
    """

    __slots__ = ()

    @property
    def encoder(self) -> str | None:
        """The site's encoder, "vision" or "audio". It is None in the language model."""
        return self.rpartition(".")[0] or None

    @property
    def layer(self) -> int | None:
        """The layer, counted from 0. None for a site outside the layers, such as "after_logits"."""
        layer = _layers_named(self)
        return int(layer) if layer else None

    @property
    def stage(self) -> str:
        """The name without its layer and encoder, such as "after_mlp"."""
        return self.rpartition(".")[2].rpartition(":")[2]

    @property
    def tidied(self) -> Site:
        """The name without capitals, spaces and leading zeros. It may still be no real site."""
        return Site(re.sub(r"(^|(?<=[.,-]))0+(?=\d)", "", "".join(self.lower().split())))


# Two sites that users cannot name: where given rows replace the tokens' embeddings, and the input
# of an encoder.
EMBEDDING, INPUT = Site("embedding"), Site("input")
#: The tokens' embeddings, as users name them.
FIRST = Site("0:before_layer")


def tidy(name: str) -> Site:
    return Site(name).tidied


def _layers_named(name: str) -> str:
    return name.rpartition(".")[2].rpartition(":")[0]


@lru_cache(maxsize=4096)
def _layer_ranges(name: str, n_layers: int | None) -> tuple[range, ...]:
    """The layers that a name such as "0,2-5:heads" lists. Negative ones need `n_layers`."""
    ranges = []
    for part in _layers_named(name).split(","):
        if not (found := _LAYER_RANGE.fullmatch(part)):
            raise EmberError(f"bad site {name!r}: before the colon write {_LAYER_FORMS}")
        first, last = int(found[1]), int(found[2] or found[1])
        if n_layers is None and min(first, last) < 0:
            raise EmberError(f"bad site {name!r}: count these layers from 0, not from the end")
        if n_layers is not None:
            if not -n_layers <= min(first, last) <= max(first, last) < n_layers:
                raise EmberError(
                    f"bad site {name!r}: the layer must be * or 0 to {n_layers - 1}, "
                    f"or from the end -1 to -{n_layers}"
                )
            first, last = first % n_layers, last % n_layers
        if first > last:
            raise EmberError(f"bad site {name!r}: the range from {first} to {last} runs backwards")
        ranges.append(range(first, last + 1))
    return tuple(ranges)


def layers_in(name: Site, n_layers: int) -> list[int]:
    """The layers in a tidy name, such as "2-5:heads", even those that lack its stage."""
    if _layers_named(name) == "*":
        return list(range(n_layers))
    return [layer for layers in _layer_ranges(name, n_layers) for layer in layers]


def names_site(name: Site, site: Site, n_layers: int | None) -> bool:
    """Whether a tidy name, such as "2-5:heads", includes a site of a model with `n_layers`."""
    if name == site:
        return True
    if (name.stage, name.encoder) != (site.stage, site.encoder) or site.layer is None:
        return False
    if _layers_named(name) == "*":
        return True
    ranges = _layer_ranges(name, None if site.encoder else n_layers)
    return any(site.layer in layers for layers in ranges)


def resolve_sites(
    names: Iterable[str], available: Sequence[Site], n_layers: int, lacking: Mapping[str, str]
) -> list[Site]:
    """Check names against a model's sites and expand them. The result is in execution order.

    `lacking` says why the language model, or some of its layers, have no site of a stage.
    """
    if isinstance(names, str):
        names = [names]
    if not is_many(names):
        raise EmberError(f"sites must be a list of names such as '4:after_mlp', not {names!r}")
    wanted = {site for name in names for site in _expand(name, available, n_layers, lacking)}
    return [site for site in available if site in wanted] if len(wanted) > 1 else list(wanted)


def _expand(
    given: object, available: Sequence[Site], n_layers: int, lacking: Mapping[str, str]
) -> list[Site]:
    if not isinstance(given, str):
        raise EmberError(f"a site is a string such as '4:after_mlp', not {given!r}")
    if (name := Site(given)) in available or (name := tidy(given)) in available:
        return [name]
    tower = name.encoder if name.encoder in TOWERS else None
    nearby = [site for site in available if site.encoder == tower]
    if not nearby:
        raise EmberError(f"bad site {given!r}: there is no {tower} encoder to run here")
    of_stage = [site for site in nearby if site.stage == name.stage]
    if not of_stage and name.stage in ADDED_STAGES:
        raise EmberError(f"bad site {given!r}: splice an SAE in first, with splice or --sae")
    if not of_stage and not tower and name.stage in lacking:
        raise EmberError(f"bad site {given!r}: {lacking[name.stage]}")
    if not of_stage:
        stages = ", ".join(dict.fromkeys(site.stage for site in nearby))
        form = f"{tower}.LAYER:STAGE" if tower else "LAYER:STAGE"
        raise EmberError(f"bad site {given!r}: write {form}, with a stage among {stages}")
    if of_stage[0].layer is None:
        raise EmberError(f"bad site {given!r}: {name.stage} takes no layer")
    last = max(site.layer or 0 for site in nearby)
    found = []
    if _layers_named(name) and name.encoder == tower:
        found = [site for site in of_stage if names_site(name, site, n_layers)]
        if tower and _layers_named(name) != "*":
            found = found if all(r[-1] <= last for r in _layer_ranges(name, None)) else []
        elif not found:
            layers = ", ".join(str(site.layer) for site in of_stage)
            shared = name.stage in ("key", "value")
            why = "; the others read an earlier layer's keys and values" if shared else ""
            why = f"; {lacking[name.stage]}" if name.stage in lacking else why
            raise EmberError(f"bad site {given!r}: only layers {layers} have that stage{why}")
    if not found:
        raise EmberError(f"bad site {given!r}: the layer must be * or 0 to {last}")
    return found
