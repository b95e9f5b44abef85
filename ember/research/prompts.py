"""Reads the prompts that a job was given."""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from ember.errors import EmberError
from ember.media.medium import Medium
from ember.api.model import Model
from ember.api.prompts import Prompt, is_id, require_plain_list
from ember.runtime.batch import PASS_ROWS

Prompts = Prompt | Iterable[Prompt]


def token_lists(model: Model, prompts: Prompts, name: str = "prompts") -> list[list[int]]:
    """One prompt, as text, ids or chunks with media, or several."""
    require_plain_list(prompts, name)
    each = list(prompts) if isinstance(prompts, Iterable) else []
    if isinstance(prompts, str):
        each = [prompts]
    elif not each:
        raise EmberError(f"{name} must hold at least one prompt")
    elif any(is_id(item) or isinstance(item, Medium) for item in each):
        each = [cast("list[int]", each)]
    lists = []
    for index, prompt in enumerate(each):
        try:
            lists.append(model._parts.reader.read_one_of_many(cast("Prompt", prompt)).ids)
        except EmberError as error:
            raise EmberError(f"{name}[{index}]: {error}") from error
    return lists


def groups(prompts: Sequence[Sequence[int]], n_rows: int = PASS_ROWS) -> Iterator[range]:
    """Runs of prompts with at most `n_rows` tokens, or single prompts that are longer."""
    first, held = 0, 0
    for index, prompt in enumerate(prompts):
        if held and held + len(prompt) > n_rows:
            yield range(first, index)
            first, held = index, 0
        held += len(prompt)
    yield range(first, len(prompts))


def shown(model: Model, tokens: Iterable[int]) -> str:
    return " ".join(map(repr, model.tokenizer._labels(tokens)))


def require_one_length(model: Model, prompts: list[list[int]], why: str) -> None:
    for index, prompt in enumerate(prompts):
        if len(prompt) != len(prompts[0]):
            raise EmberError(
                f"{why}, so all prompts must have one length, but prompt 0 has {len(prompts[0])} "
                f"tokens and prompt {index} has {len(prompt)}: {shown(model, prompt)}"
            )
