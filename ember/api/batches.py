"""The list that a batch returns, which can be saved."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from ember import display
from ember.api.results import N_GUESSES, Capturing, Completion, Run, Score, restore_media
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.records.fields import Axes, stored
from ember.records.origin import Origin
from ember.records.result import Savable, origin_of, with_origin
from ember.text.probabilities import Softmax

Item = TypeVar("Item", Run, Completion, Score)

_MOST_SHOWN = 3
_N_LAST_GUESSES = 20  # So many likeliest tokens after a run's end have their text saved, for `top`.


class Items(Savable):
    """A list or a dict of results, in the order of its origin's prompts or strengths.

    In the replay of a sample, the items that were not drawn are None.
    """

    #: What tells the items apart, such as "prompt".
    _key: ClassVar[str]

    @classmethod
    def _of(cls, items: list[Any], origin: Origin) -> Self:
        raise NotImplementedError

    def _items(self) -> Sequence[Any]:
        raise NotImplementedError

    def _by_key(self) -> Mapping[Any, Any]:
        raise NotImplementedError

    def _title(self) -> str:
        raise NotImplementedError

    def _take(self, origin: Origin) -> None:
        """Take the batch's origin, and give each item one that knows its prompt and its place."""
        super()._take(origin)
        for place, item in enumerate(self._items()):
            if item is not None:
                with_origin(item, origin.of_item(place))

    def _places(self) -> list[int | None]:
        """The number of each item's prompt. None if the item is not from this batch."""
        batch, origins = origin_of(self), map(origin_of, self._items())
        return [
            o.place if batch and o and o.spellings is batch.spellings else None for o in origins
        ]

    def _require_whole(self) -> None:
        if self._places() != list(range(self.origin.n_items)):
            raise EmberError(
                "items have been added, removed or moved since this batch was run, so it no longer "
                "fits its prompts. Save it first, or change a copy"
            )

    def _values(self) -> Json:
        return {"items": list(map(stored, self._items()))}

    def _marked(self) -> Iterable[tuple[str, Axes, Any]]:
        return [("items", Axes("item"), self._items())]

    def _shown_ids(self) -> Iterable[int]:
        for item in self._items():
            if isinstance(item, Run):
                for number, row in enumerate(item.logits, 1):
                    count = _N_LAST_GUESSES if number == len(item.logits) else N_GUESSES
                    yield from np.argsort(-row, kind="stable")[:count].tolist()
            elif isinstance(item, Completion):
                yield from item.tokens
                yield from (token for top in item.top_logprobs or () for token, _ in top)

    def _compared(self, saved: Self) -> display.Labelled:
        items = self._items()
        if items and isinstance(items[0], Completion):
            raise EmberError(
                f"a {self.origin.job} holds texts, which have no correlation. A plain replay on "
                "the other model shows where they part"
            )
        if items and isinstance(items[0], Score):
            each: list[display.Labelled] = [score._compared(score) for score in items]
            tokens = ((number, own.axes[0]) for number, own in enumerate(each))
            names = [
                f"prompt {n}, {axis.place(at)}" for n, axis in tokens for at in range(len(axis))
            ]
            values = np.concatenate([own.values for own in each])
            return replace(each[0], values=values, axes=[display.Axis("", names)])
        if not (items and len(items[0].logits)):
            raise EmberError(
                "a batch is compared by its last logits, and this one has none. research.compare "
                "(ember compare) compares two models layer by layer"
            )
        cells = Softmax(run.logits[-1] for run in items).probabilities()
        axes = list(map(display.Axis.numbered, ("prompt", "token"), map(range, cells.shape)))
        return display.Labelled(cells, axes, legend="probability of the next token", signed=False)

    def _shown(self) -> Mapping[Any, Capturing]:
        """The items by key, checked to be of one kind, since a user may add anything to a list."""
        kinds = set(map(type, self._items()))
        if len(kinds) > 1 or not all(issubclass(kind, Capturing) for kind in kinds):
            names = ", ".join(sorted(kind.__name__ for kind in kinds))
            raise EmberError(f"a batch must hold results of one kind, and this holds {names}")
        return self._by_key()

    def _views(self) -> list[display.View]:
        items = self._shown()
        summaries = {key: item._summary() for key, item in items.items()}
        names = list(next(iter(summaries.values()), ()))
        rows = ([key, *summary.values()] for key, summary in summaries.items())
        table = display.Table.of_rows([self._key, *names], rows)
        texts = {key: text for key, item in items.items() if (text := item._text())}
        if not texts or len(texts) < len(items):
            return [table.titled(self._title())]
        lines = [text.lines[0]._replace(name=f"{self._key} {key}") for key, text in texts.items()]
        return [replace(next(iter(texts.values())), title=self._title(), lines=lines), table]

    def _tables(self, mean: bool) -> Iterable[display.Table]:
        each = self._shown().items()
        return (part.under(self._key, key) for key, item in each for part in item._tables(mean))

    def _top(self, k: int) -> display.Table:
        each = self._shown().items()
        return display.Table.joined(item._top(k).under(self._key, key) for key, item in each)


class ResultList(list[Item], Items):
    """What `run_batch`, `complete_batch` and `score_batch` return: a list that also has `save`.

    Item i is the `Run`, `Completion` or `Score` of prompt i. A slice or a copy is a plain list.
    """

    _key = "prompt"

    def __repr__(self) -> str:
        more = f", ... and {len(self) - _MOST_SHOWN:,} more" if len(self) > _MOST_SHOWN else ""
        return f"[{', '.join(map(repr, self[:_MOST_SHOWN]))}{more}]"

    @classmethod
    def _of(cls, items: list[Any], origin: Origin) -> Self:
        return cls(items)

    def _items(self) -> Sequence[Item]:
        return self

    def _by_key(self) -> Mapping[int | None, Item]:
        """Items keep their prompts' numbers in a sorted or cut list, but not in a mixture."""
        found = dict(zip(self._places(), self, strict=True))
        return found if None not in found and len(found) == len(self) else dict(enumerate(self))

    def _title(self) -> str:
        return f"{type(self[0]).__name__}s of a batch" if self else "An empty batch"

    def _about(self) -> display.About:
        if None in self._places():  # The batch's own prompts and file would be taken for theirs.
            return display.About("These are results of several calls.")
        return self._source(averaged=False, prompts=False)


def result_list(items: Iterable[Item], origin: Origin) -> ResultList[Item]:
    return with_origin(ResultList(items), origin)


def loaded_items(kind: type[Items], items: list[Any], origin: Origin) -> Items:
    """The batch of the items that a file held."""
    batch = with_origin(kind._of(items, origin), origin)
    for item in items:
        ids = item.prompt_tokens if isinstance(item, Completion) else item.tokens
        restore_media(ids, item.origin.main_prompts[0])
    return batch
