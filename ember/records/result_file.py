"""Writes a result file, and reads back the part of it that is the result's origin."""

import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import starmap
from pathlib import Path

import numpy as np

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.recorded_paths import with_relative_paths
from ember.records.documents import is_altered, locate_files, with_checksum
from ember.records.exact_json import plain, read_array, write_exact_json
from ember.records.fields import DamagedResult
from ember.records.models import Spellings, StoredModel
from ember.records.origin import Arguments, Origin, Steps
from ember.row_tokens import GivenRows, RowToken, media_positions
from ember.text.roles import known_turns, with_turns

FORMAT, FORMAT_VERSION = "ember.result", 2


def write_result(path: Path, origin: Origin, values: Json, shown_ids: Iterable[int]) -> None:
    arguments = origin.arguments
    described = with_relative_paths(origin.model.describe(), path.parent)
    mentioned = sorted(map(int, origin.mentioned_ids().union(shown_ids)))
    origin.spellings.learn(mentioned)
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "created_at_unix": int(time.time()),
        "job": origin.job,
        "settings": with_relative_paths(arguments.settings, path.parent),
        "prompts": {
            name: [_described_prompt(origin, ids) for ids in each]
            for name, each in origin.prompts.items()
        },
        "metrics": arguments.metrics,
        "experiment": arguments.experiment.describe(),
    }
    if arguments.variants is not None:
        document["variants"] = [variant.describe() for variant in arguments.variants]
    tokens = {token: _text_or_bytes(origin.spellings.known[token]) for token in mentioned}
    document |= {"values": values} | described | {"tokens": tokens}
    write_exact_json(path, with_checksum(plain(document, streamed=True)))


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # A part of a character.
        return list(piece)


def _text_of(spellings: Spellings, ids: list[int]) -> str:
    return b"".join(spellings.token_bytes(ids)).decode(errors="backslashreplace")


def _described_prompt(origin: Origin, ids: list[int]) -> Json:
    """An image or a clip is stored as the embedding rows that the language model read."""
    described: Json = {"text": _text_of(origin.spellings, ids), "ids": list(map(int, ids))}
    if positions := media_positions(ids):
        placed = [token for token in ids if isinstance(token, RowToken)]
        rows = np.stack([token.source.rows()[token.index] for token in placed])
        described["media"] = {"positions": positions, "rows": rows}
    if turns := known_turns(ids):
        described["turns"] = turns
    return described


def _read_token(token: str, piece: object) -> tuple[int, bytes]:
    with suppress(TypeError, ValueError):
        if isinstance(piece, str | list):
            return int(token), piece.encode() if isinstance(piece, str) else bytes(piece)
    raise DamagedResult(f"tokens.{token}", "expected a token's id, and its text or a list of bytes")


def _read_prompt(described: Json, spellings: Spellings, field: str) -> list[int]:
    ids: list[int] = list(described["ids"])
    if unknown := set(ids) - spellings.known.keys():
        raise DamagedResult(f"{field}.ids", f"the id {min(unknown)} is not among the file's tokens")
    if (text := _text_of(spellings, ids)) != described["text"]:
        raise DamagedResult(f"{field}.text", f"it is not the text of the ids, {text!r:.200}")
    if media := described.get("media"):
        try:
            rows = read_array(media["rows"])
        except EmberError as error:
            raise DamagedResult(f"{field}.media.rows", error) from error
        positions = [at for group in media["positions"] for at in group]
        if len(positions) != len(rows) or max(positions) >= len(ids):
            raise DamagedResult(f"{field}.media.positions", "they do not fit the rows and the ids")
        for group in media["positions"]:
            source, rows = GivenRows(rows[: len(group)]), rows[len(group) :]
            for index, at in enumerate(group):
                ids[at] = RowToken(int(ids[at]), source, index)
    return with_turns(ids, described.get("turns"))


def read_origin(document: Json, path: Path) -> Origin:
    """`document` has passed the schema, but for its `tokens`."""
    locate_files(document, path.parent)
    model = StoredModel(document)
    spellings = Spellings(model, dict(starmap(_read_token, document["tokens"].items())))
    prompts = {
        name: [_read_prompt(one, spellings, f"prompts.{name}[{i}]") for i, one in enumerate(each)]
        for name, each in document["prompts"].items()
    }
    experiment = Steps(document["experiment"])
    variants = list(map(Steps, document["variants"])) if "variants" in document else None
    arguments = Arguments(document["settings"], document["metrics"], experiment, variants)
    origin = Origin(document["job"], model, prompts, arguments, spellings)
    origin.path, origin.is_altered = path, is_altered(document)
    origin.file_version = document["format_version"]
    return origin
