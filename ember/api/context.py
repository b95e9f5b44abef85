"""Sequences and their KV caches, fed a few tokens at a time."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn, TypeGuard

import numpy as np

from ember.api.prompts import check_prompt, row_tokens
from ember.backends.protocol import Backend
from ember.errors import EmberError, as_path, check_ids, one_of, whole_number
from ember.experiments.lineup import AnyExperiment
from ember.plan.values import Floats
from ember.provenance.identity import ModelIdentity
from ember.runtime.call import Call, lineup_for
from ember.runtime.saved_cache import load_cache, save_cache
from ember.runtime.sequences import Sequences
from ember.runtime.spans import LOGITS, Logits, Span, chosen_rows


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows for `Context.decode`. Each argument has one entry for each row, in any interleaving.

    A token is an id, or an embedding row in its place: a float array of the model's width.
    By default every row is of sequence 0, positions follow on from what the sequence holds, and
    the last row of each sequence wants logits. Positions that are given must follow on too.
    """

    tokens: Sequence[int | Floats] | Floats
    positions: Sequence[int] | None = None
    sequences: Sequence[int] | None = None
    logits: Sequence[bool] | None = None


def _sequence_id(value: object) -> int:
    if (sequence := whole_number("a sequence id", value, 0)) >= 2**31:
        raise EmberError(f"a sequence id must be below 2^31, not {sequence}")
    return sequence


def _is_row(item: object) -> TypeGuard[Floats]:
    return isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind == "f"


def _column(batch: Batch, name: str, n_rows: int) -> list[object] | None:
    given = getattr(batch, name)
    if given is None:
        return None
    column = np.asarray(given, object)
    if column.shape != (n_rows,):
        raise EmberError(f"the batch has {n_rows} tokens, so {name} must list {n_rows} entries")
    return list(column)


def _span(sequence: int, start: int, tokens: list[int], chosen: list[bool]) -> Span:
    """A sequence's first tokens are its prompt. Whether later ones belong to it is not known."""
    return Span(sequence, start, tokens, chosen, None if start else len(tokens))


class Context:
    """Made by `Model.context`. Sequences go by number, and begin when first given tokens."""

    def __init__(self, backend: Backend, identity: ModelIdentity, n_ctx: int | None) -> None:
        limit = backend.plan.info.context_length
        self._n_ctx = limit if n_ctx is None else min(whole_number("n_ctx", n_ctx, 1), limit)
        self._backend, self._plan, self._identity = backend, backend.plan, identity
        self._sequences = Sequences(backend, self._n_ctx)
        self._session, self._tokens = self._sequences.session, self._sequences.tokens
        self._session.snapshots.keeps_checkpoints = True
        if n_ctx is not None:
            held = "caches and recurrent states" if self._plan.recurrences else "keys and values"
            what = f"the {held} of a context of {self._n_ctx} tokens"
            self._session.require_room(self._n_ctx, what)
        self._busy = threading.Lock()

    def __reduce__(self) -> NoReturn:
        raise EmberError("a context cannot be pickled or copied: use its save, load or fork")

    @property
    def n_ctx(self) -> int:
        """The most tokens in a sequence: what was asked for, or the model's limit if less."""
        return self._n_ctx

    @property
    def tokens(self) -> list[int]:
        """The ids of sequence 0."""
        return list(self._tokens.get(0, ()))

    @property
    def sequences(self) -> dict[int, list[int]]:
        """The ids of every sequence that has any."""
        return {sequence: list(tokens) for sequence, tokens in self._tokens.items()}

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise EmberError("this context is already running: give each thread its own")
        try:
            yield
        finally:
            self._busy.release()

    def decode(
        self,
        ids: Iterable[int] | Batch,
        *,
        logits: Logits | None = None,
        experiment: AnyExperiment = None,
    ) -> Floats:
        """Append a batch, or ids to sequence 0. On any error nothing is appended.

        Returns [rows that want logits, vocabulary], in the order given; for ids, `logits` says
        which, and defaults to "last". An experiment's phase is "decode" when each sequence gets
        one token after others, and otherwise "prefill".
        """
        with self._alone():
            order: list[int] | None = None
            if not isinstance(ids, Batch):
                one_of("logits", "last" if logits is None else logits, LOGITS)
                start = self._sequences.length(0)
                tokens = check_prompt(ids, self._plan.info, start, self._n_ctx)
                spans = [_span(0, start, tokens, chosen_rows(len(tokens), logits or "last"))]
            elif logits is None:
                spans, order = self._spans(ids)
            else:
                raise EmberError("a Batch says itself which rows want logits: leave out logits=")
            call = Call(self._plan, lineup_for(self._plan, experiment))
            if prompts := [span.tokens for span in spans if not span.start]:
                call.lineup.begin(prompts)
            stepping = all(span.start and len(span.tokens) == 1 for span in spans)
            results = self._sequences.append(spans, call, "decode" if stepping else "prefill")
        return results[0] if order is None else np.concatenate(results)[np.argsort(order)]

    def _spans(self, batch: Batch) -> tuple[list[Span], list[int]]:
        """A span for each sequence, and the batch's row for each row of their logits."""
        info, given = self._plan.info, batch.tokens
        if isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 2:
            given = [row_tokens(item, info)[0] if _is_row(item) else item for item in given]
        tokens = check_ids(given, info.vocab_size)
        if not tokens:
            raise EmberError("the batch is empty")
        positions, sequences, wanted = (
            _column(batch, name, len(tokens)) for name in ("positions", "sequences", "logits")
        )
        if wanted and any(flag not in (True, False) for flag in wanted):
            raise EmberError("a batch's logits must be True or False for each row")
        rows_of: dict[int, list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences or [0] * len(tokens)):
            rows_of[_sequence_id(sequence)].append(row)
        spans, order = [], []
        for sequence, rows in rows_of.items():
            start = self._sequences.length(sequence)
            for position, row in enumerate(rows if positions else (), start):
                if positions and positions[row] != position:
                    raise EmberError(
                        f"row {row} has position {positions[row]}, but the next position of "
                        f"sequence {sequence} is {position}; to go back, truncate first"
                    )
            own = check_prompt([tokens[row] for row in rows], self._plan.info, start, self._n_ctx)
            wants = [bool(wanted[row]) if wanted else row == rows[-1] for row in rows]
            spans.append(_span(sequence, start, own, wants))
            order += [row for row, want in zip(rows, wants, strict=True) if want]
        return spans, order

    def _held(self, sequence: object) -> int:
        if (number := _sequence_id(sequence)) not in self._tokens:
            raise EmberError(f"sequence {number} is empty")
        return number

    def _vacant(self, sequence: object) -> int:
        if (number := _sequence_id(sequence)) in self._tokens:
            raise EmberError(f"sequence {number} is in use: clear it first")
        return number

    def fork(self, source: int = 0, target: int | None = None) -> int:
        """Copy a sequence to an unused number, and return that. Memory is shared until written."""
        with self._alone():
            source = self._held(source)
            target = self._vacant(self._sequences.highest() + 1 if target is None else target)
            self._sequences.catch_up(source)  # Once, and not in each fork.
            self._sequences.fork(source, target)
            return target

    def truncate(self, length: int, sequence: int = 0) -> None:
        """Keep a sequence's first `length` tokens."""
        with self._alone():
            length, sequence = whole_number("length", length, 0), _sequence_id(sequence)
            if length > self._sequences.length(sequence):
                held = self._sequences.length(sequence)
                raise EmberError(f"cannot keep {length} tokens: sequence {sequence} has {held}")
            self._sequences.truncate(sequence, length)

    def clear(self, sequence: int | None = None) -> None:
        """Empty one sequence, or all of them."""
        for each in list(self._tokens) if sequence is None else [sequence]:
            self.truncate(0, each)

    def save(self, path: str | os.PathLike[str], sequence: int = 0) -> None:
        """Write a sequence's tokens and cache, with whatever experiments did to it."""
        with self._alone():
            saved = self._sequences.read(self._held(sequence))
            save_cache(as_path(path), self._backend, self._identity, saved)

    def load(self, path: str | os.PathLike[str], sequence: int = 0) -> None:
        """Read what `save` wrote, with the same model and precision, into an empty sequence."""
        with self._alone():
            sequence = self._vacant(sequence)
            saved = load_cache(as_path(path), self._backend, self._identity)
            check_prompt(saved.tokens, self._plan.info, 0, self._n_ctx)
            self._sequences.write(sequence, saved)
