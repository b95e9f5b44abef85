"""Which SAEs can be spliced in together: a set of transcoders must be whole."""

from collections.abc import Sequence

from ember.errors import EmberError, is_many, require_instance
from ember.formats.sae.sae import SAE, Transcoders
from ember.formats.sae.sets import missing_layers


def members_of(given: object, n_layers: int) -> list[SAE]:
    """The SAEs that a caller gave, for a model with so many layers."""
    saes = list(given) if is_many(given) else [given]
    if not saes:
        raise EmberError("there is no SAE to splice in: the list is empty")
    for sae in saes:
        require_instance("sae", sae, SAE, "what research.SAE.load returns")
    members = [sae for sae in saes if isinstance(sae, SAE)]
    if isinstance(given, Transcoders):
        _require_size(given.path, len(given), n_layers)
    elif len(folders := {str(x.path.parent) for x in members if x.training.set_layers}) > 1:
        raise EmberError(f"these are layers of several sets: {', '.join(sorted(folders)):.600}")
    return members


def require_whole(saes: Sequence[SAE], n_layers: int) -> None:
    """A layer of a cross-layer set reconstructs nothing without the others."""
    members = [sae for sae in saes if sae.training.set_layers]
    for sae in members:
        _require_size(sae.path.parent, sae.training.set_layers, n_layers)
    if members and (missing := missing_layers([sae.layer for sae in members], n_layers)):
        raise EmberError(
            f"{members[0].path} is one layer of a cross-layer set, which is spliced in whole, but "
            f"here it lacks {missing}: load the set's folder"
        )


def _require_size(source: object, size: int, n_layers: int) -> None:
    if size != n_layers:
        missing = missing_layers(range(size), n_layers)
        cause = f"it lacks {missing}, or is" if missing else "it is"
        raise EmberError(
            f"{source} has transcoders for {size} layer(s), but this model has {n_layers} layers: "
            f"{cause} for another model"
        )
