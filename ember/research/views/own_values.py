"""Text that is coloured by a user's own values."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ember import EmberError, Model
from ember.errors import is_many, require_instance
from ember.research.arrays import Doubles
from ember.research.origins import WithSlot, recorded
from ember.research.prompts import Prompts, token_lists
from ember.research.views import ShownFinding


@dataclass(frozen=True, eq=False)
class TokenValues(WithSlot, ShownFinding):
    """A value of your own for each token of some prompts, to be seen as coloured text.

    Attributes:
        name: What the values are.
        labels: For each prompt, its tokens as text.
        values: For each prompt, [tokens].
    """

    name: str
    labels: list[list[str]] = field(repr=False)
    values: list[Doubles] = field(repr=False)


def _checked(given: Any, labels: list[str], whose: str) -> Doubles:
    try:
        if np.asarray(given).dtype.kind not in "biuf":
            raise TypeError
        values = np.array(given, np.float64)
    except (TypeError, ValueError):
        raise EmberError(f"the values of {whose} must be numbers, not {given!r:.100}") from None
    if values.shape != (len(labels),):
        raise EmberError(
            f"{whose} has {len(labels)} tokens, but its values have the shape {values.shape}. Give "
            f"one number, or NaN, for each of {labels!r:.200}"
        )
    return values


def token_values(
    model: Model, prompts: Prompts, values: ArrayLike, name: str = "value"
) -> TokenValues:
    """Pair any number with each token, such as a neuron's activation or a probe's output.

    A notebook and `to_html` show the result as coloured text, and `plot` draws it as bars.

    Args:
        model: The model whose tokens the values belong to.
        prompts: One prompt, or a list of them.
        values: [tokens], or for a list of prompts one such array for each. A BOS token counts.
            NaN leaves a token uncoloured.
        name: What the values are, for the colour scale.

    Returns:
        The tokens and a copy of their values.
    """
    require_instance("name", name, str, "text")
    ids = token_lists(model, prompts)
    labels = [model.tokenizer.labels(each) for each in ids]
    arrays: list[Any] = list(values) if is_many(values) else []
    if len(ids) == 1 and not (len(arrays) == 1 and is_many(arrays[0])):
        arrays = [arrays or values]
    if len(arrays) != len(ids):
        raise EmberError(f"there are {len(ids)} prompts, but values for {len(arrays)}")
    names = ["the prompt"] if len(ids) == 1 else [f"prompt {i}" for i in range(len(ids))]
    result = TokenValues(name, labels, list(map(_checked, arrays, labels, names)))
    return recorded(result, model, "token_values", {"prompts": ids}, {})
