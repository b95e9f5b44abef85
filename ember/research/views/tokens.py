"""What the results about one prompt's tokens show."""

from dataclasses import replace
from typing import Any

import numpy as np

from ember.display.captions import about_of
from ember.display.labels import Axis
from ember.display.presenter import Presenter
from ember.display.tables import Table, column_of, largest
from ember.display.views import About, Cells, Line, Maps, Texts, View
from ember.research.attention import Patterns
from ember.research.lens import Lens
from ember.research.origins import origin_of
from ember.research.token_scores import Saliency
from ember.research.views.own_values import TokenValues

_GUESSES = 5


class LensPresenter(Presenter[Lens]):
    def about(self) -> About:
        is_whole = len(self.result.positions) == len(self.result.tokens)
        return about_of(origin_of(self.result), with_prompts=not is_whole)

    def _guesses(self, k: int) -> tuple[Any, Any, Cells]:
        """The ids, their text and their probabilities, each [sites, positions, k]."""
        pairs = np.array(self.result._likeliest(k))
        ids = pairs[..., 0].astype(np.int64)
        words = column_of(self.result._tokenizer.labels(ids.ravel().tolist()))
        return ids, words.reshape(ids.shape), pairs[..., 1]

    def _tokens(self) -> Axis:
        lens = self.result
        labels = lens._tokenizer.labels(lens.tokens[at] for at in lens.positions)
        return Axis("token", labels, lens.positions)

    def views(self) -> list[View]:
        _, words, shares = self._guesses(_GUESSES)
        guesses = [
            [list(zip(*cell, strict=True)) for cell in zip(*row, strict=True)]
            for row in zip(words, shares, strict=True)
        ]
        rows = Axis("layer", ["embedding", *(str(site.layer) for site in self.result.sites[1:])])
        title, best = "Logit lens: the likeliest next token", {"": shares[..., 0]}
        return [
            Maps(title, "probability", best, rows, self._tokens(), shares=True, guesses=guesses)
        ]

    def top(self, k: int) -> Table:
        (ids, words, shares), tokens = self._guesses(k), self._tokens()
        axes: list[dict[str, Any]] = [
            {"site": self.result.sites},
            {"position": tokens.positions, "token": tokens.labels},
            {"rank": range(1, ids.shape[2] + 1)},
        ]
        return Table.of_grid(axes, next_token=words, next_id=ids, probability=shares)

    def table(self) -> Table:
        return self.top(_GUESSES)


class PatternsPresenter(Presenter[Patterns]):
    def about(self) -> About:
        return about_of(origin_of(self.result), with_prompts=False)

    def views(self) -> list[View]:
        named: dict[str, Cells] = {
            f"{layer}.{head}": cells for (layer, head), cells in self.result.patterns.items()
        }
        queries, keys = (Axis.of_prompt(self.result.labels, name) for name in ("query", "key"))
        title = "Attention, by layer and head"
        if len(named) == 1:
            title = f"Attention of head {next(iter(named))}"
        return [Maps(title, "weight", named, queries, keys, shares=True, causal=True)]

    def _rows(self, head: tuple[int, int], queries: Any, keys: Any) -> Table:
        labels, (layer, number) = column_of(self.result.labels), head
        return Table.of(
            layer=np.full(len(keys), layer),
            head=np.full(len(keys), number),
            query=queries,
            key=keys,
            query_token=labels[queries],
            key_token=labels[keys],
            weight=self.result.patterns[head][queries, keys],
        )

    def table(self) -> Table:
        queries, keys = np.tril_indices(len(self.result.labels))
        return Table.joined([self._rows(head, queries, keys) for head in self.result.patterns])

    def top(self, k: int) -> Table:
        """Most heads rest on position 0, whose weights would fill the list."""
        queries, keys = np.add(np.tril_indices(len(self.result.labels) - 1), 1)
        tables = []
        for head, cells in self.result.patterns.items():
            best = largest(cells[queries, keys], k)
            tables.append(self._rows(head, queries[best], keys[best]))
        return Table.joined(tables).largest("weight", k)


class SaliencyPresenter(Presenter[Saliency]):
    def about(self) -> About:
        return about_of(origin_of(self.result), with_prompts=False)

    def views(self) -> list[View]:
        found = self.result
        title = found.method.replace("_x_", " times ").replace("_", " ").capitalize()
        legend = f"norm of the gradient of the {found.metric}"
        if found.method != "gradient_norm":
            legend = f"part of the {found.metric}"
        note = f"The {found.metric} is {found.value:.3g}"
        if found.baseline_value is not None:
            note += f", and {found.baseline_value:.3g} at the baseline"
        line = Line("", Axis.of_prompt(found.labels), found.scores)
        return [Texts(title, legend, [line], f"{note}.")]

    def table(self) -> Table:
        found = self.result
        positions = range(len(found.tokens))
        return Table.of(position=positions, token=found.labels, id=found.tokens, score=found.scores)

    def top(self, k: int) -> Table:
        return self.table().largest("score", k)


class OwnValuesPresenter(Presenter[TokenValues]):
    def about(self) -> About:
        about = about_of(origin_of(self.result), with_prompts=False)
        own = {"Computed by": "your own code", "Replay": "run that code again"}
        return replace(about, facts=lambda: about.facts() | own)

    def views(self) -> list[View]:
        given, is_alone = self.result, len(self.result.labels) == 1
        lines = [
            Line("" if is_alone else f"prompt {number}", Axis.of_prompt(labels), values)
            for number, (labels, values) in enumerate(zip(given.labels, given.values, strict=True))
        ]
        return [Texts(given.name, given.name, lines)]

    def table(self) -> Table:
        tables = [
            Table.of(position=range(len(labels)), token=labels, value=values)
            for labels, values in zip(self.result.labels, self.result.values, strict=True)
        ]
        return Table.stacked("prompt", dict(enumerate(tables)))

    def top(self, k: int) -> Table:
        return self.table().largest("value", k)
