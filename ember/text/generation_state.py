"""One prompt being continued: everything but the forward passes."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.errors import flag, whole_number
from ember.levels import Team
from ember.text.lookup import Lookup
from ember.text.probabilities import Softmax
from ember.text.sampler_steps import Draw, draw_tokens
from ember.text.sampling import Sampler, SamplerChain
from ember.text.stops import StopReason, StopStrings
from ember.text.thoughts import Reply
from ember.text.tokenizer import Tokenizer

NOT_VALID = "the output is not valid"


class GenerationSettings(NamedTuple):
    """What a caller asked for, not yet checked."""

    max_tokens: int
    sampler: SamplerChain | None
    stop: str | Iterable[str]
    logprobs: int | None
    speculate: bool = False


#: A token's log-probability, and the likeliest ids with theirs.
TokenScore = tuple[float, list[tuple[int, float]]]


class Choice(NamedTuple):
    token: int
    scores: TokenScore | None


class GenerationState:
    """A prompt and the tokens chosen so far. `history` is both, and `tokens` the new ones."""

    def __init__(
        self,
        prompt: list[int],
        settings: GenerationSettings,
        tokenizer: Tokenizer,
        vocab_size: int,
        n_ctx: int,
    ) -> None:
        self.prompt, self.history = prompt, list(prompt)
        self.max_tokens = whole_number("max_tokens", settings.max_tokens, 0)
        self.sampler = Sampler(settings.sampler, tokenizer)
        self.sampler._check_biases(vocab_size)
        self._reply = Reply(tokenizer, prompt)
        self.stops = StopStrings(
            settings.stop, self._reply.style.marks if self._reply.style else ()
        )
        n_top = settings.logprobs
        self.n_top = None if n_top is None else whole_number("logprobs", n_top, 0)
        #: With `n_top`: each token's log-probability, and those of the likeliest.
        self.scores: list[TokenScore] = []
        #: The time of each pass that this prompt was in. The first is the prefill.
        self.seconds: list[float] = []
        self.n_prefilled = 0
        self._tokenizer, self._decoder = tokenizer, tokenizer._decoder(after=prompt)
        if self.is_constrained:
            self._decoder.keep_first_space()  # The text must be the very bytes that were matched.
        self._n_ctx, self._shown = n_ctx, list[str]()
        self._lookup = Lookup() if flag("speculate", settings.speculate) else None
        #: Why the generation has ended, or None while it goes on.
        self.reason = self._limit_reached()

    @property
    def text(self) -> str:
        return "".join(self._shown)

    @property
    def tokens(self) -> list[int]:
        return self.history[len(self.prompt) :]

    @property
    def is_constrained(self) -> bool:
        return self.sampler._matcher is not None

    def thought_and_answer(self) -> tuple[str | None, str | None]:
        """The thought and the answer in the text so far."""
        text = self.text
        return self._reply.split(len(text)).of(text)

    def shortfall(self) -> str | None:
        """Why the finished text may not fit the schema or pattern, or None if it does."""
        if (matcher := self.sampler._matcher) is None:
            return None
        described = matcher.constraint.described
        if self.reason != "end_of_generation":
            return f"{NOT_VALID}: {self.reason} cut it short before {described} was finished"
        fault = matcher.fault()
        return fault and f"{NOT_VALID}: it does not fit {described}, since {fault:.300}"

    def guess(self) -> list[int]:
        """Tokens that may come next. They stop one short of the limit: the last needs no pass."""
        end = min(len(self.prompt) + self.max_tokens, self._n_ctx)
        return self._lookup.guess(self.history, end - len(self.history) - 1) if self._lookup else []

    def _limit_reached(self) -> StopReason | None:
        if self.sampler.finished:  # Only an end token could follow, so no pass is spent on it.
            return "end_of_generation"
        if len(self.history) - len(self.prompt) == self.max_tokens:
            return "max_tokens"
        return "context_full" if len(self.history) == self._n_ctx else None

    def _next_draw(self, logits: NDArray[np.float32]) -> Draw:
        allowed = self._tokenizer._without_suppressed(logits)
        if (allowed is not logits or self.is_constrained) and not math.isfinite(logits.max()):
            return Draw(logits, None, None, 0)  # The fault may lie among the tokens left out.
        return self.sampler._next_draw(allowed, self.history)

    def advance(self, choice: Choice, seconds: float = 0.0) -> str:
        """Take a token whose logits took `seconds`. Returns the text now safe to show."""
        self.seconds.append(seconds)
        self.sampler._take(token := choice.token)
        text = ""
        if token in self._tokenizer.end_ids:
            self.reason = "end_of_generation"
        else:
            self.history.append(token)
            if choice.scores is not None:
                self.scores.append(choice.scores)
            text, self.reason = self._decoder.feed(token), self._limit_reached()
            if self.sampler._matcher and self.sampler._matcher.has_begun:
                self._reply.begin_answer()
        if self.reason:
            text += self._decoder.flush()
        self._reply.add(token, text)
        answer = self._reply.split().answer if self.stops.stops else None
        self._shown.append(self.stops.feed(text, bool(self.reason), answer))
        if self.stops.found:
            self.reason = "stop_string"
        return self._shown[-1]


def choose(
    states: Sequence[GenerationState], rows: Sequence[NDArray[np.float32]], team: Team | None
) -> list[Choice | None]:
    """The next token of each of a batch's states, or None where its logits are not finite."""
    tokens = draw_tokens(list(map(GenerationState._next_draw, states, rows)), team)
    scores: list[TokenScore | None] = [None] * len(tokens)
    if (n_top := states[0].n_top) is not None:
        softmax = Softmax(rows, team, (token or 0 for token in tokens))
        ids, logs = (each.tolist() for each in softmax.best(n_top))
        tops = (list(zip(*row, strict=True)) for row in zip(ids, logs, strict=True))
        scores = list(zip(softmax.logs.tolist(), tops, strict=True))
    return [None if t is None else Choice(t, own) for t, own in zip(tokens, scores, strict=True)]
