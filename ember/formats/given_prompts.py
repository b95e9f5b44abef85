"""A prompt as a row or a flag gives it: text, token ids, or a conversation's messages."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ember.errors import EmberError, is_many

#: A list holds either ids or messages.
GivenPrompt = str | list[Any]

IDS = r"(?a)\s*\[?[\s,]*(\d{1,10}([\s,]+\d{1,10})*)[\s,]*\]?\s*"


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def in_chat(prompt: GivenPrompt, system: str | None) -> list[Any]:
    """Text becomes a user's message. Any `system` message goes first."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not is_conversation(prompt):
        raise EmberError("token ids are read as they are, so they cannot be put in a chat")
    if system is None:
        return prompt
    if str(prompt[0].get("role")).strip(" .:").lower() == "system":
        raise EmberError("the conversation has a system message already: give only one")
    return [{"role": "system", "content": system}, *prompt]


def parse_ids(text: str) -> list[int]:
    if not (found := re.fullmatch(IDS, text)):
        raise EmberError(f"expected token ids, such as 504,3575 or [504, 3575], not {text!r:.60}")
    return list(map(int, re.findall(r"\d+", found[1])))


def parse_messages(text: str) -> list[Any]:
    """A JSON list of messages, or an object that has one under `messages`."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EmberError(f"the messages are not JSON: {error}") from error
    messages = parsed.get("messages") if isinstance(parsed, dict) else parsed
    if not isinstance(messages, list) or not all_are(Mapping, messages):
        raise EmberError('expected messages such as [{"role": "user", "content": "Hello"}]')
    return messages


def all_are(kind: type, items: object) -> bool:
    listed = list(items) if is_many(items) else []
    return bool(listed) and all(isinstance(x, kind) and not isinstance(x, bool) for x in listed)


def is_table(given: object) -> bool:
    """A DataFrame, or a dict of columns. Looping over one gives the columns' names."""
    return isinstance(given, Mapping) or hasattr(given, "columns")


def require_plain_list(given: object, name: str) -> None:
    """Refuse a table or bytes. Looping over those works, but gives not what the user meant."""
    kind = type(given).__name__
    if is_table(given):
        raise EmberError(
            f"{name} cannot be a {kind}, whose items are its columns' names: give one column, "
            'such as table["prompt"]'
        )
    if isinstance(given, bytes | bytearray):
        raise EmberError(f"{name} cannot be {kind}: decode it to text")
