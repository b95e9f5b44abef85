"""Turns input rows into the JSON Lines files of a run: prompts, tokens, positions and fields."""

import json
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ember import Model
from ember.api.access import reader_of
from ember.api.reader import Form
from ember.errors import EmberError, TooLong, as_path, is_many, naming, warn
from ember.formats.given_prompts import is_table
from ember.formats.json_files import Json
from ember.formats.rows import GivenAs, Row, read_rows, rows_of_table
from ember.research.extraction.fields import (
    FIELDS_FILE,
    as_json,
    drop_fields,
    other_fields,
    spelling,
)
from ember.research.extraction.positions import choose, word_of
from ember.research.extraction.settings import Settings
from ember.text.encoded import Encoded
from ember.text.regions import turns_of
from ember.text.windows import Windows

SCHEMA_VERSION = 2
ROW_FILES = ("samples.jsonl", "tokenization.jsonl", "positions.jsonl")

#: Text, ids, messages, or fields by name.
Sample = str | Iterable[int] | Iterable[Mapping[str, object]] | Mapping[str, object]
Samples = str | os.PathLike[str] | Iterable[Sample] | Mapping[str, Iterable[object]]

_NUMBER_THE_ROWS = 'name another sample_id_field (--sample-id-field), or "" to number the rows'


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
    n_rows: int  # The rows of each site's array.
    longest: int
    order_hash: str


def rows_of(samples: Samples, needed: list[str], input_format: str | None) -> Iterator[Row]:
    if isinstance(samples, str | os.PathLike):
        yield from read_rows(as_path(samples), needed, input_format)
        return
    source: GivenAs = "cell" if is_table(samples) else "value"
    for index, row in enumerate(rows_of_table(samples, "samples") if source == "cell" else samples):
        if not isinstance(row, str) and not is_many(row):
            raise EmberError(
                f"samples[{index}] must be text, a list of ids or of messages, or a dict of "
                f"fields, not {row!r:.60}"
            )
        fields = row if isinstance(row, Mapping) else {needed[0]: row}
        yield Row.of(index + 1, f"samples[{index}]", fields, source)


def _read(
    model: Model, row: Row, settings: Settings, windows: Windows | None
) -> tuple[Encoded, Json]:
    """The sample's prompt, and its row of positions.jsonl."""
    given = settings.prompt_of(row)
    word = word_of(row, settings) if settings.by_word else None
    with naming(row.where):
        prompt = Form(settings.chat, settings.system).prompt_of(given)
        try:
            read = reader_of(model).one(prompt, any_length=windows is not None)
        except TooLong as error:
            raise EmberError(f"{error}: give a window") from error
        if any(type(token) is not int for token in read.ids):
            raise EmberError("a run directory cannot hold a prompt with an image, a clip or rows")
        if len(read.ids) == read.n_added:
            raise EmberError("the prompt has no tokens")
        if (limit := settings.max_seq_len) and len(read.ids) > limit:
            raise EmberError(f"{len(read.ids)} tokens do not fit the context of {limit}")
        return read, choose(read, word, settings, windows)


def _describe(row: Row, read: Encoded, hidden: bool) -> tuple[Json, Json]:
    """The sample's rows of samples.jsonl and tokenization.jsonl.

    The hashes of those files identify a job, so a new key would end every reuse.
    """
    hashed = {"prompt_hash": str(Fnv1a(read.text))}
    sample: Json = {
        "input_index": row.line - 1,
        "prompt": None if hidden else read.text,
        **hashed,
    }
    if read.chat is not None:
        messages = None if hidden else as_json(read.chat.messages)
        sample |= {"prompt_kind": "messages", "messages": messages}
    elif read.typed is None:
        sample |= {"prompt_kind": "tokens"}
    tokens = {
        "token_ids": read.ids,
        "token_count": len(read.ids),
        **hashed,
        "offsets": read.offsets,
    }
    if hidden:
        tokens |= {"token_ids": None, "offsets": None, "token_ids_hash": str(Fnv1a(str(read.ids)))}
    return sample, tokens


def _sample_id(row: Row, read: Encoded, settings: Settings) -> str | None:
    """The id that the row gives its sample, if any."""
    if not settings.sample_id_field or row.get(settings.sample_id_field) is None:
        return None
    sample_id = row.text(settings.sample_id_field)
    if settings.prompt_hashes_only and spelling({"id": sample_id}, read):
        raise row.error(f"the id {sample_id!r} spells a part of the prompt: {_NUMBER_THE_ROWS}")
    return sample_id


def write_rows(
    model: Model,
    rows: Iterable[Row],
    settings: Settings,
    windows: Windows | None,
    folder: Path,
    work: IO[str],
    needs_turns: bool,
) -> Totals:
    """Checks every row, holding one at a time. `work` gets what `shards.read_samples` reads."""
    n_samples = n_rows = longest = 0
    order, telling = Fnv1a(), set[str]()
    id_hashes = array("q")  # A set of the ids themselves would take ten times the memory.
    unseen = {*(settings.keep_fields or ()), *{settings.sample_id_field} - {"id", ""}}
    with ExitStack() as stack:
        paths = [folder / name for name in (*ROW_FILES, FIELDS_FILE)]
        files = [stack.enter_context(path.open("w", newline="\n")) for path in paths]
        for row in rows:
            read, positions = _read(model, row, settings, windows)
            sample, tokens = _describe(row, read, settings.prompt_hashes_only)
            fields = other_fields(row, settings)
            if settings.prompt_hashes_only and settings.keep_fields is None:
                telling |= spelling(fields, read)
            unseen = {name for name in unseen if row.as_written(name, ...) is ...}
            sample_id = _sample_id(row, read, settings) or str(row.line - 1)
            head = {"schema_version": SCHEMA_VERSION, "sample_index": n_samples}
            positions["first_row"] = n_rows
            lines: list[Json] = [sample, tokens, positions, {"fields": fields}]
            for file, line in zip(files, lines, strict=True):
                print(json.dumps(head | {"sample_id": sample_id} | line), file=file)
            chosen = positions["selected_token_positions"]
            turns = turns_of(read.ids) if needs_turns else None
            print(json.dumps([read.ids, chosen, read.has_bos, turns]), file=work)
            id_hashes.append(hash(sample_id))
            order.update(f"{sample_id}\t{sample['prompt_hash']}\n")
            n_samples, longest = n_samples + 1, max(longest, len(read.ids))
            n_rows += len(chosen) if settings.pooling == "none" else 1
    if not n_samples:
        raise EmberError("there are no samples")
    if settings.sample_id_field in unseen:
        raise EmberError(f"no row has the field {settings.sample_id_field!r}: {_NUMBER_THE_ROWS}")
    if unseen:
        raise EmberError(f"no row has the field {min(unseen)!r}: check keep_fields (--keep-fields)")
    _refuse_repeated_ids(id_hashes, paths[0])
    if telling:
        drop_fields(paths[-1], telling)
        warn(
            f"{', '.join(map(repr, sorted(telling)))} would spell a part of some prompt, and is "
            "left out: name the fields to keep in keep_fields (--keep-fields)"
        )
    return Totals(n_samples, n_rows, longest, str(order))


def _refuse_repeated_ids(hashes: "array[int]", samples: Path) -> None:
    _, firsts, counts = np.unique(
        np.frombuffer(hashes, np.int64), return_index=True, return_counts=True
    )
    if counts[index := counts.argmax()] > 1:
        with samples.open() as file:
            sample_id = json.loads(next(islice(file, firsts[index], None)))["sample_id"]
        raise EmberError(f"{counts[index]} samples have the id {sample_id!r}: {_NUMBER_THE_ROWS}")
