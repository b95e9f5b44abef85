"""What a spliced SAE adds to a model's sites and records. Importing it loads no SAE reader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ember.formats.json_files import Json

if TYPE_CHECKING:
    from ember.formats.sae.sae import SAE

#: The stages that a splice adds to its layer.
ADDED_STAGES = ("features", "reconstruction_error")


def describe_saes(saes: Sequence[SAE], key: str = "saes") -> Json:
    """An entry for a record of a model, or none if nothing is spliced in."""
    return {key: [sae.describe() for sae in saes]} if saes else {}
