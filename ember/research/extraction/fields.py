"""A sample's other fields, such as its label, as JSON can hold them."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from ember.formats.delimited import PROMPT_FIELDS, field_key
from ember.formats.json_files import Json
from ember.formats.prompt_fields import prompt_field
from ember.formats.records import Record, is_empty
from ember.research.extraction.settings import Settings
from ember.research.extraction.words import whole_words

#: Not among the files that identify a job: no field here can change an array.
FIELDS_FILE = "fields.jsonl"
FIELDS_VERSION = 1


def as_json(value: object) -> object:
    """A date or a path becomes its text. What is missing, or has no text of its own, is None."""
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


def other_fields(record: Record, settings: Settings) -> Json:
    if settings.keep_fields is not None:
        return {name: as_json(record.get(name)) for name in settings.keep_fields}
    left_out = [settings.sample_id_field]
    if settings.prompt_hashes_only:
        left_out += [*PROMPT_FIELDS, *settings.template_fields]
        left_out += [name.partition(".")[0] for name in settings.template_fields]
    elif settings.only_field:
        left_out.append(prompt_field(record, settings.only_field))
    keys = {"", *map(field_key, left_out)}
    names = (str(name) for name in record.names if field_key(name) not in keys)
    return {name: as_json(record.get(name)) for name in names}


def quotes(value: object, texts: Iterable[str]) -> bool:
    """Whether a field's value, as JSON, has one of `texts` in it."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(quotes(item, texts) for item in value)
    return isinstance(value, str) and any(whole_words(text, value) for text in texts if text)
