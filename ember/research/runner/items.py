"""The items that a job is made of, and the one rule by which they are cut into batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ember import Model
from ember.backends.capacity import memory_budget, surely_fits
from ember.experiments import Job
from ember.row_tokens import shared_length

PASS_ROWS = 256
#: The rows of a backward pass, all of whose layers' values are held at once.
GRADIENT_ROWS = 120


class Item(NamedTuple):
    """The least work that a job does at a time. Its value must not depend on its batch.

    Attributes:
        number: That of its prompt, as the experiment counts them.
        tokens: The prompt's ids.
        n_bytes: The captures, logits, gradients and cache that computing it holds.
        data: Anything else that computing it needs.
        kind: Only items of one kind share a batch.
        steps: How far it advances the progress bar.
        is_counted: False if it repeats an earlier item's run, whose edits have been counted.
    """

    number: int
    tokens: list[int]
    n_bytes: int = 0
    data: Any = None
    kind: Any = None
    steps: int = 1
    is_counted: bool = True


class Work(NamedTuple):
    """A batch of items where it is computed, which may be on a worker.

    Attributes:
        experiment: The job's experiment, for a call with these items' prompts in this order.
        prepared: What the job's `prepare` made of the items.
        advance: Moves the progress bar by some steps, before the batch has ended.
    """

    model: Model
    items: list[Item]
    experiment: Job.Part
    prepared: Any
    advance: Callable[[int], object]

    @property
    def prompts(self) -> list[list[int]]:
        return [item.tokens for item in self.items]

    @property
    def data(self) -> list[Any]:
        return [item.data for item in self.items]


def site_bytes(model: Model, names: Iterable[str]) -> Callable[[int], int]:
    """The bytes that these sites' values take, as a function of a prompt's length."""
    shapes = [model.site_shape(site) for site in model.expand_sites(names) if not site.encoder]
    by_row, by_key = (
        sum(math.prod(filter(None, shape)) for shape in shapes if (None in shape) == has_keys)
        for has_keys in (False, True)
    )
    return lambda n_tokens: 4 * n_tokens * (by_row + n_tokens * by_key)


def cache_bytes(model: Model) -> Callable[[int], int]:
    """About what the keys and values of so many tokens take, with a key for each query head."""
    return lambda n_tokens: 4 * n_tokens * model.info.n_layers * model.info.hidden_size


def batches(
    items: Iterable[Item], rows: int = PASS_ROWS, sharing: bool = True
) -> Iterator[list[Item]]:
    """Consecutive items of one kind, within the memory budget and with at most `rows` tokens.

    With `sharing`, the tokens with which an item starts as the one before it does are not counted.
    An item that exceeds a limit by itself is a batch of its own.
    """
    batch, n_rows, n_bytes = list[Item](), 0, 0
    for item in items:
        shared = shared_length(batch[-1].tokens, item.tokens) if sharing and batch else 0
        if len(batch) == 1 and shared > rows // 2:
            n_rows -= shared  # Counting a long shared start would fill the batch by itself.
        n_rows, n_bytes = n_rows + len(item.tokens) - shared, n_bytes + item.n_bytes
        is_full = n_rows > rows or (not surely_fits(n_bytes) and n_bytes > memory_budget())
        if batch and (is_full or item.kind != batch[0].kind):
            yield batch
            batch, n_rows, n_bytes = [], len(item.tokens), item.n_bytes
        batch.append(item)
    if batch:
        yield batch
