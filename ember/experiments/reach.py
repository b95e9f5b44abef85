"""Checks, before any work, that the positions which an edit lists exist."""

from typing import NamedTuple

from ember.errors import EmberError
from ember.experiments.edits import NEVER, Edit


class Reach(NamedTuple):
    """How long a sequence's prompt is, and how far a call can take the sequence."""

    prompt_length: int
    #: The prompt's tokens and its answer's.
    n_given: int
    #: As in `Lineup.begin`.
    max_tokens: int | None


def require_positions(edit: Edit, number: int, reach: Reach) -> None:
    """Raise if the edit lists a position that sequence `number` lacks, or none that is read."""
    length, n_given, max_tokens = reach
    n_tokens = n_given + (max_tokens or 0)
    n_read = n_tokens - (max_tokens is not None)
    if edit.positions is None or (edit.phase == "decode" and n_read <= length):
        return
    end = length if edit.phase == "prefill" else n_tokens
    if max_tokens and edit.phase != "prefill" and any(length <= at < end for at in edit.positions):
        end = NEVER  # As in range(1, 1000): a generation may end before an edit of its tokens does.
    if lacking := [at for at in edit.positions if not -length <= at < end]:
        later = f", and at most {end - length} after them" if length < end < NEVER else ""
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
        other = "generate more tokens" if max_tokens else "give what follows it as continuation="
        raise EmberError(
            f"{edit!r} is for the last token of sequence {number}, which is predicted but never "
            f"read: edit an earlier position, or {other}"
        )
