"""A metric for one prompt: which logits it needs, and the number that it makes of them."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Gradients, Model, Site, VariantRun
from ember.copies import are_finite
from ember.errors import NotFinite
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.levels import Team
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading
from ember.records.exact_json import plain
from ember.row_tokens import RowToken
from ember.text.probabilities import Softmax, divergences, softmax

Function = Callable[[Floats], float]
#: A prompt's number, its logits, and those of the run to compare with.
Case = tuple[int, Floats, Floats]


class Measure(ABC):
    """A metric for one prompt. Checkpoints of version 1 hash its repr, so that must not change."""

    #: The only tokens whose logits it reads, if it needs no others.
    ids: tuple[int, ...] | None = None
    #: A site whose flat rows it reads in place of the logits. `ids` are then columns of those.
    site: Site | None = None

    @property
    def continuation(self) -> tuple[int, ...]:
        """Tokens that the model must read after the prompt."""
        return ()

    @property
    def n_rows(self) -> int:
        """How many of the last positions' logits it reads."""
        return 1

    def _of(self, logits: Floats) -> float:
        """The value of one case. A class defines either this or its own `of_each`."""
        raise NotImplementedError

    @classmethod
    def of_each(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        """The value of each measure, from its logits and those of the run to compare with.

        Both are [n_rows, ids or vocabulary]. Many come at once, so that threads can share them.
        """
        return [measure._of(logits) for measure, logits, _ in cases]

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Doubles | Floats:
        """The gradient of its value with respect to `logits`."""
        raise EmberError("ember cannot differentiate a function of yours")

    @classmethod
    def to_slopes(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        """As `of_each`, but each case's logits are then overwritten with their `slope`."""
        values = cls.of_each(cases, team)
        for measure, logits, clean in cases:
            logits[...] = measure.slope(logits, clean, team)
        return values

    @abstractmethod
    def describe(self) -> Json:
        """The measure for a file: its `kind`, which is the function that makes it, and its ids."""


@dataclass(frozen=True)
class Difference(Measure):
    ids: tuple[int, int]

    def _of(self, logits: Floats) -> float:
        return float(logits[0, 0] - logits[0, 1])

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Doubles:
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

    def _lead(self, shares: Doubles) -> float:
        return math.fsum([*shares[list(self.right)], *-shares[list(self.wrong)]])

    @classmethod
    def of_each(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        shares = Softmax((logits[0] for _, logits, _ in cases), team).probabilities()
        return [measure._lead(own) for (measure, _, _), own in zip(cases, shares, strict=True)]

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Doubles:
        shares = softmax(logits[0])
        return (shares * (self._signs(len(shares)) - self._lead(shares)))[None]

    def describe(self) -> Json:
        return {"kind": "probability_difference", "right": [*self.right], "wrong": [*self.wrong]}


@dataclass(frozen=True)
class Divergence(Measure):
    @classmethod
    def of_each(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        rows = [clean[0] for _, _, clean in cases], [logits[0] for _, logits, _ in cases]
        return list(map(float, divergences(*rows, team)))

    def slope(self, logits: Floats, clean: Floats, team: Team | None) -> Doubles | Floats:
        own, reference = Softmax([logits[0], clean[0]], team).probabilities()
        return np.array([own - reference])

    def describe(self) -> Json:
        return {"kind": "kl_divergence"}


class OfTokens(Measure):
    """The sum of some tokens' log-probabilities, over a divisor."""

    @abstractmethod
    def predictions(self) -> tuple[Sequence[int], Sequence[int]]:
        """The rows that count, and the token that follows each."""

    @property
    def divisor(self) -> int:
        return 1

    @classmethod
    def _shares(
        cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None
    ) -> tuple[list[float], Softmax]:
        """The values, and the softmax of every row that counts."""
        each = [(logits, *measure.predictions()) for measure, logits, _ in cases]
        counted = (logits[row] for logits, rows, _ in each for row in rows)
        shares = Softmax(counted, team, (t for _, _, tokens in each for t in tokens))
        logs = iter(shares.logs)
        totals = (math.fsum(islice(logs, len(rows))) for _, rows, _ in each)
        return [total / case[0].divisor for total, case in zip(totals, cases, strict=True)], shares

    @classmethod
    def of_each(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        return cls._shares(cases, team)[0]

    @classmethod
    def to_slopes(cls, cases: list[tuple[Self, Floats, Floats]], team: Team | None) -> list[float]:
        (values, shares), divisors, out = cls._shares(cases, team), list[int](), list[Floats]()
        for measure, logits, _ in cases:
            rows, divisor = measure.predictions()[0], measure.divisor
            logits[list(set(range(len(logits))).difference(rows))] = 0.0 / divisor
            divisors += [divisor] * len(rows)
            out += [logits[row] for row in rows]
        shares.write_slopes(divisors, out)
        return values


@dataclass(frozen=True)
class LogProbability(OfTokens):
    answer: tuple[int, ...]

    @property
    def continuation(self) -> tuple[int, ...]:
        return self.answer[:-1]

    @property
    def n_rows(self) -> int:
        return len(self.answer)

    def predictions(self) -> tuple[Sequence[int], Sequence[int]]:
        return range(self.n_rows), self.answer

    def describe(self) -> Json:
        return {"kind": "log_probability", "answer": list(self.answer)}


@dataclass(frozen=True)
class Loss(OfTokens):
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
        return range(len(self.prompt) - 1), self.prompt[1:]

    @property
    def divisor(self) -> int:
        return -len(self.predictions()[0])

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

    def _of(self, logits: Floats) -> float:
        value: object = self.function(logits[0].copy())
        if not isinstance(value, Real):
            raise EmberError(f"a metric must return one number, not {value!r:.80}")
        return float(value)

    def describe(self) -> Json:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return {"kind": "code", "name": str(name)}


class Sloped:
    """A measure as `Model.gradients` takes it. Only a KL divergence reads the `clean` logits."""

    def __init__(self, measure: Measure, clean: Floats | None) -> None:
        self.measure, self.clean = measure, clean
        self.ids, self.site = measure.ids, measure.site
        self.continuation, self.n_rows = measure.continuation, measure.n_rows

    @staticmethod
    def to_slopes(cases: Sequence[tuple[Any, Floats]], team: Team | None) -> list[float]:
        """Each measure's value. Its logits are overwritten with that value's gradient."""
        each = [
            (x.measure, logits, logits if x.clean is None else x.clean[-x.n_rows :])
            for x, logits in cases
        ]
        with np.errstate(all="ignore"):
            return _by_kind(each, lambda kind, own: kind.to_slopes(own, team))


def _by_kind(
    cases: list[tuple[Measure, Floats, Floats]],
    compute: Callable[[type[Measure], list[Any]], list[float]],
) -> list[float]:
    """Each case's value. The measures of one class are computed together."""
    kinds = defaultdict[type[Measure], dict[int, Any]](dict)
    for number, case in enumerate(cases):
        kinds[type(case[0])][number] = case
    found: dict[int, float] = {}
    for kind, own in kinds.items():
        found.update(zip(own, compute(kind, list(own.values())), strict=True))
    return [found[number] for number in range(len(cases))]


@dataclass(frozen=True)
class SlopedMetric:
    """A metric for `Model.gradients` whose measures are already made."""

    measures: list[Sloped]

    def differentiable(self, model: object, prompts: object, clean: object) -> list[Sloped]:
        return self.measures


def require_gradients(measures: Iterable[Measure]) -> None:
    if any(isinstance(measure, OfFunction) for measure in measures):
        raise EmberError("ember cannot differentiate a function of yours: give a built-in metric")


def describe_metric(name: str, measures: Iterable[Measure]) -> Json:
    """The metric as a file has it. Prompts often share a long direction, which is listed once."""
    entries, numbers = [measure.describe() for measure in measures], dict[bytes, int]()
    for entry in entries:
        if "direction" in entry:
            entry["direction"] = numbers.setdefault(entry["direction"].tobytes(), len(numbers))
    directions = {"directions": [plain(np.frombuffer(each)) for each in numbers]} if numbers else {}
    return {"name": name, "by_prompt": entries, **directions}


def site_of(measures: Iterable[Measure]) -> Site | None:
    """The site that these measures read, or None for the logits. They must agree on it."""
    sites = list(dict.fromkeys(measure.site for measure in measures))
    if len(sites) > 1:
        first, second = (site or "the logits" for site in sites[:2])
        raise EmberError(f"the metrics of one job must read one site, not {first} and {second}")
    return sites[0] if sites else None


def width_at(model: Model, site: Site | None) -> int:
    """How many numbers a flat row of that site has, or one of the logits."""
    return math.prod(size or 0 for size in model.site_shape(site or "after_logits"))


def reaching(model: Model, sites: Iterable[Site], measures: Iterable[Measure]) -> list[Site]:
    """The sites that do not come after the measures' own. The others cannot matter."""
    end, order = site_of(measures), model.sites
    earlier = set(order[: order.index(end) + 1] if end else order)
    return [site for site in sites if site in earlier]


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
        return model.run_variants(
            prompts,
            variants,
            experiment,
            continuations=[each.continuation for each in self.measures],
            logits=max(each.n_rows - len(each.continuation) for each in self.measures),
            tokens=self.ids,
            capture=capture,
            output=site_of(self.measures),
        )

    def value(self, prompt: int, logits: Floats, clean: Floats) -> float:
        return self.values([(prompt, logits, clean)], None)[0]

    def values(self, cases: Iterable[Case], team: Team | None) -> list[float]:
        each = []
        for prompt, logits, clean in cases:
            measure, index = self.measures[prompt], self._indices[prompt]
            each.append((measure, logits[index], clean[index]))
        finite = are_finite([np.ascontiguousarray(own, np.float32) for _, own, _ in each], team)
        for (measure, own, _), is_finite in zip(each, finite, strict=True):
            if not is_finite and np.isnan(own.max()):
                read = f"values at {measure.site}" if measure.site else "logits"
                raise NotFinite(f"the {read} are not finite")
        return _by_kind(each, lambda kind, own: kind.of_each(own, team))

    @cached_property
    def _indices(self) -> list[tuple[slice, slice | NDArray[np.intp]]]:
        """For each measure, the rows and the columns that it reads."""
        column_of = {token: column for column, token in enumerate(self.ids or ())}

        def columns(ids: tuple[int, ...] | None) -> slice | NDArray[np.intp]:
            if ids is None:
                return slice(None)
            return np.array([column_of[x] for x in ids] if self.ids else ids, np.intp)

        return [(slice(-each.n_rows, None), columns(each.ids)) for each in self.measures]
