"""What a sweep measures: one number from the logits at a prompt's last position."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ember.errors import EmberError, check_ids
from ember.api.model import Model
from ember.backends.protocol import Floats
from ember.text.probabilities import kl_of_logits

Answers = int | str | Iterable[int | str]
Function = Callable[[Floats], float]


class Measure(ABC):
    """A metric for one prompt. With `ids`, it is given those tokens' logits alone."""

    ids: tuple[int, ...] | None = None

    @abstractmethod
    def of(self, logits: Floats, clean: Floats) -> float: ...


@dataclass(frozen=True)
class Difference(Measure):
    ids: tuple[int, int]

    def of(self, logits: Floats, clean: Floats) -> float:
        return float(logits[0] - logits[1])


class _Divergence(Measure):
    def of(self, logits: Floats, clean: Floats) -> float:
        return kl_of_logits(clean, logits)


@dataclass(frozen=True)
class _Call(Measure):
    function: Function

    def of(self, logits: Floats, clean: Floats) -> float:
        value: object = self.function(logits.copy())
        if not isinstance(value, Real):
            raise EmberError(f"a metric must return one number, not {value!r:.80}")
        return float(value)


@dataclass(frozen=True)
class Metric:
    """Made by `logit_difference` or `kl_divergence`."""

    name: str
    _answers: tuple[list[int | str], list[int | str]] | None = None


AnyMetric = Metric | Function | Sequence[Function]


def logit_difference(right: Answers, wrong: Answers) -> Metric:
    """The right token's logit minus the wrong one's. Give one of each, or one for every prompt.

    A token is an id, or text such as " Mary" that is a single token.
    """
    first, second = (
        list(side) if isinstance(side, Iterable) and not isinstance(side, str) else [side]
        for side in (right, wrong)
    )
    return Metric("logit difference", (first, second))


def kl_divergence() -> Metric:
    """KL(clean || changed) in nats, over the whole vocabulary."""
    return Metric("KL divergence")


def token_of(model: Model, answer: int | str) -> int:
    if not isinstance(answer, str):
        return check_ids([answer], model.info.vocab_size)[0]
    ids = model.tokenize(answer, add_bos=False)
    if len(ids) > 1 and not model.tokenizer._labels(ids)[0].strip() and answer[0] == " ":
        ids = ids[1:]  # SentencePiece adds a space of its own.
    if len(ids) != 1:
        pieces = model.tokenizer._labels(ids)
        raise EmberError(f"the answer {answer!r} must be one token, but it is {pieces}")
    return ids[0]


def _for_each(name: str, given: Sequence[object], n_prompts: int) -> list[int]:
    if len(given) not in (1, n_prompts):
        raise EmberError(f"there are {n_prompts} prompt(s), but {len(given)} {name}")
    return list(range(n_prompts)) if len(given) == n_prompts else [0] * n_prompts


def measures(model: Model, metric: AnyMetric, n_prompts: int) -> list[Measure]:
    if isinstance(metric, Metric):
        if metric._answers is None:
            return [_Divergence()] * n_prompts
        right, wrong = (
            [token_of(model, side[i]) for i in _for_each(name, side, n_prompts)]
            for name, side in zip(("right answers", "wrong answers"), metric._answers, strict=True)
        )
        return [Difference(pair) for pair in zip(right, wrong, strict=True)]
    functions = list(metric) if isinstance(metric, Sequence) else [metric]
    if not all(map(callable, functions)) or kl_divergence in functions:  # type: ignore[comparison-overlap]
        raise EmberError(
            "a metric is logit_difference(...), kl_divergence(), a function of the last logits, "
            f"or a list of functions, not {metric!r}"
        )
    return [_Call(functions[i]) for i in _for_each("functions", functions, n_prompts)]


def name_of(metric: AnyMetric) -> str:
    return metric.name if isinstance(metric, Metric) else "metric"


def wanted_ids(chosen: Sequence[Measure]) -> tuple[int, ...] | None:
    """The tokens whose logits these measures read, in order of id. None means all."""
    if any(measure.ids is None for measure in chosen):
        return None
    return tuple(sorted({token for measure in chosen for token in measure.ids or ()}))


def measured(measure: Measure, ids: tuple[int, ...] | None, logits: Floats, clean: Floats) -> float:
    """Both rows have the logits of `ids`."""
    own = slice(None) if ids is None else np.searchsorted(ids, measure.ids or ())
    return measure.of(logits[own], clean[own])
