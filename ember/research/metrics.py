"""What a sweep measures: one number from the logits of a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ember import EmberError, Model, Prompt, Run
from ember.errors import brief, check_ids, warn
from ember.experiments import AnyExperiment, PerPrompt
from ember.research.arrays import Floats
from ember.research.measures import (
    Difference,
    Divergence,
    Function,
    LogProbability,
    Loss,
    Measure,
    OfFunction,
    ProbabilityDifference,
    Reading,
    Sloped,
    wanted_ids,
)

Token = int | str
Tokens = Token | Iterable[Token] | PerPrompt[Token]
TokenSet = Iterable[Token] | PerPrompt[Iterable[Token]]
Answer = Token | Iterable[int]

_DIFFERENCE, _DIVERGENCE = "logit difference", "KL divergence"
_LOG_PROBABILITY, _LOSS = "log-probability", "loss"
_PROBABILITIES = "probability difference"
#: The name of a user's function, or of a list of metrics.
UNNAMED = "metric"


@dataclass(frozen=True)
class Metric:
    """Made by `logit_difference`, `log_probability`, `loss` and the like."""

    name: str
    #: For each argument of that function: one item for all prompts, or one for each.
    _answers: tuple[list[Any], ...] = ()

    def __repr__(self) -> str:
        answers = " against ".join(map(brief, self._answers))
        return f"<Metric: {self.name} of {answers}>" if answers else f"<Metric: {self.name}>"

    def __call__(
        self,
        subject: Model | Run | ArrayLike,
        prompt: Prompt | None = None,
        experiment: AnyExperiment = None,
        *,
        clean: Run | ArrayLike | None = None,
        model: Model | None = None,
    ) -> float:
        """The metric of one run: `metric(run)`, `metric(logits)` or `metric(model, prompt)`.

        The last form runs the model, under any `experiment`. `kl_divergence` then compares with
        the run without it, and in the other forms with `clean`. Bare logits need `model` if an
        answer is text.
        """
        if isinstance(subject, Model):
            if prompt is None:
                raise EmberError("a metric that is given a model needs a prompt too")
            ids = subject.encode(prompt)
            measures = self._measures(subject, [ids])
            reading = Reading(measures, wanted_ids(measures))
            without, under = reading.runs(subject, [ids], [experiment], None)
            return reading.value(0, under.logits, without.logits)
        if prompt is not None or experiment is not None:
            raise EmberError("a prompt and an experiment go with a model: metric(model, prompt)")
        logits, tokens = _logits_of(subject), subject.tokens if isinstance(subject, Run) else []
        model = subject.model if isinstance(subject, Run) and model is None else model
        if self.name == _LOSS and len(logits) != len(tokens):
            raise EmberError('the loss needs a run that was made with logits="all"')
        [measure] = self._measures(model, [tokens], logits.shape[1])
        if measure.continuation:
            raise EmberError("a run has not read this many-token answer: use metric(model, prompt)")
        if self.name == _DIVERGENCE and clean is None:
            raise EmberError("a KL divergence needs the run to compare with: give clean=")
        reference = logits if clean is None else _logits_of(clean)
        if reference.shape[1] != logits.shape[1]:
            raise EmberError("the clean logits are of another vocabulary")
        return Reading([measure], None).value(0, logits, reference)

    def differentiable(self, model: Model, prompts: list[list[int]], clean: Any) -> list[Sloped]:
        """What `Model.gradients` needs of this metric, for each of `prompts` on `model`.

        `clean` has a run, or logits, for each prompt.
        """
        measures = self._measures(model, prompts)
        if (clean is None) == (self.name == _DIVERGENCE):
            raise EmberError("clean= goes with kl_divergence, which has no gradient without it")
        if clean is None:
            return [Sloped(measure, None) for measure in measures]
        each = list(map(_logits_of, _for_each("clean runs", list(clean), len(prompts))))
        if any(logits.shape[1] != model.info.vocab_size for logits in each):
            raise EmberError("the clean logits are of another vocabulary")
        return list(map(Sloped, measures, each))

    def _measures(
        self, model: Model | None, prompts: list[list[int]], vocab_size: int = 0
    ) -> list[Measure]:
        size = vocab_size or (model.info.vocab_size if model else 0)
        if self.name == _DIFFERENCE:
            right, wrong = (
                [token_of(model, each, size) for each in _for_each(name, side, len(prompts))]
                for name, side in zip(
                    ("right answers", "wrong answers"), self._answers, strict=True
                )
            )
            return [Difference(pair) for pair in zip(right, wrong, strict=True)]
        if self.name == _LOG_PROBABILITY:
            [answers] = self._answers
            if len(answers) == 1 and _are_ids(answers[0]) and 1 < len(answers[0]) == len(prompts):
                warn(
                    f"these {len(prompts)} ids are read as the tokens of one answer. For one id "
                    "for each prompt, write PerPrompt(ids); [ids] keeps this reading"
                )
            each = _for_each("answers", answers, len(prompts))
            return [LogProbability(tuple(_tokens_of(model, answer, size))) for answer in each]
        if self.name == _PROBABILITIES:
            sides = (_for_each("sets of answers", side, len(prompts)) for side in self._answers)
            return [_between_sets(model, a, b, size) for a, b in zip(*sides, strict=True)]
        if self.name == _LOSS:
            if min(map(len, prompts)) < 2:
                raise EmberError("a loss needs two tokens or more: one to read and one to predict")
            return [Loss(tuple(map(int, prompt))) for prompt in prompts]
        return [Divergence()] * len(prompts)


AnyMetric = Metric | Function | Sequence[Metric | Function]


def _logits_of(given: object) -> Floats:
    try:
        logits = np.array(given.logits if isinstance(given, Run) else given, np.float32, ndmin=2)
    except (TypeError, ValueError):
        logits = np.zeros(0, np.float32)
    if logits.ndim != 2 or not logits.size:
        raise EmberError(f"expected a model, a run with logits, or logits, not {given!r:.80}")
    return logits


def _listed(given: object) -> list[Any]:
    if isinstance(given, PerPrompt):
        return list(given.values)
    is_one = isinstance(given, str) or getattr(given, "ndim", 1) == 0
    return list(given) if isinstance(given, Iterable) and not is_one else [given]


class _BareIds(tuple[int, ...]):
    """Ids that were given as a flat list, which could also have been meant one for each prompt."""


def _are_ids(answer: object) -> bool:
    return isinstance(answer, _BareIds)


def logit_difference(right: Tokens, wrong: Tokens) -> Metric:
    """The right token's logit minus the wrong one's, at the prompt's last position.

    Give one of each, or a list with one for each prompt. A token is an id, or text such as " Mary"
    that is a single token.
    """
    return Metric(_DIFFERENCE, (_listed(right), _listed(wrong)))


def log_probability(answer: Answer | Iterable[Answer] | PerPrompt[Answer]) -> Metric:
    """The log-probability of an answer after the prompt, in nats: the sum over its tokens.

    An answer is text such as " Kuala Lumpur", or ids. Give one, or a list with one for each prompt.
    """
    answers = _listed(answer)
    if not isinstance(answer, PerPrompt) and all(isinstance(each, Integral) for each in answers):
        answers = [_BareIds(answers)]
    return Metric(_LOG_PROBABILITY, (answers,))


def probability_difference(right: TokenSet, wrong: TokenSet) -> Metric:
    """The probability of any of the `right` tokens, minus that of any of the `wrong` ones.

    Each side is a list of tokens for all prompts, or a PerPrompt of such lists.
    """
    sides = (side.values if isinstance(side, PerPrompt) else [side] for side in (right, wrong))
    return Metric(_PROBABILITIES, tuple(list(map(_listed, side)) for side in sides))


def _between_sets(
    model: Model | None, right: list[Token], wrong: list[Token], vocab_size: int
) -> Measure:
    first, second = (
        {token_of(model, each, vocab_size) for each in side} for side in (right, wrong)
    )
    if not first or first & second:
        raise EmberError("a probability difference needs a right token, and none on both sides")
    return ProbabilityDifference(tuple(sorted(first)), tuple(sorted(second)))


def loss() -> Metric:
    """The mean negative log-probability of each of the prompt's tokens but the first, in nats."""
    return Metric(_LOSS)


def kl_divergence() -> Metric:
    """KL(clean || changed) at the prompt's last position, in nats, over the whole vocabulary."""
    return Metric(_DIVERGENCE)


def _tokens_of(model: Model | None, answer: object, vocab_size: int) -> list[int]:
    if not isinstance(answer, str):
        ids = check_ids(_listed(answer), vocab_size)
    elif model is None:
        raise EmberError(f"the answer {answer!r} is text, which needs a tokenizer: give model=")
    else:
        ids = model.tokenizer.encode_continuation(answer)
    if not ids:
        raise EmberError("an answer is empty")
    return ids


def token_of(model: Model | None, answer: Token, vocab_size: int) -> int:
    if model is None or not isinstance(answer, str):
        return _tokens_of(model, answer if isinstance(answer, str) else [answer], vocab_size)[0]
    ids = model.tokenize(answer, add_bos=False)
    pieces = model.tokenizer.labels(ids)
    if len(ids) > 1 and not pieces[0].strip() and answer[0] == " ":
        ids, pieces = ids[1:], pieces[1:]  # SentencePiece adds a space of its own.
    if len(ids) != 1:
        raise EmberError(
            f"the answer {answer!r} must be one token, but it is {pieces}. "
            "log_probability takes longer answers"
        )
    return ids[0]


def _for_each(name: str, given: Sequence[Any], n_prompts: int) -> list[Any]:
    if len(given) not in (1, n_prompts):
        raise EmberError(f"there are {n_prompts} prompt(s), but {len(given)} {name}")
    return list(given) if len(given) == n_prompts else [given[0]] * n_prompts


def measures_for(model: Model, metric: AnyMetric, prompts: list[list[int]]) -> list[Measure]:
    if isinstance(metric, Metric):
        return metric._measures(model, prompts)
    listed: list[Any] = list(metric) if isinstance(metric, Sequence) else [metric]
    makers = logit_difference, probability_difference, log_probability, loss, kl_divergence
    if not all(callable(each) and each not in makers for each in listed):
        raise EmberError(
            "a metric is logit_difference(...), log_probability(...), loss(), kl_divergence(), a "
            f"function of the last logits, or a list with one for each prompt, not {metric!r}"
        )
    return [
        each._measures(model, [prompt])[0] if isinstance(each, Metric) else OfFunction(each)
        for each, prompt in zip(_for_each("functions", listed, len(prompts)), prompts, strict=True)
    ]


def name_of(metric: AnyMetric) -> str:
    return metric.name if isinstance(metric, Metric) else UNNAMED
