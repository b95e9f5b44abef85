"""The list that a batch returns, which can be saved."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from ember.api.results import Completion, Run, Score, ShownResult
from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.records.origin import Origin, Savable, origin_of, public_fields, with_origin
from ember.text.sampling import SamplerChain, describe_chain

Item = TypeVar("Item", Run, Completion, Score)

_MOST_SHOWN = 3
# How many of a run's likeliest next tokens have their text saved, so that they can be shown.
N_GUESSES = 5  # After each position, as a table lists them.
_N_LAST_GUESSES = 20  # After the last one, for `top`.


class SavableItems(Savable):
    """A list or a dict of results, in the order of its origin's prompts or strengths."""

    def _items(self) -> Sequence[Run | Completion | Score]:
        raise NotImplementedError

    def _values(self) -> Json:
        places = [place_in(self.origin, item) for item in self._items()]
        if places != list(range(self.origin.n_items)):
            raise EmberError(
                "items have been added, removed or moved since this batch was run, so it no longer "
                "fits its prompts. Save it first, or change a copy"
            )
        return {"items": list(map(item_values, self._items()))}

    def _shown_ids(self) -> Iterable[int]:
        for item in self._items():
            if isinstance(item, Run):
                for number, row in enumerate(item.logits, 1):
                    count = _N_LAST_GUESSES if number == len(item.logits) else N_GUESSES
                    yield from np.argsort(-row, kind="stable")[:count].tolist()
            elif isinstance(item, Completion):
                yield from item.tokens
                yield from (token for top in item.top_logprobs or () for token, _ in top)


class ResultList(list[Item], SavableItems, ShownResult):
    """What `run_batch`, `complete_batch` and `score_batch` return: a list that also has `save`.

    Item i is the `Run`, `Completion` or `Score` of prompt i. A slice or a copy is a plain list.
    """

    def __repr__(self) -> str:
        more = f", ... and {len(self) - _MOST_SHOWN:,} more" if len(self) > _MOST_SHOWN else ""
        return f"[{', '.join(map(repr, self[:_MOST_SHOWN]))}{more}]"

    def _items(self) -> Sequence[Item]:
        return self


def place_in(batch: Origin, item: object) -> int | None:
    """The number of the item's prompt. None if it is not from this batch."""
    origin = origin_of(item)
    return origin.place if origin and origin.spellings is batch.spellings else None


def item_values(item: Run | Completion | Score) -> Json:
    values = public_fields(item)
    values.pop("manifest", None)  # Only a single run can have one.
    if isinstance(item, Run):
        values["chunks"] = [[chunk.start, chunk.stop] for chunk in item.chunks]
    return values


def mark_items(items: Iterable[Item], origin: Origin) -> list[Item]:
    """Give each item its own origin, which knows its prompt and its place in the batch."""
    return [with_origin(item, origin.of_item(place)) for place, item in enumerate(items)]


def result_list(items: Iterable[Item], origin: Origin) -> ResultList[Item]:
    return with_origin(ResultList(mark_items(items, origin)), origin)


def describe_sampling(sampler: SamplerChain | None, done: Iterable[Completion]) -> Json:
    """A chain without a seed draws one for each prompt, so those that were used are recorded."""
    steps = None if sampler is None else describe_chain(sampler)
    return {"sampler": steps, "seeds": [each.seed for each in done]}
