"""Follows one sequence through a constraint, and says which tokens may come next."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ember.errors import EmberError
from ember.formats.vocabulary import TokenType
from ember.text.grammars import Constraint, in_one_line, llguidance
from ember.text.thoughts import Reply
from ember.text.tokenizer import Tokenizer, vocabulary_of

_TEXT_TYPES = TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE
_MARK = b"\xff"  # llguidance's prefix for a control token. No UTF-8 text has this byte.

# Indexing a vocabulary takes far longer than any step.
_indexes = WeakKeyDictionary[Tokenizer, Any]()


class _Spellings:
    """A vocabulary as llguidance reads one. A token that is no text is empty, so never allowed.

    The end token is an extra one after the rest, since a model may have several, or none.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        types, ends = vocabulary_of(tokenizer).types, tokenizer.end_ids
        self.tokens = [
            piece if types[i] in _TEXT_TYPES and i not in ends and _MARK not in piece else b""
            for i, piece in enumerate(tokenizer.token_bytes(range(len(types))))
        ]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_MARK + b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        """llguidance requires an encoder, but uses it only to force tokens, which is turned off."""
        return []


def _index_of(tokenizer: Tokenizer) -> Any:
    if tokenizer not in _indexes:
        if not vocabulary_of(tokenizer).tokens:
            raise EmberError("output cannot be constrained: this model's file has no vocabulary")
        library = llguidance()
        _indexes[tokenizer] = library.LLTokenizer(library.TokenizerWrapper(_Spellings(tokenizer)))
    return _indexes[tokenizer]


class Matcher:
    """Allows a token if the answer can still be completed after it, and an end token once it is.

    A thought before the answer is free, except that it cannot end the reply.
    """

    def __init__(self, constraint: Constraint, tokenizer: Tokenizer) -> None:
        self.constraint, self._tokenizer = constraint, tokenizer
        self._n_tokens, self._taken = len(vocabulary_of(tokenizer).tokens), list[int]()
        self._parser = llguidance().LLMatcher(
            _index_of(tokenizer), constraint.grammar(), log_level=0
        )
        self._has_ended = False
        self._reply: Reply | None = None
        # The tokens on offer that come before the answer. In a thought that is all of them: None.
        self._preceding: set[int] | None = set()
        self._look_ahead()

    @property
    def finished(self) -> bool:
        """Whether an end token came, or the text is complete and nothing can be added to it."""
        return self._has_ended or (self._is_whole and not self._allowed.any())

    @property
    def has_begun(self) -> bool:
        """Whether the answer has a token."""
        return bool(self._taken)

    def fault(self) -> str | None:
        """Why the finished text does not fit after all, if it does not."""
        return self.constraint.fault_in(self._text())

    def _text(self) -> str:
        return b"".join(self._tokenizer.token_bytes(self._taken)).decode(errors="replace")

    def _stuck(self, problem: str) -> EmberError:
        where = f"after {self._text()[-60:]!r}" if self._taken else "from its start"
        return EmberError(f"{self.constraint.described} cannot be followed {where}: {problem}")

    def _look_ahead(self) -> None:
        self._is_whole = self._parser.is_accepting()
        bits = np.frombuffer(self._parser.compute_bitmask(), np.uint8)
        self._allowed = np.unpackbits(bits, count=self._n_tokens, bitorder="little").view(bool)
        if (problem := self._parser.get_error()).startswith("NoExtension"):
            raise self._stuck("it allows nothing there that this vocabulary can spell")
        if problem:
            raise self._stuck(in_one_line(problem))

    def candidates(self, logits: NDArray[np.float32], history: Sequence[int]) -> NDArray[np.int32]:
        """The tokens that may come next, of one row of logits. `history` starts as the prompt."""
        if self._has_ended:
            raise EmberError("this sampler has chosen an end token: make a new one")
        allowed = np.zeros(max(len(logits), self._n_tokens), bool)
        allowed[: self._n_tokens] = self._allowed
        allowed[list(self._tokenizer.end_ids)] = self._is_whole
        self._reply = self._reply or Reply(self._tokenizer, history)
        if self._reply.style and not self._taken:
            self._allow_thinking(self._reply, allowed)
        ids = np.flatnonzero(allowed[: len(logits)] & (logits > -np.inf))
        if not len(ids):
            raise self._stuck("every token that it allows is ruled out")
        return ids.astype(np.int32)

    def _allow_thinking(self, reply: Reply, allowed: NDArray[np.bool_]) -> None:
        """Change what the answer allows into what may come next in a reply that has none yet."""
        tokenizer = self._tokenizer
        if reply.split().is_thinking:
            self._preceding, allowed[:] = None, True
            allowed[list(tokenizer.end_ids)] = False
            if rest := reply.unfinished_close().encode():
                # No token may both end the mark and begin the answer, unchecked.
                for token, piece in enumerate(tokenizer.token_bytes(range(self._n_tokens))):
                    if piece.startswith(rest) and piece[len(rest) :].strip():
                        allowed[token] = False
            return
        marks, may_answer = reply.ways_on()
        allowed &= may_answer
        firsts = [tokenizer.encode_continuation(mark)[0] for mark in marks]
        types = vocabulary_of(tokenizer).types
        # An ordinary token that can begin the answer does so, though it may begin a mark too.
        self._preceding = {t for t in firsts if not (allowed[t] and types[t] == TokenType.NORMAL)}
        allowed[firsts] = True

    def take(self, token: int) -> None:
        """Move past one of the candidates."""
        if token in self._tokenizer.end_ids:
            self._has_ended = True
            return
        preceding, self._preceding = self._preceding, set()
        if self._reply and (preceding is None or token in preceding):
            self._reply.add(token, *self._tokenizer.labels([token]))
            return
        self._taken.append(token)
        self._parser.consume_token(token)
        self._look_ahead()
