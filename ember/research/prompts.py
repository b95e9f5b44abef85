"""Reads the prompts that a job was given, and cuts them into groups."""

from collections.abc import Iterable, Iterator, Sequence

from ember import EmberError, Model
from ember.api.model import reader_of, require_model
from ember.api.prompts import Prompts
from ember.row_tokens import shared_length
from ember.text.encoded import Encoded

__all__ = ["Prompts", "reader_of", "require_model"]

_GROUP_ROWS = 256  # One pass's worth.
_GROUP_VALUES = 1 << 25  # Of the residual stream, in all layers. Captures are a few times that.


def token_lists(model: Model, prompts: Prompts | Encoded, name: str = "prompts") -> list[list[int]]:
    """The ids of one prompt or of a list of them. With a metric, use `metrics.answered`."""
    return [prompt.ids for prompt in reader_of(model).one_or_many(prompts, name)]


def groups(
    model: Model, prompts: Sequence[Sequence[int]], n_rows: int = _GROUP_ROWS, sharing: bool = True
) -> Iterator[range]:
    """Runs of prompts to compute together, with `n_rows` tokens or fewer that are not shared.

    With `sharing`, a prompt that starts as the one before it does costs only its own rest.
    """
    most_rows = max(n_rows, _GROUP_VALUES // (model.info.n_layers * model.info.hidden_size))
    first = n_own = n_all = 0
    for index, prompt in enumerate(prompts):
        shared = shared_length(prompts[index - 1], prompt) if sharing and index > first else 0
        if index == first + 1 and shared > n_rows // 2:
            n_own -= shared  # Counting a long shared start would fill the group by itself.
        if index > first and (n_own + len(prompt) - shared > n_rows or n_all > most_rows):
            yield range(first, index)
            first, n_own, n_all, shared = index, 0, 0, 0
        n_own, n_all = n_own + len(prompt) - shared, n_all + len(prompt)
    yield range(first, len(prompts))


def shown(model: Model, tokens: Iterable[int]) -> str:
    return reader_of(model).shown(tokens)


def require_one_length(model: Model, prompts: list[list[int]], why: str) -> None:
    for index, prompt in enumerate(prompts):
        if len(prompt) != len(prompts[0]):
            raise EmberError(
                f"{why}, so all prompts must have one length, but prompt 0 has {len(prompts[0])} "
                f"tokens and prompt {index} has {len(prompt)}: {shown(model, prompt)}"
            )
