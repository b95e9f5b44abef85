"""Reads the prompts that a job was given, and cuts them into groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from ember import Audio, EmberError, Image, Model, Prompt
from ember.errors import is_many, require_instance
from ember.formats.records import require_plain_list

Prompts = Prompt | Iterable[Prompt]

_GROUP_ROWS = 256  # One pass's worth.
_GROUP_VALUES = 1 << 25  # Of the residual stream, in all layers. Captures are a few times that.


def require_model(model: object) -> None:
    require_instance("model", model, Model, "a model that ember.load has opened")


def token_lists(model: Model, prompts: Prompts, name: str = "prompts") -> list[list[int]]:
    """One prompt, as text, ids, a conversation or chunks with media, or a list of prompts."""
    require_model(model)
    require_plain_list(prompts, name)
    each: list[Any] = list(prompts) if is_many(prompts) else []
    if isinstance(prompts, str):
        each = [prompts]
    elif not each:
        raise EmberError(f"{name} must hold at least one prompt")
    elif any(isinstance(item, Integral | Mapping | Image | Audio) for item in each):
        each = [each]
    lists = []
    for index, prompt in enumerate(each):
        try:
            lists += model.encode_batch([prompt])
        except EmberError as error:
            raise EmberError(f"{name}[{index}]: {error}") from error
    return lists


def groups(
    model: Model, prompts: Sequence[Sequence[int]], n_rows: int = _GROUP_ROWS, sharing: bool = True
) -> Iterator[range]:
    """Runs of prompts to compute together, with `n_rows` tokens or fewer that are not shared.

    With `sharing`, a prompt that starts as the one before it does costs only its own rest.
    """
    most_rows = max(n_rows, _GROUP_VALUES // (model.info.n_layers * model.info.hidden_size))
    first = n_own = n_all = 0
    for index, prompt in enumerate(prompts):
        shared = common_length(prompts[index - 1], prompt) if sharing and index > first else 0
        if index == first + 1 and shared > n_rows // 2:
            n_own -= shared  # Counting a long shared start would fill the group by itself.
        if index > first and (n_own + len(prompt) - shared > n_rows or n_all > most_rows):
            yield range(first, index)
            first, n_own, n_all, shared = index, 0, 0, 0
        n_own, n_all = n_own + len(prompt) - shared, n_all + len(prompt)
    yield range(first, len(prompts))


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def shown(model: Model, tokens: Iterable[int]) -> str:
    return " ".join(map(repr, model.tokenizer.labels(tokens)))


def require_one_length(model: Model, prompts: list[list[int]], why: str) -> None:
    for index, prompt in enumerate(prompts):
        if len(prompt) != len(prompts[0]):
            raise EmberError(
                f"{why}, so all prompts must have one length, but prompt 0 has {len(prompts[0])} "
                f"tokens and prompt {index} has {len(prompt)}: {shown(model, prompt)}"
            )


def require_pair(model: Model, clean: list[int], corrupt: list[int]) -> None:
    if len(clean) != len(corrupt):
        raise EmberError(
            f"the clean prompt has {len(clean)} tokens, {shown(model, clean)}, but the corrupt "
            f"one has {len(corrupt)}, {shown(model, corrupt)}"
        )


def token_pairs(
    model: Model, clean: Prompts, corrupt: Prompts
) -> tuple[list[list[int]], list[list[int]]]:
    good, bad = token_lists(model, clean, "clean"), token_lists(model, corrupt, "corrupt")
    if len(good) != len(bad):
        raise EmberError(f"there are {len(good)} clean prompts, but {len(bad)} corrupt ones")
    for index, pair in enumerate(zip(good, bad, strict=True)):
        try:
            require_pair(model, *pair)
        except EmberError as error:
            raise EmberError(f"pair {index}: {error}") from None
    return good, bad
