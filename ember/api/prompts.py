"""The forms that a prompt may have, and the checks of it that need no tokenizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, TooLong, check_ids, is_many
from ember.experiments.where import Positions as Positions
from ember.formats.given_prompts import is_conversation, require_plain_list
from ember.media.medium import Medium, tower_of
from ember.plan.plan import ModelInfo, context_advice
from ember.plan.values import Floats
from ember.row_tokens import GivenRows, RowToken
from ember.text.contents import Messages

Prompt = str | Iterable[int] | Messages | Sequence[str | int | Iterable[int] | Medium | Floats]
"""Text, token ids, a conversation's messages, or a list of chunks.

A chunk is text, ids, an image, a clip or an array of embedding rows.
"""
Prompts = Prompt | Iterable[Prompt]
Answer = str | int | Iterable[int]


def is_id(item: object) -> bool:
    return isinstance(item, SupportsIndex) and not getattr(item, "ndim", 0)


def check_prompt(ids: object, info: ModelInfo, used: int, n_ctx: int) -> list[int]:
    """The ids as a list, checked against the vocabulary and the room left after `used` tokens."""
    return fitting(check_ids(ids, info.vocab_size), info, used, n_ctx)


def fitting(
    tokens: list[int], info: ModelInfo, used: int = 0, n_ctx: int | None = None
) -> list[int]:
    n_ctx = n_ctx or info.context_length
    if not tokens:
        raise EmberError("the prompt is empty: there must be at least one token")
    if used + len(tokens) > n_ctx:
        held = f" after the {used} that it holds" if used else ""
        advice = context_advice(info, n_ctx)
        raise TooLong(f"{len(tokens)} tokens do not fit the context of {n_ctx}{held}{advice}")
    return tokens


def row_tokens(rows: NDArray[Any], info: ModelInfo) -> list[int]:
    """Tokens that stand for one embedding row, [hidden], or for several. Their id is 0."""
    if rows.ndim not in (1, 2) or rows.shape[-1] != info.hidden_size:
        raise EmberError(
            f"embedding rows must have width {info.hidden_size}, not shape {rows.shape}"
        )
    source = GivenRows(np.array(rows, np.float32, ndmin=2))
    return [RowToken(0, source, index) for index in range(len(source.values))]


def as_batch(prompts: Iterable[Any], name: str = "prompt") -> list[Any]:
    if is_conversation(prompts) or (not is_many(prompts) and not isinstance(prompts, bytes)):
        raise EmberError(f"a batch is a list of {name}s, not one {name}")
    require_plain_list(prompts, "a batch")
    return list(prompts)


def kind_of(chunk: object) -> str:
    if isinstance(chunk, Medium):
        return "image" if tower_of(chunk) == "vision" else "audio"
    if isinstance(chunk, np.ndarray) and chunk.dtype.kind == "f":
        return "rows"
    return "text" if isinstance(chunk, str) else "ids"


def has_chunks(prompt: object) -> bool:
    kinds = (str, Medium, list, tuple, range, np.ndarray)
    return isinstance(prompt, list | tuple) and any(isinstance(item, kinds) for item in prompt)


def is_one_prompt(items: Sequence[object]) -> bool:
    """Whether some item could not be a prompt by itself, so that the list is no batch."""
    return any(
        is_id(item) or isinstance(item, Mapping) or kind_of(item) not in ("text", "ids")
        for item in items
    )


def refuse_a_batch(prompt: object) -> None:
    if not isinstance(prompt, list | tuple) or len(prompt) < 2 or is_one_prompt(prompt):
        return
    if len(set(map(kind_of, prompt))) == 1:
        raise EmberError(
            f"these {len(prompt)} items could be {len(prompt)} prompts, or the chunks of one. For "
            "several prompts, use a batch or a loop. For one, join them, or give "
            "model.encode_batch([items])[0]"
        )
