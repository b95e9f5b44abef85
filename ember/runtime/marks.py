"""A number for each row of a context that says how it was edited, so that it can be reused.

A cached row is the one that a new call would compute if it and all the rows before it have the
same tokens and the same marks.
"""

from ember.experiments.protocol import Phase
from ember.formats.mapped_file import hex_sha256
from ember.plan.sites import EMBEDDING
from ember.readings import reading_version
from ember.runtime.call import Call
from ember.runtime.passes import PassRows
from ember.runtime.spans import Span, alone

UNEDITED = 0
#: The mark of a row that is never reused, such as one that a user's code may have changed.
UNKNOWN = -1


def marks_of(call: Call, span: Span, phase: Phase) -> list[int]:
    """The marks of the span's rows, when they are read in this call."""
    if not call.lineup:
        return [UNEDITED] * len(span.tokens)
    # Each step of `Context.decode` is a call of its own, which would hash the edits' arrays anew.
    if phase == "decode" and call.kept_tokens is None and call.lineup.edited_sites:
        return [UNKNOWN] * len(span.tokens)
    changes = call.lineup.changes(PassRows([alone(span)], phase).event(EMBEDDING, all_rows=True))
    if changes is None:
        return [UNKNOWN] * len(span.tokens)
    return [_mark(edits) if edits else UNEDITED for edits in changes]


def _mark(edits: list[str]) -> int:
    digest = bytes.fromhex(hex_sha256(repr((reading_version(), edits)).encode()))
    return 1 + (int.from_bytes(digest[:8]) >> 2)  # It is positive, and fits an int64.


def n_alike(held: list[int], wanted: list[int]) -> int:
    """How many of the first marks are known, and equal."""
    differing = (
        i for i, (a, b) in enumerate(zip(held, wanted, strict=False)) if a != b or a == UNKNOWN
    )
    return next(differing, min(len(held), len(wanted)))
