"""Where some heads attend in one prompt."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import numpy as np

from ember import EmberError
from ember.display import About, Axis, Labelled, Maps, Table, View
from ember.errors import indices_in, is_many
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.plan.values import Floats
from ember.records.fields import Axes, DamagedResult, Labels, Stored
from ember.records.result import Result
from ember.research.runner.declaration import Prompt, job
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage


@dataclass(frozen=True, eq=False)
class Patterns(Result):
    """Where some heads attend in one prompt.

    Attributes:
        tokens: The prompt's ids.
        labels: Each token's text.
        patterns: `patterns[layer, head]` is [queries, keys].
    """

    tokens: list[int]
    labels: Annotated[list[str], Labels("query", "key")]
    patterns: dict[tuple[int, int], Floats] = field(repr=False)

    def _stacked(self) -> Floats:
        return np.stack(list(self.patterns.values()))

    def _values(self) -> Json:
        return vars(_Stacked(self.tokens, self.labels, list(self.patterns), self._stacked()))

    def _axis(self, name: str, size: int, prompt: int = 0) -> Axis:
        if name != "pattern":
            return super()._axis(name, size)
        columns = dict(zip(("layer", "head"), zip(*self.patterns, strict=True), strict=True))
        names = [f"layer {layer}, head {head}" for layer, head in self.patterns]
        return Axis("", names, own_columns=columns)

    def _place(self, key: str, cell: Sequence[int]) -> str:
        return self._effect().place(cell) if key == "patterns" and cell else ""

    def _weights(self, first_key: int) -> Labelled:
        """The weights of keys before `first_key`, or after their query, are NaN."""
        seen = np.tri(len(self.tokens), dtype=bool) & (np.arange(len(self.tokens)) >= first_key)
        cells = self._stacked()
        cells[:, ~seen] = np.nan
        weights = self._on(cells, "pattern", "query", "key")
        return weights.named("weight", "attention weight", shares=True)

    def _effect(self) -> Labelled:
        return self._weights(0)

    def _about(self) -> About:
        return self._source(prompts=False)

    def _views(self) -> list[View]:
        named = {f"{layer}.{head}": cells for (layer, head), cells in self.patterns.items()}
        queries, keys = (Axis.of_prompt(self.labels, name) for name in ("query", "key"))
        title = "Attention, by layer and head"
        if len(named) == 1:
            title = f"Attention of head {next(iter(named))}"
        return [Maps(title, "weight", {**named}, queries, keys, shares=True, causal=True)]

    def _tables(self, mean: bool) -> Iterable[Table]:
        return map(_in_order, self._effect().tables())

    def _top(self, k: int) -> Table:
        """The largest weights but those of position 0, on which most heads rest."""
        return _in_order(self._weights(1).top(k))


@dataclass(frozen=True, eq=False)
class _Stacked:
    """The patterns as a file has them."""

    tokens: Annotated[list[int], Axes("query")]
    labels: Annotated[list[str], Axes("query")]
    heads: Annotated[list[tuple[int, int]], Axes("pattern")]
    patterns: Annotated[Floats, Axes("pattern", "query", "key")]

    def restored(self) -> Patterns:
        if len(by_head := dict(zip(self.heads, self.patterns, strict=True))) < len(self.heads):
            raise DamagedResult("values.heads", "one of them is listed twice")
        return Patterns(self.tokens, self.labels, by_head)


def _in_order(table: Table) -> Table:
    names = "layer", "head", "query", "key", "query_token", "key_token", "weight"
    return Table({name: table.columns[name] for name in names})


def _patterns(heads: list[tuple[int, int]], work: Work) -> list[Arrays]:
    sites = [f"{layer}:pattern" for layer, _ in heads]
    [run] = work.model.run_batch(work.prompts, sites, "none", work.experiment)
    return [{"patterns": np.stack([run[f"{layer}:pattern"][:, head] for layer, head in heads])}]


@job()
def attention_patterns(
    run: Runner,
    prompt: Prompt,
    heads: Annotated[Iterable[Any], Stored(list[tuple[int, int]])],
    experiment: AnyExperiment = None,
) -> Annotated[Patterns, Stored(_Stacked, _Stacked.restored)]:
    """The attention patterns of some heads on one prompt.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        heads: Each is a (layer, head) pair, or a layer's number for all of its heads.
        experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.
    """
    pairs, info = list[tuple[int, int]](), run.model.info
    for item in heads if is_many(heads) else [heads]:
        is_pair = isinstance(item, tuple | list | np.ndarray) and np.shape(item) == (2,)
        layer, head = item if is_pair else (item, None)
        [layer] = indices_in("layer", [layer], info.n_layers)
        own = range(info.n_heads) if head is None else indices_in("head", [head], info.n_heads)
        pairs += [(layer, each) for each in own]
    if not pairs:
        raise EmberError("heads must list at least one layer, or one (layer, head) pair")
    run.used(heads=(pairs := list(dict.fromkeys(pairs))))
    ids, sites = run.prompt(prompt).ids, [f"{layer}:pattern" for layer, _ in pairs]
    items = run.items([ids], sites, n_bytes=4 * len(pairs) * len(ids) ** 2)
    found = run.only(Stage(partial(_patterns, pairs), "attending"), items)
    return Patterns(
        ids, run.model.tokenizer.labels(ids), dict(zip(pairs, found["patterns"], strict=True))
    )
