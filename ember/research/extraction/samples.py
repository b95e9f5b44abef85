"""Turns input rows into the JSON Lines files of a run: prompts, tokens, positions and fields."""

import json
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ember import Model
from ember.errors import EmberError, as_path, is_many, warn
from ember.formats.json_files import Json
from ember.formats.records import Record, is_table, read_records, rows_of_table
from ember.research.extraction.fields import FIELDS_FILE, as_json, other_fields, quotes
from ember.research.extraction.reading import Read, own_passages, read_prompt
from ember.research.extraction.settings import Settings
from ember.research.extraction.words import find_word

SCHEMA_VERSION = 2
ROW_FILES = ("samples.jsonl", "tokenization.jsonl", "positions.jsonl")

#: Text, ids, messages, or fields by name.
Sample = str | Iterable[int] | Iterable[Mapping[str, object]] | Mapping[str, object]
Samples = str | os.PathLike[str] | Iterable[Sample] | Mapping[str, Iterable[object]]

_REPEATED = "the word occurs more than once. The first is used: choose an occurrence"
_A_PART = (
    "the word is found only inside a longer one, and that part is used. Check its letter case: "
    "word_parts=True (--word-parts) accepts parts, and False refuses them"
)
_FIRST_IN_MEAN = (
    "the mean takes in position 0, whose values can be far larger than any other's. Begin the "
    'prompt with another token, or accept it with first_position="included"'
)
_FIRST_IN_WINDOW = (
    "a chosen token is the first of its window, so it has no context and its values can be far "
    "larger than any other's. Give a stride below the window, or accept it with one that equals it"
)
_FINAL_SPACE = "the prompt ends in a space, which is then its final token"


class Fnv1a:
    """The 64-bit FNV-1a hash. Run directories have used it since ember 0.1, so it must stay."""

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


def records_of(samples: Samples, needed: list[str], input_format: str | None) -> Iterator[Record]:
    if isinstance(samples, str | os.PathLike):
        yield from read_records(as_path(samples), needed, input_format)
        return
    for index, row in enumerate(
        rows_of_table(samples, "samples") if is_table(samples) else samples
    ):
        if not isinstance(row, str) and not is_many(row):
            raise EmberError(
                f"samples[{index}] must be text, a list of ids or of messages, or a dict of "
                f"fields, not {row!r:.60}"
            )
        fields = row if isinstance(row, Mapping) else {needed[0]: row}
        yield Record.of(index + 1, f"samples[{index}]", fields)


def _read(model: Model, record: Record, settings: Settings) -> Read:
    given = settings.prompt_of(record)
    try:
        read = read_prompt(model, given, settings)
    except EmberError as error:
        advice = ": give a window" if "do not fit the context" in str(error) else ""
        raise record.error(f"{error}{advice}") from error
    if (limit := settings.max_seq_len) and len(read.ids) > limit:
        raise record.error(f"{len(read.ids)} tokens do not fit the context of {limit}")
    return read


def _positions(
    model: Model, record: Record, read: Read, settings: Settings, doubts: list[str]
) -> Json:
    source: Json = dict.fromkeys(("source_field", "source_value", "source_byte_span"))
    chosen = list(range(0 if settings.token_position == "all" else read.n_added, len(read.ids)))
    first_apart = settings.pooling == "mean" and settings.first_position != "included"
    windows = settings.windows
    restarts = set(filter(windows.restarts_at, chosen)) if windows else set()
    if settings.by_word:
        source, is_whole = find_word(model, record, read, settings)
        start, end = source["source_byte_span"]
        chosen = [i for i, (first, last) in enumerate(read.offsets) if first < end and start < last]
        if not chosen:
            raise record.error(f"no token covers the word {source['source_value']!r}")
        if settings.occurrence is None and source["source_occurrence_count"] > 1:
            doubts.append(_REPEATED)
        if settings.word_parts is None and not is_whole:
            doubts.append(_A_PART)
    elif first_apart:
        chosen = [at for at in chosen if at and at not in restarts] or chosen
    if settings.pooling == "single":
        chosen = chosen[-1:]
    if first_apart and 0 in chosen:
        doubts.append(_FIRST_IN_MEAN)
    if settings.stride is None and not restarts.isdisjoint(chosen):
        doubts.append(_FIRST_IN_WINDOW)
    is_text = isinstance(read.given, str) and not read.messages
    if settings.token_position == "prompt_final" and is_text and read.text.endswith(" "):
        doubts.append(_FINAL_SPACE)
    return {
        "position_mode": settings.token_position,
        "pooling": settings.pooling,
        "selected_token_positions": chosen,
        **source,
    }


def _fields(record: Record, read: Read, settings: Settings, doubts: list[str]) -> Json:
    fields = other_fields(record, settings)
    if settings.prompt_hashes_only and settings.keep_fields is None:
        texts = [read.text, *(passage.text for passage in own_passages(read))]
        for name in [name for name, value in fields.items() if quotes(value, texts)]:
            del fields[name]
            doubts.append(f"the field {name!r} holds the prompt, and is left out: give keep_fields")
    return fields


def _describe(model: Model, record: Record, settings: Settings, doubts: list[str]) -> list[Json]:
    """The sample's row of each file. Those for plain text must stay as 0.4.0 wrote them.

    The hashes of the first three files identify a job, so a new key would end every reuse.
    """
    read, hidden = _read(model, record, settings), settings.prompt_hashes_only
    hashed = {"prompt_hash": str(Fnv1a(read.text))}
    sample: Json = {
        "input_index": record.line - 1,
        "prompt": None if hidden else read.text,
        **hashed,
    }
    if read.messages:
        sample |= {
            "prompt_kind": "messages",
            "messages": None if hidden else as_json(read.messages),
        }
    elif not isinstance(read.given, str):
        sample |= {"prompt_kind": "tokens"}
    return [
        sample,
        {"token_ids": read.ids, "token_count": len(read.ids), **hashed, "offsets": read.offsets},
        _positions(model, record, read, settings, doubts),
        {"fields": _fields(record, read, settings, doubts)},
    ]


def write_rows(model: Model, records: Iterable[Record], settings: Settings, folder: Path) -> Totals:
    """Checks every row, holding one at a time."""
    n_samples = n_rows = n_named = longest = 0
    order, doubts, first_with = Fnv1a(), Counter[str](), dict[str, str]()
    id_hashes = array("q")  # A set of the ids themselves would take ten times the memory.
    unseen = set(settings.keep_fields or ())
    with ExitStack() as stack:
        paths = [folder / name for name in (*ROW_FILES, FIELDS_FILE)]
        files = [stack.enter_context(path.open("w", newline="\n")) for path in paths]
        for record in records:
            own_doubts: list[str] = []
            sample, tokens, positions, _ = rows = _describe(model, record, settings, own_doubts)
            named = record.get(settings.sample_id_field) is not None
            n_named += named
            unseen = {name for name in unseen if record.get(name) is None}
            sample_id = record.text(settings.sample_id_field) if named else str(record.line - 1)
            head = {"schema_version": SCHEMA_VERSION, "sample_index": n_samples}
            positions["first_row"] = n_rows
            for file, row in zip(files, rows, strict=True):
                print(json.dumps(head | {"sample_id": sample_id} | row), file=file)
            id_hashes.append(hash(sample_id))
            order.update(f"{sample_id}\t{sample['prompt_hash']}\n")
            n_samples, longest = n_samples + 1, max(longest, tokens["token_count"])
            n_rows += tokens["token_count"] if settings.pooling == "none" else 1
            for doubt in own_doubts:
                doubts[doubt] += 1
                first_with.setdefault(doubt, record.where)
    if not n_samples:
        raise EmberError("there are no samples")
    for name in sorted(unseen):
        warn(f"no row has the field {name!r}, so it is kept as null: check keep_fields")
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
