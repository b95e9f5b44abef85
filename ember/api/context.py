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
from ember.api.reader import Reader
from ember.backends.protocol import Backend
from ember.errors import EmberError, as_path, brief, check_ids, is_many, one_of, whole_number
from ember.experiments.lineup import AnyExperiment
from ember.formats.tensors import as_array
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.records.identity import ModelIdentity
from ember.runtime.call import Call, lineup_for
from ember.runtime.sequences import Sequences
from ember.runtime.spans import LOGITS, Logits, Span, chosen_rows


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of several sequences, for one call of `Context.decode`.

    Each argument has one entry for each row. The sequences may be interleaved in any way.

    Attributes:
        tokens: Each row's token id, or in its place an embedding: a float array of [hidden].
        positions: Each row's position. It is only checked: a row must follow on from what its
            sequence holds. To go back, use `Context.truncate`.
        sequences: Each row's sequence number. By default, 0.
        logits: Whether each row gets logits. By default, the last row of each sequence does.
    """

    tokens: Sequence[int | Floats] | Floats
    positions: Sequence[int] | None = None
    sequences: Sequence[int] | None = None
    logits: Sequence[bool] | None = None

    def __repr__(self) -> str:
        given = (f"{name}={brief(each)}" for name, each in vars(self).items() if each is not None)
        return f"Batch({', '.join(given)})"


def _sequence_id(value: object) -> int:
    if (sequence := whole_number("a sequence id", value, 0)) >= 2**31:
        raise EmberError(f"a sequence id must be below 2^31, not {sequence}")
    return sequence


def _is_row(item: object) -> TypeGuard[Floats]:
    return isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind == "f"


def _column(batch: Batch, name: str, n_rows: int) -> list[object] | None:
    """One of a batch's optional arguments, as a list with an entry for each row."""
    given = getattr(batch, name)
    if given is None:
        return None
    column = as_array(f"the batch's {name}", given, object)
    if column.shape != (n_rows,) or any(map(is_many, column)):
        raise EmberError(f"the batch has {n_rows} tokens, so {name} must list {n_rows} entries")
    return list(column)


def _span(sequence: int, start: int, tokens: list[int], chosen: list[bool]) -> Span:
    """A sequence's first tokens are its prompt. Whether later ones belong to it is not known."""
    return Span(sequence, start, tokens, chosen, None if start else len(tokens))


class Context:
    """Sequences of tokens with their caches, for feeding a model a few tokens at a time.

    `Model.context` makes it. Sequences go by number, and each begins when it is first given tokens.
    A context serves one thread at a time, and cannot be pickled.
    """

    def __init__(
        self,
        backend: Backend,
        identity: ModelIdentity,
        n_ctx: int | None,
        reader: Reader,
        plan: Plan | None = None,
    ) -> None:
        self._reader = reader
        limit = backend.plan.info.context_length
        self._n_ctx = limit if n_ctx is None else min(whole_number("n_ctx", n_ctx, 1), limit)
        self._backend, self._plan, self._identity = backend, plan or backend.plan, identity
        self._sequences = Sequences(backend, self._n_ctx, is_reused=True, plan=plan)
        self._session, self._tokens = self._sequences.session, self._sequences.tokens
        self._session.snapshots.keeps_checkpoints = True
        if n_ctx is not None:
            held = "caches and recurrent states" if self._plan.recurrences else "keys and values"
            what = f"the {held} of a context of {self._n_ctx} tokens"
            self._session.require_room(self._n_ctx, what)
        self._busy = threading.Lock()

    def __repr__(self) -> str:
        lengths = [len(tokens) for tokens in self.sequences.values()]
        held = f"{sum(lengths)} token(s) in {len(lengths)} sequence(s)"
        return f"<ember.Context, {held}, n_ctx={self._n_ctx}>"

    def __reduce__(self) -> NoReturn:
        raise EmberError("a context cannot be pickled or copied: use its save, load or fork")

    @property
    def n_ctx(self) -> int:
        """The most tokens in a sequence: what was asked for, or the model's limit if less."""
        return self._n_ctx

    @property
    def tokens(self) -> list[int]:
        """The token ids of sequence 0, as a new list."""
        return list(self._tokens.get(0, ()))

    @property
    def sequences(self) -> dict[int, list[int]]:
        """The token ids of every sequence that has any, by its number."""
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
        """Read more tokens. On any error, nothing is appended.

        Args:
            ids: Token ids to append to sequence 0, or a `Batch` of rows for any sequences.
            logits: Which of the ids get logits: "last" (the default), "all" or "none". Leave it out
                with a `Batch`.
            experiment: Acts on these rows only. Its phase is "decode" if every sequence in the call
                gets a single token after earlier ones, and otherwise "prefill". Its positions must
                count from 0, since the prompt's end and its roles are not known here.

        Returns:
            float32 logits, [rows that get logits, vocabulary], in the order in which the rows were
            given.
        """
        return self._decode(ids, logits, experiment, ())[0]

    def _decode(
        self,
        ids: Iterable[int] | Batch,
        logits: Logits | None,
        experiment: AnyExperiment,
        capture: Iterable[str],
    ) -> tuple[Floats, dict[int, dict[Site, Floats]]]:
        """The logits, and by sequence the new rows' values at the sites in `capture`."""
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
            for span in spans:
                self._reader.refuse_bare_placeholders(span.tokens)
            call = Call(self._plan, lineup_for(self._plan, experiment), capture)
            if prompts := [span.tokens for span in spans if not span.start]:
                call.lineup.begin_sequences(prompts)
            stepping = all(span.start and len(span.tokens) == 1 for span in spans)
            results = self._sequences.append(spans, call, "decode" if stepping else "prefill")
        found = results[0] if order is None else np.concatenate(results)[np.argsort(order)]
        return found, {x.sequence: call.captures.take(x.sequence, x.end) for x in spans}

    def _spans(self, batch: Batch) -> tuple[list[Span], list[int]]:
        """A span for each sequence, and for each row of the spans' logits, its row in the batch."""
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
            for position, row in enumerate(rows, start):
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
        """Copy a sequence. The two share memory until one of them is written to.

        Args:
            source: The sequence to copy.
            target: An unused number for the copy. By default, one more than the highest in use.

        Returns:
            The copy's number.
        """
        with self._alone():
            source = self._held(source)
            target = self._vacant(self._sequences.highest() + 1 if target is None else target)
            self._sequences.catch_up(source)  # Otherwise each fork would have to.
            self._sequences.fork(source, target)
            return target

    def truncate(self, length: int, sequence: int = 0) -> None:
        """Rewind a sequence, so that other tokens can follow.

        Args:
            length: How many of its first tokens to keep.
            sequence: Its number.
        """
        with self._alone():
            length, sequence = whole_number("length", length, 0), _sequence_id(sequence)
            if length > self._sequences.length(sequence):
                held = self._sequences.length(sequence)
                raise EmberError(f"cannot keep {length} tokens: sequence {sequence} has {held}")
            self._sequences.truncate(sequence, length)
            if sequence == 0:
                self._sequences.holder = None

    def clear(self, sequence: int | None = None) -> None:
        """Empty one sequence, or all of them.

        Args:
            sequence: Its number, or None for all.
        """
        for each in list(self._tokens) if sequence is None else [sequence]:
            self.truncate(0, each)

    def save(self, path: str | os.PathLike[str], sequence: int = 0) -> None:
        """Write a sequence's tokens and cache, with whatever experiments did to the cache.

        Args:
            path: The file to write, in the safetensors format.
            sequence: The sequence's number.
        """
        from ember.runtime.saved_cache import save_cache

        with self._alone():
            saved = self._sequences.read(self._held(sequence))
            save_cache(as_path(path), self._backend, self._identity, saved)

    def load(self, path: str | os.PathLike[str], sequence: int = 0) -> None:
        """Read what `save` wrote. The model, its adapters and the precision must be the same.

        Args:
            path: The file to read.
            sequence: The number of an empty sequence to fill.
        """
        from ember.runtime.saved_cache import load_cache

        with self._alone():
            sequence = self._vacant(sequence)
            saved = load_cache(as_path(path), self._backend, self._identity)
            check_prompt(saved.tokens, self._plan.info, 0, self._n_ctx)
            self._sequences.write(sequence, saved)
