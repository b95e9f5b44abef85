"""Gives a chat template the replies of a thinking model, which hold a thought and its marks."""

import re

from ember.errors import EmberError
from ember.text.contents import Message, whole_text
from ember.text.thoughts import Style


def as_past_reply(style: Style, message: Message, is_last: bool) -> Message:
    """An assistant's message in a form from which the template keeps or drops the thought."""
    if (text := whole_text(message)) is None or not has_marks(style, text):
        return message
    found = style.split(text)
    thought, answer = found.of(text)
    is_a_call = " to=" in text or "<|content_invoke_tool" in text
    if style.answers and not (found.answer or found.is_thinking) and is_a_call:
        raise EmberError('a reply that calls a tool must give the call under "tool_calls"')
    # Templates read a thought between its two tags, and some keep it there. Those that write the
    # opening tag themselves expect earlier replies without their thoughts.
    is_opened = re.match(rf"\s*{style.opening}", text)
    if style.answers or not (is_opened or is_last):
        return {"reasoning_content": thought, **message, "content": answer or ""}
    whole = text if is_opened else style.opens + text
    return {**message, "content": whole + style.closes if found.is_thinking else whole}


def has_marks(style: Style, text: str) -> bool:
    return style.split(text).answer != slice(0, None)


def begun_reply(style: Style, new_turn: str, text: str, thought: object) -> tuple[str, str]:
    """A prompt that opens the assistant's turn, fitted to a reply with a thought, and that reply.

    The thought is marked in `text`, or else it is `thought`.
    """
    if style.is_headed and not (new_turn.endswith(style.between) or text.startswith(style.between)):
        new_turn += style.between
    begun = style.begun_in(new_turn)
    if not re.fullmatch(rf"{style.opening}\s*({re.escape(style.closes)}\s*)?", begun):
        begun = ""  # That opening mark is an earlier turn's.
    if not has_marks(style, text):
        text = f"{thought}{text and style.ending}{text}"
    elif style.marks[0] in text or not style.split(text).thoughts:
        return new_turn.removesuffix(begun), text
    is_open = begun and style.closes not in begun
    return new_turn if is_open else new_turn.removesuffix(begun) + style.opens, text
