"""Checks chat messages, and gives their contents the form that a template reads.

A content is text, or a list of parts such as {"type": "text", "text": "Hi"}. Given the form that it
does not expect, a template prints Python's repr of it, or nothing, and raises no error.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ember.errors import EmberError
from ember.readings import is_first_reading

Message = Mapping[str, Any]
Messages = Sequence[Message]

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
# ShareGPT's, LangChain's and Gemini's names. A template that writes "model" reads "assistant".
_SYNONYMS = {"human": "user", "gpt": "assistant", "ai": "assistant", "model": "assistant"}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def new_mark() -> str:
    """Text that no message holds, and that a template's filters leave as it is."""
    return f"{int.from_bytes(os.urandom(12)):029}"


def role_of(message: Message) -> str:
    """A usual role, however it is capitalized or called. Any other is a name, and is kept."""
    role: str = message["role"]
    usual = role.strip().rstrip(".:").lower()
    usual = _SYNONYMS.get(usual, usual)
    return usual if usual in _USUAL_ROLES and not is_first_reading() else role


def _misspelt_as(role: str) -> str | None:
    """The usual role of which this is a slip. A name such as "user2" or "UserA" is none."""
    if role in _USUAL_ROLES or not role.isalpha() or is_first_reading():
        return None
    from difflib import SequenceMatcher

    typed = role.lower()
    for usual in ("system", "user", "assistant", "tool"):
        if typed.startswith(usual) and typed[len(usual) :] not in ("s", usual[-1]):
            continue
        if sorted(typed) == sorted(usual) or SequenceMatcher(None, typed, usual).ratio() > 0.8:
            return usual
    return None


def _content_of(message: Message) -> Any:
    """A reply that ended inside its thought has the answer None, which is an empty turn."""
    is_unanswered = message.get("content", "") is None and not message.get("tool_calls")
    return "" if is_unanswered and role_of(message) == "assistant" else message.get("content")


def check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise EmberError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise EmberError(f"message {i} must be a dict with a role")
        if meant := _misspelt_as(role_of(message)):
            raise EmberError(
                f"message {i} has the role {message['role']!r}: write {meant!r}, or give a role "
                "of your own a name that is less like it"
            )
        content = _content_of(message)
        is_result = role_of(message) in ("tool", "ipython") and content is not None
        if not (isinstance(content, str | list) or is_result or "tool_calls" in message):
            raise EmberError(f"message {i} has no text as its content")


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _text_of(part: object) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part
    return text if isinstance(text, str) else None


def whole_text(message: Message) -> str | None:
    """The content, if it is only text."""
    content = _content_of(message)
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = list(map(_text_of, content))
    return None if None in texts else "\n".join(filter(None, texts))


def reasoning_of(message: Message) -> Any:
    return next((message[key] for key in _REASONING_FIELDS if message.get(key) is not None), None)


def fitted_to(render: Callable[[Messages], str], messages: Messages) -> list[Message]:
    """The messages, with each content as text or as parts, whichever the template reads.

    That is found by trying the template, since it may treat each role in its own way.
    """

    @cache
    def reads(role: str, as_parts: bool) -> bool:
        mark = new_mark()
        tried = {"role": role, "content": [_part(mark)] if as_parts else mark}
        asked = {"role": "user", "content": [_part("?")] if as_parts else "?"}
        around = {"system": [tried, asked], "assistant": [asked, tried, asked]}
        try:
            text = render(around.get(role, [tried | {"role": "user"}]))
        except EmberError:
            return False
        return mark in text and f"'{mark}'" not in text and f'"text": "{mark}"' not in text

    def fitted(index: int, message: Message) -> Message:
        role, content = role_of(message), _content_of(message)
        message = {**message, "role": role}
        if isinstance(content, str):
            if not reads(role, as_parts=False) and reads(role, as_parts=True):
                content = [_part(content)]
        elif isinstance(content, list):
            texts = [text for part in content if (text := _text_of(part)) is not None]
            is_speech = role in ("system", "user", "assistant")
            # A tool's list of anything else is its result.
            if not is_speech and not (content and len(texts) == len(content) and _typed(content)):
                return message
            if len(texts) == len(content):
                wants_parts = (len(texts) > 1 and is_speech) or not reads(role, as_parts=False)
                if wants_parts and reads(role, as_parts=True):
                    content = list(map(_part, texts))
                else:
                    content = "\n".join(texts)  # llama.cpp joins the parts in the same way.
            elif not reads(role, as_parts=True):
                raise EmberError(
                    f"message {index} has a part that is not text, which this model's chat "
                    "template cannot read"
                )
        return {**message, "content": content}

    return [_as_transformers_gives(fitted(*each)) for each in enumerate(messages)]


def _typed(content: list[Any]) -> bool:
    return all(isinstance(part, Mapping) for part in content)


def _as_transformers_gives(message: Message) -> Message:
    """The message less its fields that are None, with its reasoning under both usual names."""
    given = {key: value for key, value in message.items() if value is not None}
    if (reasoning := reasoning_of(message)) is None:
        return given
    return {"thinking": reasoning, **given, "reasoning_content": reasoning}


def with_system_as_user(messages: Messages) -> list[Message]:
    """Put the system's text before the user's first, for a template that has no system role."""
    texts = [whole_text(each) or "" for each in messages if role_of(each) == "system"]
    first, *others = (each for each in messages if role_of(each) != "system")
    return [{**first, "content": "\n\n".join([*texts, whole_text(first) or ""])}, *others]


def with_ending(message: Message, ending: str) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": content + ending}
    if not (isinstance(content, list) and content and (text := _text_of(content[-1])) is not None):
        raise EmberError("the last message cannot be continued: it does not end in text")
    return {**message, "content": [*content[:-1], _part(text + ending)]}
