"""Packs the tokens of any number of sequences into forward passes, without padding."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError, check_ids
from ember.experiments.protocol import Phase
from ember.backends.lowering import Request
from ember.plan.ops import EMBEDDING, ModelInfo
from ember.row_tokens import GivenRows, RowToken
from ember.backends.protocol import Floats, PassRows, Session
from ember.backends.capacity import claim_memory
from ember.runtime.hooks import Hooks, PassListener

Logits = Literal["last", "all", "none"]
LOGITS = ("last", "all", "none")

# Bounds working memory. The matmul shares weights among fewer rows still.
PASS_ROWS = 256


class Span(NamedTuple):
    """Tokens to append to a sequence at position `start`, and which of them want logits."""

    sequence: int
    start: int
    tokens: list[int]
    wants_logits: list[bool]


def make_span(sequence: int, start: int, tokens: list[int], logits: Logits) -> Span:
    return Span(sequence, start, tokens, [logits == "all"] * (len(tokens) - 1) + [logits != "none"])


def check_prompt(ids: object, info: ModelInfo, used: int, n_ctx: int) -> list[int]:
    """Tokens that native code may index with, for a context that already holds `used`."""
    tokens = check_ids(ids, info.vocab_size)
    if not tokens:
        raise EmberError("the prompt is empty: there must be at least one token")
    if used + len(tokens) > n_ctx:
        held = f" after the {used} that it holds" if used else ""
        raise EmberError(f"{len(tokens)} tokens do not fit the context of {n_ctx}{held}")
    return tokens


def row_tokens(rows: NDArray[Any], info: ModelInfo) -> list[int]:
    """For one embedding row, or several. Their id is 0."""
    if rows.ndim not in (1, 2) or rows.shape[-1] != info.hidden_size:
        raise EmberError(
            f"embedding rows must have width {info.hidden_size}, not shape {rows.shape}"
        )
    source = GivenRows(np.array(rows, np.float32, ndmin=2))
    return [RowToken(0, source, index) for index in range(len(source.values))]


def _pieces(span: Span) -> Iterator[Span]:
    for at in range(0, len(span.tokens), PASS_ROWS):
        part = slice(at, at + PASS_ROWS)
        yield Span(span.sequence, span.start + at, span.tokens[part], span.wants_logits[part])


def _passes(spans: Iterable[Span], whole: bool) -> Iterator[list[Span]]:
    together: list[Span] = []
    n_rows = 0
    for span in spans:
        for piece in [span] if whole else _pieces(span):
            if together and n_rows + len(piece.tokens) > PASS_ROWS:
                yield together
                together, n_rows = [], 0
            together.append(piece)
            n_rows += len(piece.tokens)
    if together:
        yield together


def rows_of(spans: list[Span]) -> PassRows:
    tokens: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    wants_logits: list[bool] = []
    for span in spans:
        count = len(span.tokens)
        tokens += span.tokens
        positions += range(span.start, span.start + count)
        sequences += [span.sequence] * count
        wants_logits += span.wants_logits
    table = np.array([tokens, positions, sequences], np.int32)
    special = {row: token for row, token in enumerate(tokens) if type(token) is RowToken}
    return PassRows(table[0], table[1], table[2], np.array(wants_logits), special)


def run_pass(
    session: Session, rows: PassRows, request: Request, hooks: Hooks, phase: Phase
) -> Floats:
    if rows.row_tokens:
        request = request._replace(sites=request.sites | {EMBEDDING})
    return session.forward(rows, request, PassListener(hooks, rows, phase))


def _require_room(session: Session, spans: Sequence[Span], hooks: Hooks, keep_cache: bool) -> None:
    lengths = [len(span.tokens) for span in spans]
    n_bytes = session.position_bytes * (sum(lengths) if keep_cache else max(lengths, default=0))
    n_bytes += sum(hooks.result_bytes(len(s.tokens), sum(s.wants_logits)) for s in spans)
    claim_memory(n_bytes, f"the cache, logits and captures of {sum(lengths)} token(s)")


def evaluate(
    session: Session, spans: Sequence[Span], hooks: Hooks, phase: Phase, *, keep_cache: bool
) -> list[Floats]:
    """Run spans of different sequences, and return the logits of each.

    An experiment sees each span whole, in one event for each site, so that what it computes
    cannot depend on where a pass happened to end.
    """
    counts = {span.sequence: sum(span.wants_logits) for span in spans}
    ends = {span.sequence: span.start + len(span.tokens) for span in spans}
    one_row = len(spans) == 1 and len(spans[0].tokens) == 1
    request = hooks.begin_step(any(counts.values()), keep_cache, one_row and phase == "decode")
    _require_room(session, spans, hooks, keep_cache)
    results: dict[int, Floats] = {}
    filled = dict.fromkeys(counts, 0)
    for pieces in _passes(spans, whole=bool(hooks.sites)):
        rows = rows_of(pieces)
        logits = run_pass(session, rows, request, hooks, phase)
        for sequence, start, tokens, wants_logits in pieces:
            if sequence not in results:
                results[sequence] = np.empty((counts[sequence], logits.shape[1]), np.float32)
            own, logits = logits[: sum(wants_logits)], logits[sum(wants_logits) :]
            results[sequence][filled[sequence] :][: len(own)] = own
            filled[sequence] += len(own)
            if not keep_cache and start + len(tokens) == ends[sequence]:
                session.truncate(sequence, 0)
    return [results[span.sequence] for span in spans]
