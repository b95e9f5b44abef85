"""One sequence and its KV cache, fed a few tokens at a time."""

import threading
from collections.abc import Iterable

from ember.errors import EmberError, one_of, whole_number
from ember.experiments.protocol import Experiment
from ember.runtime.backend import Backend, Floats
from ember.runtime.batch import LOGITS, Logits, check_prompt, evaluate, make_span
from ember.runtime.hooks import Hooks


class Context:
    """Made by `Model.context`. Its cache grows with the tokens that it is given."""

    def __init__(self, backend: Backend, n_ctx: int | None) -> None:
        limit = backend.plan.info.context_length
        self._n_ctx = limit if n_ctx is None else min(whole_number("n_ctx", n_ctx, 1), limit)
        self._plan = backend.plan
        self._session = backend.session()
        self._tokens: list[int] = []
        self._busy = threading.Lock()

    @property
    def n_ctx(self) -> int:
        """The most tokens it can hold: what was asked for, or the model's limit if that is less."""
        return self._n_ctx

    @property
    def tokens(self) -> list[int]:
        """The ids in the cache."""
        return list(self._tokens)

    def decode(
        self, ids: Iterable[int], *, logits: Logits = "last", experiment: Experiment | None = None
    ) -> Floats:
        """Append `ids` and return logits, [rows, vocabulary]. On any error nothing is appended.

        An experiment's phase is "decode" for one token after others, and otherwise "prefill".
        """
        one_of("logits", logits, LOGITS)
        return self._append(ids, logits, Hooks(self._plan, experiment))

    def _append(self, ids: Iterable[int], logits: Logits, hooks: Hooks) -> Floats:
        if not self._busy.acquire(blocking=False):
            raise EmberError("this context is already running: give each thread its own")
        try:
            start = len(self._tokens)
            tokens = check_prompt(ids, self._plan.info, start, self._n_ctx)
            if not start:
                hooks.before_prefill([tokens])
            [result] = evaluate(
                self._session,
                [make_span(0, start, tokens, logits)],
                hooks,
                "decode" if start and len(tokens) == 1 else "prefill",
                keep_cache=True,
            )
            self._tokens += tokens
            return result
        finally:
            self._busy.release()
