"""A prompt's media and embedding rows in a manifest, and back."""

from collections.abc import Sequence

from ember.api.projector import MediumRows
from ember.errors import EmberError
from ember.formats.json_files import Json, array_from_json, array_to_json
from ember.row_tokens import GivenRows, RowSource, RowToken, media_positions


def describe_media(tokens: Sequence[int]) -> list[Json]:
    """A record for each image, clip or array of embedding rows among the tokens."""
    described = []
    for positions in media_positions(tokens):
        first = tokens[positions[0]]
        assert isinstance(first, RowToken)
        if isinstance(source := first.source, MediumRows):
            about = source.prepared.description | {"first_row": first.index}
        else:
            rows = source.rows()[first.index :][: len(positions)]
            about = {"kind": "rows", "array": array_to_json(rows), "first_row": 0}
        described.append(about | {"positions": positions})
    return described


def stored_rows(described: Json) -> RowSource:
    """The embedding rows that a record of the kind "rows" holds."""
    rows = array_from_json(described["array"])
    if rows.ndim != 2:
        raise EmberError("a manifest's embedding rows must have two axes")
    return GivenRows(rows)


def place_rows(tokens: list[int], described: Json, source: RowSource) -> None:
    """Make the tokens at a record's positions stand for the rows of `source` again."""
    for index, position in enumerate(described["positions"], described["first_row"]):
        if position >= len(tokens):
            raise EmberError(f"execution.media has position {position}, which is past the prompt")
        tokens[position] = RowToken(tokens[position], source, index)
