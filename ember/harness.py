"""A back end for EleutherAI's lm-evaluation-harness. It needs the `lm-eval` extra."""

import warnings
from typing import Any

from ember.errors import EmberError
from ember.experiments.protocol import Experiment
from ember.api.model import Model
from ember.text.sampling import SamplerChain

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise EmberError('ember.harness needs an extra: pip install ".[lm-eval]" in a clone') from error

__all__ = ["HarnessModel"]


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Pass one as `model=` to `lm_eval.simple_evaluate`. Every request runs under `experiment`."""

    def __init__(
        self, model: Model, experiment: Experiment | None = None, max_length: int | None = None
    ) -> None:
        super().__init__()
        self._model, self._experiment = model, experiment
        self.max_length = model.context(max_length).n_ctx

    @property
    def eot_token_id(self) -> int:
        if (eos := self._model.tokenizer._vocabulary.eos) is None:
            raise EmberError("the harness needs an end-of-text token, and this model declares none")
        return eos

    @property
    def prefix_token_id(self) -> int:
        bos = self._model.tokenizer.bos_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        return self._model.tokenize(string, add_bos=False if add_special_tokens is False else None)

    def _fitted(self, context: list[int], room: int) -> list[int]:
        """The harness expects a context that is too long to lose its start."""
        if room < 1:
            raise EmberError(
                f"a request leaves no room for its context in {self.max_length} tokens"
            )
        if len(context) > room:
            warnings.warn(f"a context was cut to fit {self.max_length} tokens", stacklevel=1)
        return context[-room:]

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        context = self._fitted(context, self.max_length + 1 - len(continuation))
        score = self._model.score(context, self._experiment, continuation=continuation)
        return score.total, bool((score.ranks == 1).all())

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return [self._score(context, continuation) for _, context, continuation in requests]

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        def total(text: str) -> float:
            ids = self._model.tokenize(text, add_bos=False)  # The prefix token is the BOS.
            windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return sum(self._score(*make_disjoint_window(window))[0] for window in windows)

        return [total(*request.args) for request in requests]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _generate(self, text: str, given: dict[str, Any]) -> str:
        options = dict(given)
        until = options.pop("until", ())
        max_tokens = options.pop("max_gen_toks", options.pop("max_new_tokens", 256))
        temperature = options.pop("temperature", 0.0)
        sampled = options.pop("do_sample", temperature > 0)
        chain = SamplerChain().temperature(temperature or 1.0)
        if k := options.pop("top_k", None):
            chain = chain.top_k(k)
        chain = chain.top_p(options.pop("top_p", 1.0))
        if options:
            raise EmberError(f"the task's generation options {sorted(options)} are not implemented")
        ids = self._fitted(self._model.tokenize(text), self.max_length - max_tokens)
        sampler = chain if sampled else None
        return self._model.complete(ids, max_tokens, sampler, until, None, self._experiment).text
