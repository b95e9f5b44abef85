"""Prompts that are lists of chunks, and chat messages that hold media."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from ember.errors import EmberError, check_ids
from ember.media.medium import Medium
from ember.media.projector import IMAGE_SLOT
from ember.plan.ops import ModelInfo
from ember.runtime.batch import row_tokens
from ember.text.chat import Messages
from ember.text.tokenizer import Tokenizer

Expand = Callable[[Medium], list[int]]


def is_id(item: object) -> bool:
    return isinstance(item, SupportsIndex) and not getattr(item, "ndim", 0)


def has_chunks(prompt: object) -> bool:
    kinds = (str, Medium, list, tuple, range, np.ndarray)
    return isinstance(prompt, list | tuple) and any(isinstance(item, kinds) for item in prompt)


def chunk_tokens(
    chunks: Sequence[object], info: ModelInfo, tokenizer: Callable[[], Tokenizer], expand: Expand
) -> list[list[int]]:
    """Each chunk's own tokens. Text chunks are tokenized one by one."""
    each = []
    for chunk in chunks:
        if isinstance(chunk, str):
            each.append(tokenizer().encode(chunk, special=True))
        elif isinstance(chunk, Medium):
            each.append(expand(chunk))
        elif isinstance(chunk, np.ndarray) and chunk.dtype.kind == "f":
            each.append(row_tokens(chunk, info))
        else:
            each.append(check_ids([chunk] if is_id(chunk) else chunk, info.vocab_size))
    return each


def _medium_in(item: object) -> Medium | None:
    """An item is a medium, or as transformers has it, {"type": "image", "image": medium}."""
    if isinstance(item, Mapping) and (kind := item.get("type")) in ("image", "audio"):
        if not isinstance(item.get(kind), Medium):
            raise EmberError(f"a message's {kind} must be an ember.{kind.title()}")
        item = item[kind]
    return item if isinstance(item, Medium) else None


def set_media_aside(
    messages: Messages, template: str, expand: Expand
) -> tuple[Messages, dict[str, list[list[int]]]]:
    """Messages for the template, and the tokens that each mark in its output stands for, in turn.

    A template that knows of images writes its own mark. Any other is given plain text with one.
    """
    inserts: dict[str, list[list[int]]] = defaultdict(list)
    own_mark = f"{secrets.randbits(96):029}"

    def part(item: Any) -> Any:
        if (medium := _medium_in(item)) is None:
            return {"type": "text", "text": item} if isinstance(item, str) else item
        known = medium._tower == "vision" and IMAGE_SLOT in template
        inserts[IMAGE_SLOT if known else own_mark].append(expand(medium))
        return {"type": "image"} if known else {"type": "text", "text": own_mark}

    def rewritten(message: Any) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list) or not any(map(_medium_in, content)):
            return message
        parts = list(map(part, content))
        if not all(isinstance(each, Mapping) for each in parts):
            raise EmberError("a message's content must list only text, images and audio")
        text = "".join(str(each.get("text", "")) for each in parts)
        return {**message, "content": parts if IMAGE_SLOT in template else text}

    return (
        list(map(rewritten, messages)) if isinstance(messages, list | tuple) else messages
    ), inserts
