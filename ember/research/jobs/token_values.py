"""Text that is coloured by a user's own values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ember import EmberError, Model
from ember.api.access import reader_of, record_of
from ember.api.origins import arguments_of
from ember.display import About, Axis, Labelled, Line, Table, Texts, View
from ember.errors import is_many, require_instance
from ember.plan.values import Doubles
from ember.records.origin import Origin
from ember.records.result import Fields, with_origin
from ember.research.runner.declaration import Prompts


@dataclass(frozen=True, eq=False, repr=False)
class TokenValues(Fields):
    """A value of your own for each token of some prompts, to be seen as coloured text.

    Attributes:
        name: What the values are.
        labels: For each prompt, its tokens as text.
        values: For each prompt, [tokens].
    """

    name: str
    labels: list[list[str]] = field(repr=False)
    values: list[Doubles] = field(repr=False)

    def _lines(self) -> Iterator[Labelled]:
        for labels, values in zip(self.labels, self.values, strict=True):
            yield Labelled(values, [Axis.of_prompt(labels)])

    def _about(self) -> About:
        about = self._source(averaged=False, prompts=False)
        own = {"Computed by": "your own code", "Replay": "run that code again"}
        return replace(about, facts=lambda: about.facts() | own, choices=dict)

    def _views(self) -> list[View]:
        name = "prompt {}" if len(self.labels) > 1 else ""
        prompts = (case.texts.values() for case in self._about().cases())
        lines = [
            Line(name.format(n), each.axes[0].spelled_as(next(prompts, ())), each.values)
            for n, each in enumerate(self._lines())
        ]
        return [Texts(self.name, self.name, lines)]

    def _tables(self, mean: bool) -> Iterable[Table]:
        lines = enumerate(self._lines())
        return (part.under("prompt", n) for n, line in lines for part in line.tables(exists=True))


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
    ids = [each.ids for each in reader_of(model).one_or_many(prompts)]
    labels = [model.tokenizer.labels(each) for each in ids]
    arrays: list[Any] = list(values) if is_many(values) else []
    if len(ids) == 1 and not (len(arrays) == 1 and is_many(arrays[0])):
        arrays = [arrays or values]
    if len(arrays) != len(ids):
        raise EmberError(f"there are {len(ids)} prompts, but values for {len(arrays)}")
    names = ["the prompt"] if len(ids) == 1 else [f"prompt {i}" for i in range(len(ids))]
    origin = Origin("token_values", record_of(model), {"prompts": ids}, arguments_of({}, None))
    return with_origin(
        TokenValues(name, labels, list(map(_checked, arrays, labels, names))), origin
    )
