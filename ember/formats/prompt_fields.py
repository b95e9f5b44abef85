"""Finds the prompt among the fields of a row, and refuses one that has two readings."""

import re
from collections.abc import Iterator, Mapping
from numbers import Integral

from ember.errors import EmberError, is_many
from ember.formats.delimited import PROMPT_FIELDS
from ember.formats.given_prompts import IDS, GivenPrompt, all_are, parse_ids, parse_messages
from ember.formats.rows import Row
from ember.readings import is_first_reading

_WRITTEN_IDS = re.compile(r"\[\s*\d+(\s*,\s*\d+|\s+\d+)+\s*\]$")
_WRITTEN_MESSAGES = re.compile(
    r"""(\{\s*["']messages["']\s*:\s*)?\[\s*\{\s*["'](role|content)["']"""
)
# A space before a lone word chooses its token. An indent or a last line end may be meant as well.
_MAY_BE_MEANT = re.compile(r"\A(\s\s|\t| \S+\s*\Z)|\n\s*\Z")


def _is_a_list_prompt(value: object) -> bool:
    return not isinstance(value, set) and (all_are(Integral, value) or all_are(Mapping, value))


def prompt_field(row: Row, name: str) -> str:
    """`name`, or in a row without a `prompt` the field that stands for it."""
    if name != "prompt":
        return name
    first, *others = [each for each in PROMPT_FIELDS if row.get(each) is not None] or [name]
    for other in others:
        if _could_be_a_prompt(row.get(other)) and not is_first_reading():
            raise row.error(
                f"the row has both {first!r} and {other!r}, and either could be its prompt: "
                "delete or rename the one that is not"
            )
    return first


def _could_be_a_prompt(value: object) -> bool:
    """A single number under `tokens` is a count."""
    if isinstance(value, str):
        has_ids = re.fullmatch(IDS, value) and not value.isdecimal()
        return bool(has_ids or _WRITTEN_MESSAGES.match(value))
    return _is_a_list_prompt(value)


def prompt_in(row: Row, name: str, text_is_ids: bool = False) -> GivenPrompt:
    """A table has only text, so `tokens` and `messages` that stand for a prompt are parsed."""
    field = prompt_field(row, name)
    if is_many(value := row.get(field)):
        if isinstance(value, Iterator):
            value = list(value)
        if not _is_a_list_prompt(value):
            raise row.error(
                f"the field {field!r} must be text or a number, or a list of token ids or of "
                f"messages, not {value!r:.60}"
            )
        return list(value)
    text = row.text(field)
    try:
        if field != name and field == "messages":
            return parse_messages(text)
        if field != name and text.isdecimal() and not (text_is_ids or is_first_reading()):
            raise EmberError(f"{text} may be a count. For an id write [{text}], or give a prompt")
        if field != name or text_is_ids:
            return parse_ids(text)
    except EmberError as error:
        raise row.error(f"{field}: {error}") from error
    if not is_first_reading():
        _require_one_reading(row, field, text)
    return text


def _require_one_reading(row: Row, field: str, text: str) -> None:
    if _WRITTEN_MESSAGES.match(text):
        raise row.error(
            f"the field {field!r} is text that spells messages. Give them as a list, in Python or "
            "JSON Lines, or in a column named messages. To read that text itself, give its ids"
        )
    if row.source != "value" and _WRITTEN_IDS.match(text):
        raise row.error(
            f"the field {field!r} may be token ids or text. Give it as a list or a string, in "
            "Python or JSON Lines, or put ids in a column named tokens"
        )
    require_plain_spaces(row, str(row.as_written(field)), text)


def require_plain_spaces(row: Row, written: str, text: str) -> None:
    """`text` is a prompt that was `written` in cells or a line, less the spaces around cells."""
    if row.source not in ("typed", "line"):
        return
    if written != text and (_MAY_BE_MEANT.search(written) or written.split() != text.split()):
        problem = f"a space or line end in {written!r:.200} may be stray or meant. Delete it"
    elif "\xa0" in text and " " not in text:  # Pasting can do that, and no editor shows it.
        problem = f"every space in {text!r:.200} is a no-break space. Type plain ones"
    else:
        return
    raise row.error(f"{problem}, or use JSON Lines, whose text is exact")
