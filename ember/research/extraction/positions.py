"""Chooses the positions of a sample whose rows are kept."""

from ember.errors import EmberError
from ember.formats.json_files import Json
from ember.formats.rows import Row
from ember.research.extraction.settings import Settings
from ember.text.encoded import Encoded
from ember.text.windows import Windows


def word_of(row: Row, settings: Settings) -> tuple[str, str | None]:
    """The sample's word, and which occurrence of it is asked for."""
    asked = None if settings.occurrence is None else str(settings.occurrence)
    if settings.occurrence_field:
        asked = row.text(settings.occurrence_field).strip().lower().removesuffix(".0")
    return row.text(settings.word_field).strip(), asked


def choose(
    read: Encoded, word: tuple[str, str | None] | None, settings: Settings, windows: Windows | None
) -> Json:
    """The sample's row of positions.jsonl."""
    source: Json = dict.fromkeys(("source_field", "source_value", "source_byte_span"))
    chosen = list(range(0 if settings.pooling == "none" else read.n_added, len(read.ids)))
    if settings.positions is not None:
        chosen = sorted(read.select(settings.chosen))
    if word is not None:
        chosen, source = _find(read, *word, settings)
    if settings.pooling == "single":
        chosen = chosen[-1:]
    if settings.pooling != "none" and settings.first_position != "included":
        chosen = _without_first_rows(read, chosen, settings, windows)
    return {
        "position_mode": settings.token_position,
        "pooling": settings.pooling,
        "selected_token_positions": chosen,
        **source,
    }


def _find(
    read: Encoded, word: str, asked: str | None, settings: Settings
) -> tuple[list[int], Json]:
    n_shared = int(settings.system is not None)  # The system message is no part of the sample.
    places = read.places(word, bool(settings.word_parts), from_message=n_shared)
    count = len(places)
    if asked is None and count > 1:
        raise EmberError(
            f"{word!r} occurs {count} times: give the occurrence (--occurrence) as first, last, a "
            "number from 1, or the name of a field that holds one of these"
        )
    by_name = {None: 0, "first": 0, "last": count - 1} | {str(i + 1): i for i in range(count)}
    if (index := by_name.get(asked)) is None:
        raise EmberError(
            f"{word!r} occurs {count} time(s), so the occurrence cannot be {asked!r}: "
            "give first, last or a number from 1"
        )
    hidden = settings.prompt_hashes_only
    return places[index].positions, {
        "source_field": settings.word_field,
        "source_value": None if hidden else word,
        "source_byte_span": None if hidden else places[index].span,
        "source_occurrence": index + 1,
        "source_occurrence_count": count,
    }


def _without_first_rows(
    read: Encoded, chosen: list[int], settings: Settings, windows: Windows | None
) -> list[int]:
    """Drop the rows with nothing before them from a prompt's mean, and refuse them elsewhere."""
    cut = windows.over(read.ids, read.has_bos) if windows else ()
    firsts = {0, *(window.start for window in cut if window.start in window.new)}
    if settings.token_position == "full_prompt_mean":
        chosen = [at for at in chosen if at not in firsts] or chosen
    try:
        read.refuse_first_position(chosen, f"a {'word' if settings.by_word else 'prompt'}'s vector")
        if bare := firsts.intersection(chosen):
            raise EmberError(
                f"position {min(bare)} is the first of its window, so it is read with nothing "
                "before it: give a stride below the window"
            )
    except EmberError as error:
        raise EmberError(
            f'{error}. first_position="included" (--first-position included) asks for that row'
        ) from None
    return chosen
