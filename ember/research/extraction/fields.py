"""A sample's other fields, such as its label, as JSON can hold them."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ember.formats.delimited import PROMPT_FIELDS, field_key
from ember.formats.json_files import Json
from ember.formats.output import whole_file
from ember.formats.prompt_fields import prompt_field
from ember.formats.rows import Row, is_empty
from ember.research.extraction.settings import Settings
from ember.text.encoded import Encoded
from ember.text.words import is_unspaced

#: This file does not help to identify a job, since no field in it can change an array.
FIELDS_FILE = "fields.jsonl"
FIELDS_VERSION = 1

# A label such as "A" or 12 gives nothing away, though many prompts have it.
_TELLING = re.compile(r"[^\W\d_]{2,}|\d{4,}|[^\W\x00-\x7f]")
# A hash or a UUID has words such as "be", and numbers, only by chance.
_HASH = re.compile(r"\b(?=[\d-]*[a-f])(?=[a-f-]*\d)[\da-f-]{16,}\b", re.IGNORECASE)


def as_json(value: object) -> object:
    """A value as JSON: text for a date or a path, and None if it is missing or has no text."""
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, str | int | None):
        return value
    if is_empty(value):
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=str)
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return str(value) if has_text else None


def other_fields(row: Row, settings: Settings) -> Json:
    if settings.keep_fields is not None:
        return {name: as_json(row.get(name)) for name in settings.keep_fields}
    left_out = [settings.sample_id_field]
    if settings.prompt_hashes_only:
        left_out += [*PROMPT_FIELDS, *settings.template_fields]
        left_out += [settings.word_field] if settings.by_word else []
        left_out += [name.partition(".")[0] for name in settings.template_fields]
    elif settings.only_field:
        left_out.append(prompt_field(row, settings.only_field))
    keys = {"", *map(field_key, left_out)}
    names = (str(name) for name in row.names if field_key(name) not in keys)
    return {name: as_json(row.get(name)) for name in names}


def _words(text: str) -> set[str]:
    found = _TELLING.findall(text.casefold())
    return {part for word in found for part in (word if is_unspaced(word) else [word])}


def _text_in(value: object) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return " ".join(map(_text_in, value))
    return "" if isinstance(value, bool | None) else str(value)


def spelling(fields: Json, read: Encoded) -> set[str]:
    """The fields that have a word of the prompt, or its ids. A chat's template does not count."""
    own = read.text
    if read.chat is not None:
        own = _text_in(as_json([message.get("content") for message in read.chat.messages]))
    words, ids = _words(own), set(map(str, read.ids[read.n_added :]))

    def spells(text: str) -> bool:
        text = _HASH.sub(lambda found: found[0] if found[0] in own else "", text)
        has_ids = len(ids.intersection(re.findall(r"\d+", text))) >= min(len(ids), 2)
        return has_ids or text.strip() == own.strip() or not words.isdisjoint(_words(text))

    return {name for name, value in fields.items() if spells(_text_in(value))}


def drop_fields(path: Path, names: set[str]) -> None:
    """Drop fields from every row, since one that only some rows lack would look empty there."""
    with whole_file(path) as draft, path.open() as rows, draft.open("w", newline="\n") as kept:
        for row in map(json.loads, rows):
            row["fields"] = {key: value for key, value in row["fields"].items() if key not in names}
            print(json.dumps(row), file=kept)
