"""Checks, before any work, that the positions which an edit lists exist."""

from typing import NamedTuple

from ember.errors import EmberError
from ember.experiments.edits import Edit


class Reach(NamedTuple):
    """How long a sequence's prompt is, and how far a call can take the sequence."""

    prompt_length: int
    n_tokens: int
    #: One less than `n_tokens` if the last token is only predicted, as in scoring and generation.
    n_read: int


def require_positions(edit: Edit, number: int, reach: Reach) -> None:
    """Raise if the edit lists a position that sequence `number` lacks, or none that is read."""
    length, n_tokens, n_read = reach
    if edit.positions is None or (edit.phase == "decode" and n_read <= length):
        return
    end = length if edit.phase == "prefill" else n_tokens
    if lacking := [at for at in edit.positions if not -length <= at < end]:
        later = f", and at most {end - length} after them" if end > length else ""
        raise EmberError(
            f"{edit!r}: prompt {number} has no position {lacking[0]}, since it has {length} "
            f"token(s){later}. Count from 0, or from the prompt's end with negative positions. "
            "positions=PerPrompt([...]) gives each prompt its own, or [] for none"
        )
    positions = [at + length if at < 0 else at for at in edit.positions]
    if edit.phase == "decode" and max(positions) < length:
        raise EmberError(
            f"{edit!r} is for generated tokens, but its positions are all in prompt {number}, of "
            f"{length} token(s): leave out phase, or count on from position {length}"
        )
    if min(positions) >= n_read:
        raise EmberError(
            f"{edit!r} is for the last token of sequence {number}, which is predicted but never "
            "read. Edit an earlier position. To edit the end of a prompt and score what follows, "
            "give that as continuation="
        )
