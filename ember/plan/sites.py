"""Sites: the named points of a forward pass where values can be read or changed."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from ember.errors import EmberError

LAYER_STAGES = (
    "before_layer",
    "query",
    "key",
    "value",
    "pattern",
    "heads",
    "after_attention",
    "mid_layer",
    "neurons",
    "after_mlp",
    "after_layer",
)
LOGIT_STAGES = ("before_logits", "after_logits")
TOWERS = ("vision", "audio")


class Site(str):
    """A site's name, such as "4:after_mlp", "after_logits" or "vision.2:heads", with its parts."""

    __slots__ = ()

    @property
    def encoder(self) -> str | None:
        """Either "vision" or "audio", or None in the language model."""
        return self.rpartition(".")[0] or None

    @property
    def layer(self) -> int | None:
        """Counted from 0. None for the sites after the last layer."""
        layer = self.rpartition(".")[2].rpartition(":")[0]
        return int(layer) if layer else None

    @property
    def stage(self) -> str:
        return self.rpartition(".")[2].rpartition(":")[2]

    @property
    def in_every_layer(self) -> str:
        return re.sub(r"\d+:", "*:", self)


def tidy(name: str) -> Site:
    """A name as it was typed, less capitals, spaces and leading zeros. It may still be wrong."""
    return Site(re.sub(r"(^|(?<=\.))0+(?=\d)", "", "".join(name.lower().split())))


def resolve_sites(names: Iterable[str], available: Sequence[Site], n_layers: int) -> list[Site]:
    """Check names against a model's sites and expand `*`. The result is in execution order."""
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Iterable):
        raise EmberError(f"sites must be a list of names such as '4:after_mlp', not {names!r}")
    wanted = {site for name in names for site in _expand(name, available, n_layers)}
    return [site for site in available if site in wanted] if wanted else []


def _expand(name: object, available: Sequence[Site], n_layers: int) -> list[Site]:
    if not isinstance(name, str):
        raise EmberError(f"a site is a string such as '4:after_mlp', not {name!r}")
    if (tidied := tidy(name)).encoder in TOWERS:
        return _in_encoder(tidied, [site for site in available if site.encoder == tidied.encoder])
    layer, colon, stage = tidied.rpartition(":")
    if stage in LOGIT_STAGES:
        if colon:
            raise EmberError(f"bad site {name!r}: {stage} takes no layer")
        return [Site(stage)]
    if stage not in LAYER_STAGES:
        stages = ", ".join(LAYER_STAGES + LOGIT_STAGES)
        raise EmberError(f"bad site {name!r}: write LAYER:STAGE, with a stage among {stages}")
    if layer == "*":
        return [site for site in available if site.stage == stage and not site.encoder]
    if not (layer.isascii() and layer.isdigit() and len(layer) < 10 and int(layer) < n_layers):
        raise EmberError(f"bad site {name!r}: the layer must be * or 0 to {n_layers - 1}")
    site = Site(f"{layer}:{stage}")
    if site not in available:
        raise EmberError(
            f"bad site {name!r}: layer {layer} reads an earlier layer's keys and values"
        )
    return [site]


def _in_encoder(name: Site, available: list[Site]) -> list[Site]:
    if not available:
        raise EmberError(f"bad site {name!r}: there is no {name.encoder} encoder to run here")
    if not (found := [site for site in available if name in (site, site.in_every_layer)]):
        last = max(site.layer or 0 for site in available)
        raise EmberError(
            f"bad site {name!r}: write {name.encoder}.LAYER:STAGE with a layer * or 0 to {last}, "
            f"{name.encoder}.encoded or {name.encoder}.projected"
        )
    return found
