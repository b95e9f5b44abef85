"""Chat messages that hold images or audio."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ember.errors import EmberError
from ember.media.medium import IMAGE_SLOT, Medium
from ember.text.contents import Message, Messages, new_mark


def _medium_in(item: object) -> Medium | None:
    """An item is a medium, or as transformers has it, {"type": "image", "image": medium}."""
    if isinstance(item, Mapping) and (kind := item.get("type")) in ("image", "audio"):
        if not isinstance(item.get(kind), Medium):
            raise EmberError(f"a message's {kind} must be an ember.{kind.title()}")
        item = item[kind]
    return item if isinstance(item, Medium) else None


def set_media_aside(
    messages: Messages, template: str, expand: Callable[[Medium], list[int]]
) -> tuple[Messages, dict[str, list[list[int]]]]:
    """Replace the media in messages by marks, which a chat template can render.

    Returns the new messages, and for each mark the tokens that its occurrences stand for, in turn.
    A template that knows of images writes its own mark. Any other is given text that holds a mark.
    """
    inserts: dict[str, list[list[int]]] = defaultdict(list)
    own_mark = new_mark()

    def part(item: Any) -> Any:
        if (medium := _medium_in(item)) is None:
            return {"type": "text", "text": item} if isinstance(item, str) else item
        known = medium._tower == "vision" and IMAGE_SLOT in template
        inserts[IMAGE_SLOT if known else own_mark].append(expand(medium))
        return {"type": "image"} if known else {"type": "text", "text": own_mark}

    def rewritten(message: Message) -> Message:
        content = message.get("content")
        if not isinstance(content, list) or not any(map(_medium_in, content)):
            return message
        parts = list(map(part, content))
        if not all(isinstance(each, Mapping) for each in parts):
            raise EmberError("a message's content must list only text, images and audio")
        text = "".join(str(each.get("text", "")) for each in parts)
        return {**message, "content": parts if IMAGE_SLOT in template else text}

    return list(map(rewritten, messages)), inserts
