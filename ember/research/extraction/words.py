"""Finds a sample's word in its prompt."""

import re
from typing import NamedTuple

from ember import Model
from ember.formats.json_files import Json
from ember.formats.records import Record
from ember.research.extraction.reading import Passage, Read, chat_ids, own_passages
from ember.research.extraction.settings import Settings
from ember.text.words import in_a_word

# Digits, which a template's filters and a tokenizer's normalizer leave as they are.
_MARK = "7305918264"


class Found(NamedTuple):
    #: The fields of positions.jsonl that describe the word.
    source: Json
    is_whole: bool


def whole_words(word: str, text: str) -> list[int]:
    """Where `word` starts in `text`, each time that it is not a part of a longer one."""
    starts: list[int] = []
    for match in re.finditer(f"(?={re.escape(word)})", text):
        start, end = match.start(), match.start() + len(word)
        is_cut = in_a_word(text[start - 1 : start]) or in_a_word(text[end : end + 1])
        if not is_cut and (not starts or start >= starts[-1] + len(word)):
            starts.append(start)
    return starts


def find_word(model: Model, record: Record, read: Read, settings: Settings) -> Found:
    """Whole words if there are any. Otherwise parts of words, as with clitics or without spaces."""
    word = record.text(settings.word_field).strip()
    if read.messages:
        passages = list(own_passages(read))
    elif isinstance(read.given, str):
        passages = [Passage(read.text, 0, None)]
    else:
        passages = [Passage(_spelled(model, read.ids).decode(errors="surrogateescape"), 0, None)]
    shown = f"{' '.join(passage.text for passage in passages)!r:.200}"
    whole = [(each, start) for each in passages for start in whole_words(word, each.text)]
    places = whole or [
        (each, match.start())
        for each in passages
        for match in re.finditer(re.escape(word), each.text)
    ]
    if not word or not places:
        raise record.error(f"the word {word!r} is not in the prompt {shown}")
    if settings.word_parts is False and not whole:
        raise record.error(f"{word!r} is only a part of a word in the prompt {shown}")
    index = _occurrence(record, word, len(places), settings)
    passage, start = places[index]
    before, after = passage.text[:start], passage.text[start + len(word) :]
    if read.messages:
        span = _span_in_chat(model, read, passage.replaced(read.messages, before + _MARK + after))
        if span is None:
            raise record.error(f"the chat template drops, repeats or acts on the word {word!r}")
    else:
        span = [len(text.encode(errors="surrogateescape")) for text in (before, before + word)]
    source = {
        "source_field": settings.word_field,
        "source_value": word,
        "source_byte_span": span,
        "source_occurrence": index + 1,
        "source_occurrence_count": len(places),
    }
    return Found(source, bool(whole))


def _occurrence(record: Record, word: str, count: int, settings: Settings) -> int:
    asked = str(settings.occurrence or "first")
    if settings.occurrence_field:
        asked = record.text(settings.occurrence_field).strip().lower().removesuffix(".0")
    by_name = {"first": 0, "last": count - 1} | {str(i + 1): i for i in range(count)}
    if asked not in by_name:
        raise record.error(
            f"{word!r} occurs {count} time(s), so the occurrence cannot be {asked!r}: "
            "give first, last or a number from 1"
        )
    return by_name[asked]


def _spelled(model: Model, ids: list[int]) -> bytes:
    return b"".join(model.tokenizer.token_bytes(ids))


def _span_in_chat(model: Model, read: Read, marked: list[Json]) -> list[int] | None:
    """`marked` has a mark for the word. The word's bytes are where the two renderings differ."""
    whole, other = _spelled(model, read.ids), _spelled(model, chat_ids(model, marked))
    for mark in re.finditer(f"(?={_MARK})".encode(), other):
        before, after = other[: mark.start()], other[mark.start() + len(_MARK) :]
        if whole != other and whole.startswith(before) and whole[len(before) :].endswith(after):
            return [len(before), len(whole) - len(after)]
    return None
