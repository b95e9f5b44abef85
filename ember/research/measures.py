"""A metric for one prompt: which logits it needs, and the number that it makes of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ember import EmberError, Gradients, Model, Site, VariantRun
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading
from ember.row_tokens import RowToken
from ember.text.probabilities import kl_of_logits, log_probabilities, softmax

Function = Callable[[Floats], float]


class Measure(ABC):
    """Checkpoints of version 1 hash the repr of a built-in measure, so that must not change."""

    #: The only tokens whose logits it reads, if it needs no others.
    ids: tuple[int, ...] | None = None

    @property
    def continuation(self) -> tuple[int, ...]:
        """Tokens that the model must read after the prompt."""
        return ()

    @property
    def n_rows(self) -> int:
        """How many of the last positions' logits it reads."""
        return 1

    @abstractmethod
    def of(self, logits: Floats, clean: Floats) -> float:
        """Both are [n_rows, ids or vocabulary]. `clean` is of the run to compare with."""

    @abstractmethod
    def slope(self, logits: Floats, clean: Floats) -> Doubles | Floats:
        """The gradient of `of` with respect to `logits`."""

    @abstractmethod
    def describe(self) -> Json:
        """For a result file: its `kind`, which is the function that makes it, and its token ids."""


@dataclass(frozen=True)
class Difference(Measure):
    ids: tuple[int, int]

    def of(self, logits: Floats, clean: Floats) -> float:
        return float(logits[0, 0] - logits[0, 1])

    def slope(self, logits: Floats, clean: Floats) -> Doubles:
        return np.array([[1.0, -1.0]])

    def describe(self) -> Json:
        return {"kind": "logit_difference", "right": [self.ids[0]], "wrong": [self.ids[1]]}


@dataclass(frozen=True)
class ProbabilityDifference(Measure):
    right: tuple[int, ...]
    wrong: tuple[int, ...]

    def _signs(self, size: int) -> Doubles:
        signs = np.zeros(size)
        signs[list(self.right)], signs[list(self.wrong)] = 1, -1
        return signs

    def of(self, logits: Floats, clean: Floats) -> float:
        terms = softmax(logits[0]) * self._signs(logits.shape[1])
        return math.fsum(terms[[*self.right, *self.wrong]])

    def slope(self, logits: Floats, clean: Floats) -> Doubles:
        return (softmax(logits[0]) * (self._signs(logits.shape[1]) - self.of(logits, clean)))[None]

    def describe(self) -> Json:
        return {"kind": "probability_difference", "right": [*self.right], "wrong": [*self.wrong]}


@dataclass(frozen=True)
class Divergence(Measure):
    def of(self, logits: Floats, clean: Floats) -> float:
        return kl_of_logits(clean[0], logits[0])

    def slope(self, logits: Floats, clean: Floats) -> Doubles:
        return (softmax(logits[0]) - softmax(clean[0]))[None]

    def describe(self) -> Json:
        return {"kind": "kl_divergence"}


def _total_log_probability(logits: Floats, rows: Iterable[int], tokens: Iterable[int]) -> float:
    pairs = zip(rows, tokens, strict=True)
    return math.fsum(log_probabilities(logits[row], token, 0)[0] for row, token in pairs)


def _slope_of_total(logits: Floats, rows: Iterable[int], tokens: Iterable[int], by: int) -> Floats:
    """The slope of the total divided `by` a number. Only one row at a time is float64."""
    slope = np.full(logits.shape, 0.0 / by, np.float32)
    for row, token in zip(rows, tokens, strict=True):
        own = -softmax(logits[row])
        own[token] += 1
        slope[row] = own / by
    return slope


@dataclass(frozen=True)
class LogProbability(Measure):
    answer: tuple[int, ...]

    @property
    def continuation(self) -> tuple[int, ...]:
        return self.answer[:-1]

    @property
    def n_rows(self) -> int:
        return len(self.answer)

    def of(self, logits: Floats, clean: Floats) -> float:
        return _total_log_probability(logits, range(self.n_rows), self.answer)

    def slope(self, logits: Floats, clean: Floats) -> Floats:
        return _slope_of_total(logits, range(self.n_rows), self.answer, 1)

    def describe(self) -> Json:
        return {"kind": "log_probability", "answer": list(self.answer)}


@dataclass(frozen=True)
class Loss(Measure):
    prompt: tuple[int, ...]

    @staticmethod
    def of_prompt(ids: Sequence[int]) -> "Loss":
        has_media = not is_first_reading() and any(isinstance(t, RowToken) for t in ids)
        rows = tuple(i for i, token in enumerate(ids[1:]) if not isinstance(token, RowToken))
        tokens = tuple(map(int, ids))
        loss = LossOfText(tokens, rows) if has_media else Loss(tokens)
        if not loss.predictions()[0]:
            raise EmberError("a loss needs two tokens or more: one to read and one to predict")
        return loss

    @property
    def n_rows(self) -> int:
        return len(self.prompt)

    def predictions(self) -> tuple[Sequence[int], Sequence[int]]:
        """The rows that count, and the token that follows each."""
        return range(len(self.prompt) - 1), self.prompt[1:]

    def of(self, logits: Floats, clean: Floats) -> float:
        rows, tokens = self.predictions()
        return -_total_log_probability(logits, rows, tokens) / len(rows)

    def slope(self, logits: Floats, clean: Floats) -> Floats:
        rows, tokens = self.predictions()
        return _slope_of_total(logits, rows, tokens, -len(rows))

    def describe(self) -> Json:
        return {"kind": "loss"}


@dataclass(frozen=True)
class LossOfText(Loss):
    """The loss of a prompt with media, whose placeholders no model is meant to predict."""

    rows: tuple[int, ...]

    def predictions(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.rows, [self.prompt[row + 1] for row in self.rows]


@dataclass(frozen=True)
class OfFunction(Measure):
    function: Function

    def of(self, logits: Floats, clean: Floats) -> float:
        value: object = self.function(logits[0].copy())
        if not isinstance(value, Real):
            raise EmberError(f"a metric must return one number, not {value!r:.80}")
        return float(value)

    def slope(self, logits: Floats, clean: Floats) -> Doubles:
        raise EmberError("ember cannot differentiate a function of yours")

    def describe(self) -> Json:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return {"kind": "code", "name": str(name)}


@dataclass(frozen=True)
class Sloped:
    """A measure as `Model.gradients` takes it. Only a KL divergence reads the `clean` logits."""

    measure: Measure
    clean: Floats | None

    @property
    def ids(self) -> tuple[int, ...] | None:
        return self.measure.ids

    @property
    def continuation(self) -> tuple[int, ...]:
        return self.measure.continuation

    @property
    def n_rows(self) -> int:
        return self.measure.n_rows

    def value_and_slope(self, logits: Floats) -> tuple[float, Floats]:
        both = logits, logits if self.clean is None else self.clean[-self.n_rows :]
        with np.errstate(all="ignore"):
            return self.measure.of(*both), np.asarray(self.measure.slope(*both), np.float32)


@dataclass(frozen=True)
class Chosen:
    """A metric for `Model.gradients` whose measures are already made."""

    measures: list[Sloped]

    def differentiable(self, model: object, prompts: object, clean: object) -> list[Sloped]:
        return self.measures


def require_gradients(measures: Iterable[Measure]) -> None:
    if any(isinstance(measure, OfFunction) for measure in measures):
        raise EmberError("ember cannot differentiate a function of yours: give a built-in metric")


def describe_metric(name: str, measures: Iterable[Measure]) -> Json:
    return {"name": name, "by_prompt": [measure.describe() for measure in measures]}


def answers_of(measures: Iterable[Measure]) -> list[tuple[int, ...]]:
    """The tokens that are read after each prompt."""
    return [each.continuation for each in measures]


def with_answer(found: Gradients, site: Site, kind: str = "captures") -> Floats:
    """A site's gradient, or its `activations`, for the prompt's rows and then the answer's."""
    rows: Floats = getattr(found, kind)[site]
    return np.concatenate([rows, getattr(found.answer, kind)[site]]) if found.answer else rows


def wanted_ids(measures: Iterable[Measure]) -> tuple[int, ...] | None:
    """The tokens whose logits these measures read, in order of id. None means all."""
    each = [measure.ids for measure in measures]
    return None if None in each else tuple(sorted({token for ids in each for token in ids or ()}))


@dataclass(frozen=True)
class Reading:
    """Computes each prompt's measure from logits that have only the columns `ids`, or all."""

    measures: Sequence[Measure]
    ids: tuple[int, ...] | None

    @classmethod
    def of(cls, measures: Sequence[Measure]) -> "Reading":
        return cls(measures, wanted_ids(measures))

    def runs(
        self,
        model: Model,
        prompts: list[list[int]],
        variants: Sequence[AnyExperiment],
        experiment: AnyExperiment,
        capture: Iterable[str] = (),
    ) -> Iterator[VariantRun]:
        """`Model.run_variants`, with the logits that the measures need."""
        reads_prompt = any(each.n_rows > 1 + len(each.continuation) for each in self.measures)
        return model.run_variants(
            prompts,
            variants,
            experiment,
            continuations=[each.continuation for each in self.measures],
            logits="all" if reads_prompt else "last",
            tokens=self.ids,
            capture=capture,
        )

    def value(self, prompt: int, logits: Floats, clean: Floats) -> float:
        measure = self.measures[prompt]
        columns: slice | list[int] = slice(None)
        if measure.ids is not None:
            columns = list(measure.ids if self.ids is None else map(self.ids.index, measure.ids))
        own, reference = logits[-measure.n_rows :, columns], clean[-measure.n_rows :, columns]
        if np.isnan(own.max()):
            raise EmberError("the logits are not finite")
        return measure.of(own, reference)
