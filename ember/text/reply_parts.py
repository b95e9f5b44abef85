"""Follows a reply token by token, to tell which tokens are its thought or its answer."""

from collections.abc import Sequence

from ember.text.roles import ReplyPart
from ember.text.thoughts import Reply
from ember.text.tokenizer import Tokenizer


class PartOfReply:
    """Finds the tokens after a prompt that are in its reply's thought, or in its answer.

    A token is judged by the text up to it, so a generated and a given reply have the same parts.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], part: ReplyPart, has_begun: bool
    ) -> None:
        """`has_begun` says that the prompt holds the start of the part."""
        self._tokenizer, self._prompt = tokenizer, list(prompt)
        self._part, self._has_begun = part, has_begun
        self._tokens: list[int] = []
        self._reply: Reply | None = None
        self._n_characters = 0
        #: The positions found so far, in rising order.
        self.positions: list[int] = []

    def see(self, position: int, token: int) -> None:
        """Tokens must come in order. They may come again, and other ones then replace them."""
        if (index := position - len(self._prompt)) < 0 or self._tokens[index:][:1] == [token]:
            return
        assert index <= len(self._tokens), "a token of the reply was skipped"
        unread = [token]
        if self._reply is None or index < len(self._tokens):
            unread = [*self._tokens[:index], token]
            self._reply, self._n_characters = Reply(self._tokenizer, self._prompt), 0
            self._tokens, self.positions = [], []
        for each in unread:
            self._add(self._reply, each)

    def _add(self, reply: Reply, token: int) -> None:
        [text] = self._tokenizer.labels([token])
        reply.add(token, text)
        start, found = self._n_characters, reply.split()
        self._n_characters = end = start + len(text)
        spans = found.thoughts if self._part == "thought" else [*filter(None, [found.answer])]
        is_inside = any(max(s.start, start) < (end if s.stop is None else s.stop) for s in spans)
        is_a_margin = reply.style and text.isspace() and not (self._has_begun or self.positions)
        if is_inside and not is_a_margin:
            self.positions.append(len(self._prompt) + len(self._tokens))
        self._tokens.append(token)
