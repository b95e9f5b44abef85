"""Turns input rows into the three JSON Lines files of a run: prompts, tokens and positions."""

import json
import os
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ember import Model
from ember.errors import EmberError, as_path, warn
from ember.formats.json_files import Json
from ember.formats.records import Record, is_table, read_records, rows_of_table
from ember.research.extraction.settings import Settings

SCHEMA_VERSION = 2
ROW_FILES = ("samples.jsonl", "tokenization.jsonl", "positions.jsonl")

Samples = (
    str | os.PathLike[str] | Iterable[str | Mapping[str, object]] | Mapping[str, Iterable[object]]
)

_JOINERS = "\u200c\u200d"


class Fnv1a:
    """ember 0.1's hash of prompts, of their order and of the config."""

    def __init__(self, text: str = "") -> None:
        self._state = 0xCBF29CE484222325
        self.update(text)

    def update(self, text: str) -> None:
        state = self._state
        for byte in text.encode(errors="surrogatepass"):
            state = (state ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
        self._state = state

    def __str__(self) -> str:
        return f"fnv1a64:{self._state:016x}"


class Totals(NamedTuple):
    n_samples: int
    n_rows: int  # of each site's array
    longest: int
    order_hash: str


def records_of(samples: Samples, settings: Settings) -> Iterator[Record]:
    if isinstance(samples, str | os.PathLike):
        yield from read_records(as_path(samples), settings.fields, settings.input_format)
        return
    for index, row in enumerate(
        rows_of_table(samples, "samples") if is_table(samples) else samples
    ):
        fields = {settings.fields[0]: row} if isinstance(row, str) else row
        if not isinstance(fields, Mapping):
            raise EmberError(f"samples[{index}] must be text or a dict of fields, not {row!r:.60}")
        yield Record.of(index + 1, f"samples[{index}]", fields)


def _in_a_word(character: str) -> bool:
    """Vowel signs and accents are marks, which a regular expression does not count as letters."""
    return any(
        c.isalnum() or c == "_" or c in _JOINERS or unicodedata.category(c)[0] == "M"
        for c in character
    )


def _is_whole(prompt: str, start: int, end: int) -> bool:
    return not _in_a_word(prompt[:start][-1:]) and not _in_a_word(prompt[end : end + 1])


def _occurrences(word: str, prompt: str) -> list[tuple[int, int]]:
    """Whole words if there are any. Otherwise parts of words, as with clitics or without spaces."""
    pattern, whole = re.escape(word), list[tuple[int, int]]()
    for match in re.finditer(f"(?={pattern})", prompt):
        start, end = match.start(), match.start() + len(word)
        if _is_whole(prompt, start, end) and (not whole or start >= whole[-1][1]):
            whole.append((start, end))
    return whole or [match.span() for match in re.finditer(pattern, prompt)]


def _takes_a_part(prompt: str, word: str) -> bool:
    return not _is_whole(prompt, *_occurrences(word, prompt)[0])


def _find_word(record: Record, prompt: str, settings: Settings) -> Json:
    word = record.text(settings.word_field).strip()
    if not word or not (spans := _occurrences(word, prompt)):
        raise record.error(f"the word {word!r} is not in the prompt {prompt!r:.200}")
    if settings.word_parts is False and _takes_a_part(prompt, word):
        raise record.error(f"{word!r} is only a part of a word in the prompt {prompt!r:.200}")
    asked = str(settings.occurrence or "first")
    if settings.occurrence_field:
        asked = record.text(settings.occurrence_field).strip().lower().removesuffix(".0")
    by_name = {"first": 0, "last": len(spans) - 1} | {str(i + 1): i for i in range(len(spans))}
    if asked not in by_name:
        raise record.error(
            f"{word!r} occurs {len(spans)} time(s), so the occurrence cannot be {asked!r}: "
            "give first, last or a number from 1"
        )
    return {
        "source_field": settings.word_field,
        "source_value": word,
        "source_byte_span": [len(prompt[:at].encode()) for at in spans[by_name[asked]]],
        "source_occurrence": by_name[asked] + 1,
        "source_occurrence_count": len(spans),
    }


def _describe(model: Model, record: Record, settings: Settings) -> tuple[Json, Json, Json]:
    prompt = settings.prompt_of(record)
    limit = min(settings.max_seq_len or model.info.context_length, model.info.context_length)
    try:
        ids = model.encode(prompt)
        located = model.tokenizer.byte_offsets(prompt)
    except EmberError as error:
        raise record.error(error) from error
    if len(ids) > limit:
        raise record.error(f"{len(ids)} tokens do not fit the context of {limit}")
    if not located:
        raise record.error("the prompt has no tokens")
    n_added = len(ids) - len(located)
    offsets = [(0, 0)] * n_added + [span for _, span in located]
    source: Json = dict.fromkeys(("source_field", "source_value", "source_byte_span"))
    chosen = list(range(0 if settings.token_position == "all" else n_added, len(ids)))
    if settings.by_word:
        source = _find_word(record, prompt, settings)
        start, end = source["source_byte_span"]
        chosen = [i for i, (first, last) in enumerate(offsets) if first < end and start < last]
        if not chosen:
            raise record.error(f"no token covers the word {source['source_value']!r}")
    elif settings.pooling == "mean" and settings.first_position != "included":
        chosen = [position for position in chosen if position] or chosen
    hashed = {"prompt_hash": str(Fnv1a(prompt))}
    return (
        {"input_index": record.line - 1, "prompt": None if settings.prompt_hashes_only else prompt}
        | hashed,
        {"token_ids": ids, "token_count": len(ids), **hashed, "offsets": offsets},
        {
            "position_mode": settings.token_position,
            "pooling": settings.pooling,
            "selected_token_positions": chosen[-1:] if settings.pooling == "single" else chosen,
            **source,
        },
    )


def _doubts(record: Record, settings: Settings, positions: Json) -> Iterator[str]:
    if settings.occurrence is None and positions.get("source_occurrence_count", 1) > 1:
        yield "the word occurs more than once. The first is used: choose an occurrence"
    word, chosen = positions["source_value"], positions["selected_token_positions"]
    if settings.pooling == "mean" and 0 in chosen and settings.first_position != "included":
        yield (
            "the mean takes in position 0, whose values can be far larger than any other's. Begin "
            'the prompt with another token, or accept it with first_position="included"'
        )
    if word and settings.word_parts is None and _takes_a_part(settings.prompt_of(record), word):
        yield (
            "the word is found only inside a longer one, and that part is used. Check its letter "
            "case: word_parts=True (--word-parts) accepts parts, and False refuses them"
        )
    if settings.token_position == "prompt_final" and settings.prompt_of(record).endswith(" "):
        yield "the prompt ends in a space, which is then its final token"


def write_rows(model: Model, records: Iterable[Record], settings: Settings, folder: Path) -> Totals:
    """Checks every row, holding one at a time."""
    n_samples = n_rows = n_named = longest = 0
    order, doubts, first_with = Fnv1a(), Counter[str](), dict[str, str]()
    id_hashes = array("q")  # A set of the ids themselves would take ten times the memory.
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("w", newline="\n")) for name in ROW_FILES]
        for record in records:
            sample, tokens, positions = _describe(model, record, settings)
            named = record.get(settings.sample_id_field) is not None
            n_named += named
            sample_id = record.text(settings.sample_id_field) if named else str(record.line - 1)
            head = {"schema_version": SCHEMA_VERSION, "sample_index": n_samples}
            positions["first_row"] = n_rows
            for file, row in zip(files, (sample, tokens, positions), strict=True):
                print(json.dumps(head | {"sample_id": sample_id} | row), file=file)
            id_hashes.append(hash(sample_id))
            order.update(f"{sample_id}\t{sample['prompt_hash']}\n")
            n_samples, longest = n_samples + 1, max(longest, tokens["token_count"])
            n_rows += tokens["token_count"] if settings.pooling == "none" else 1
            for doubt in _doubts(record, settings, positions):
                doubts[doubt] += 1
                first_with.setdefault(doubt, record.where)
    if not n_samples:
        raise EmberError("there are no samples")
    if not n_named and settings.sample_id_field != "id":
        warn(
            f"no row has the field {settings.sample_id_field!r}, so the ids are row numbers: name "
            "another sample_id_field (--sample-id-field), or none"
        )
    for doubt, count in doubts.items():
        warn(f"in {count} row(s), from {first_with[doubt]}, {doubt}")
    if n_repeats := n_samples - len(np.unique(np.frombuffer(id_hashes, np.int64))):
        warn(
            f"{n_repeats} sample(s) have the id of an earlier one. All are kept, so tell them "
            "apart by sample_index, or name another sample_id_field (--sample-id-field)"
        )
    return Totals(n_samples, n_rows, longest, str(order))
