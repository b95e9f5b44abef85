"""What a sweep measures: one number from the logits of a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from inspect import isfunction
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ember import EmberError, Model, Prompt, Run
from ember.api.access import reader_of, team_of
from ember.api.prompts import Answer, Positions, Prompts, is_id
from ember.api.reader import Reader
from ember.errors import brief, check_ids, naming
from ember.experiments import AnyExperiment, PerPrompt
from ember.plan.values import Floats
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
    site_of,
)
from ember.research.span_measures import Averaged, LossAt, MeanLogit, predicted
from ember.text.encoded import Encoded
from ember.text.regions import require_same_roles, select

Token = int | str
Tokens = Token | Iterable[Token] | PerPrompt[Token]
TokenSet = Iterable[Token] | PerPrompt[Iterable[Token]]

_DIFFERENCE, _DIVERGENCE = "logit difference", "KL divergence"
_LOG_PROBABILITY, _LOSS = "log-probability", "loss"
_PROBABILITIES, _MEAN_LOGIT = "probability difference", "mean logit"
#: The name of a user's function, or of a list of metrics.
UNNAMED = "metric"


@dataclass(frozen=True)
class Metric:
    """What a job measures. `logit_difference`, `log_probability`, `loss` and the like make one."""

    name: str
    #: For each argument of that function: one item for all prompts, or one for each.
    _answers: tuple[list[Any], ...] = ()
    #: Whether the one answer was a flat list of ids, which may have been meant one for each prompt.
    _is_flat: bool = False
    #: The positions that it is a mean over: one item for all prompts, or one for each.
    _positions: tuple[Any, ...] = ()
    #: Whether it reads the row before each of those, where that position's token is predicted.
    _is_predicting: bool = False

    def __repr__(self) -> str:
        answers = " against ".join(map(brief, self._answers))
        at = f" at {', '.join(map(brief, self._positions)):.200}" if self._positions else ""
        return f"<Metric: {self.name}{' of ' if answers else ''}{answers}{at}>"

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
            ids, measures = measured(subject, reader_of(subject).one(prompt), self)
            reading = Reading.of(measures)
            without, under = reading.runs(subject, ids, [experiment], None)
            return reading.values([(0, under.logits, without.logits)], team_of(subject))[0]
        if prompt is not None or experiment is not None:
            raise EmberError("a prompt and an experiment go with a model: metric(model, prompt)")
        return self._of_run(subject, clean, model)

    def _of_run(self, subject: object, clean: object, model: Model | None) -> float:
        logits, tokens = _logits_of(subject), subject.tokens if isinstance(subject, Run) else []
        model = subject.model if isinstance(subject, Run) and model is None else model
        if (self.name == _LOSS or self._positions) and len(logits) != len(tokens):
            raise EmberError(f'this {self.name} needs a run that was made with logits="all"')
        [measure] = self._measures(model, [tokens], logits.shape[1])
        if measure.continuation:
            raise EmberError("a run has not read this many-token answer: use metric(model, prompt)")
        if self.name == _DIVERGENCE and clean is None:
            raise EmberError("a KL divergence needs the run to compare with: give clean=")
        reference = (
            logits if clean is None else clean_logits(clean, measure, tokens, logits.shape[1])
        )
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
        cases = zip(
            for_each("clean runs", list(clean), len(prompts)), measures, prompts, strict=True
        )
        each = (clean_logits(*case, model.info.vocab_size) for case in cases)
        return list(map(Sloped, measures, each))

    def _of_each(self, n_prompts: int) -> list[list[list[Any]]]:
        """For each prompt and each argument, the answers: a set of tokens, or else just one."""
        if self._is_flat and 1 < len(self._answers[0][0]) == n_prompts:
            raise EmberError(
                f"these {n_prompts} ids could be one answer, or one for each prompt. For one each, "
                "write PerPrompt(ids). For one answer of several tokens, write [ids]"
            )
        names = ["answers"] if len(self._answers) == 1 else ["right answers", "wrong answers"]
        sides = [for_each(*side, n_prompts) for side in zip(names, self._answers, strict=False)]
        are_sets = self.name == _PROBABILITIES
        return [[s[i] if are_sets else [s[i]] for s in sides] for i in range(n_prompts)]

    def read(
        self, reader: Reader, cases: Sequence[Sequence[Encoded]]
    ) -> tuple[list[list[list[int]]], Metric]:
        """The ids of each case (a prompt or a pair), and this metric with ids for answers."""
        if not self._answers:
            return [[prompt.ids for prompt in case] for case in cases], self
        single, ids = self.name != _LOG_PROBABILITY, []
        columns = tuple(list[Any]() for _ in self._answers)
        for number, (case, sides) in enumerate(zip(cases, self._of_each(len(cases)), strict=True)):
            with naming(f"prompt {number}") if len(cases) > 1 else nullcontext():
                found = reader.answered(case, list(chain.from_iterable(sides)), single=single)
                if not all(found.answers):
                    raise EmberError("an answer is empty")
            ids.append(found.prompts)
            answers = iter([own[0] if single else own for own in found.answers])
            for column, side in zip(columns, sides, strict=True):
                own = list(islice(answers, len(side)))
                column.append(own if self.name == _PROBABILITIES else own[0])
        return ids, replace(self, _answers=columns, _is_flat=False)

    def _after_ids(self, model: Model | None, prompts: list[list[int]]) -> Metric:
        """This metric with ids for answers, after prompts that cannot change. They may be empty."""
        each = self._of_each(len(prompts))
        texts = [one for sides in each for side in sides for one in side if isinstance(one, str)]
        if not texts:
            return self
        if model is None:
            raise EmberError(
                f"the answer {texts[0]!r} is text, which needs a tokenizer: give model="
            )
        if not all(prompts) and (bare := [text for text in texts if text[:1].isalnum()]):
            raise EmberError(
                f"logits do not show whether a space comes before {bare[0]!r}: give the run, or "
                "write the space, or give the answer's id"
            )
        reader = reader_of(model)
        return self.read(reader, [[reader.one(ids, any_length=True)] for ids in prompts])[1]

    def _measures(
        self, model: Model | None, prompts: list[list[int]], vocab_size: int = 0
    ) -> list[Measure]:
        if not self._positions:
            return self._plain_measures(model, prompts, vocab_size)
        if self.name in (_LOSS, _MEAN_LOGIT):
            return self._at_positions([], prompts)
        return self._at_positions(self._plain_measures(model, prompts, vocab_size), prompts)

    def _at_positions(self, of_rows: list[Measure], prompts: list[list[int]]) -> list[Measure]:
        """Each prompt's mean over its positions: of its measure in `of_rows`, or of its tokens."""
        each, measures = for_each("positions", self._positions, len(prompts)), list[Measure]()
        for number, (given, ids) in enumerate(zip(each, prompts, strict=True)):
            with naming(f"the {self.name} of prompt {number}"):
                chosen = select(given, ids)
                if not of_rows:
                    measures.append((LossAt if self.name == _LOSS else MeanLogit).of(ids, chosen))
                    continue
                if self._is_predicting:
                    chosen = [at - 1 for at in predicted(ids, chosen)]
                measures.append(Averaged.of(of_rows[number], len(ids), chosen))
        return measures

    def _plain_measures(
        self, model: Model | None, prompts: list[list[int]], vocab_size: int
    ) -> list[Measure]:
        if self.name == _LOSS:
            return list(map(Loss.of_prompt, prompts))
        if self.name == _DIVERGENCE:
            return [Divergence()] * len(prompts)
        size = vocab_size or (model.info.vocab_size if model else 0)
        measures: list[Measure] = []
        for sides in self._after_ids(model, prompts)._of_each(len(prompts)):
            if self.name == _LOG_PROBABILITY:
                if not (answer := check_ids(_listed(sides[0][0]), size)):
                    raise EmberError("an answer is empty")
                measures.append(LogProbability(tuple(answer)))
                continue
            right, wrong = (check_ids(side, size) for side in sides)
            if self.name == _DIFFERENCE:
                measures.append(Difference((right[0], wrong[0])))
            elif not right or set(right) & set(wrong):
                raise EmberError(
                    "a probability difference needs a right token, and none on both sides"
                )
            else:
                measures.append(
                    ProbabilityDifference(*(tuple(sorted({*s})) for s in (right, wrong)))
                )
        return measures


AnyMetric = Metric | Function | Sequence[Metric | Function]


def _logits_of(given: object) -> Floats:
    try:
        logits = np.array(given.logits if isinstance(given, Run) else given, np.float32, ndmin=2)
    except (TypeError, ValueError):
        logits = np.zeros(0, np.float32)
    if logits.ndim != 2 or not logits.size:
        raise EmberError(f"expected a model, a run with logits, or logits, not {given!r:.80}")
    return logits


def clean_logits(clean: object, measure: Measure, prompt: list[int], vocab_size: int) -> Floats:
    """The logits that a KL divergence compares with. Their last rows are the measure's."""
    logits = _logits_of(clean)
    if logits.shape[1] != vocab_size:
        raise EmberError("the clean logits are of another vocabulary")
    if isinstance(measure, Averaged) and len(logits) != len(prompt):
        tail = slice(1 - measure.n_rows or len(prompt), None)
        ends_alike = isinstance(clean, Run) and clean.tokens[tail] == prompt[tail]
        if len(logits) < measure.n_rows or not (ends_alike or measure.n_rows == 1):
            raise EmberError(
                'the clean run must be made with logits="all", and either be as long as the prompt '
                "or end in the same tokens from the metric's positions on"
            )
    return logits


def one_or_each(given: object) -> list[Any]:
    """The items of a `PerPrompt`, or else the one item that is for all prompts."""
    return list(given.values) if isinstance(given, PerPrompt) else [given]


def positions_of_each(positions: Positions) -> tuple[Any, ...]:
    each = [] if positions is None else one_or_each(positions)
    return tuple(list(own) if isinstance(own, Iterator) else own for own in each)


def _listed(given: object) -> list[Any]:
    is_one = isinstance(given, str) or getattr(given, "ndim", 1) == 0
    return list(given) if isinstance(given, Iterable) and not is_one else one_or_each(given)


def logit_difference(right: Tokens, wrong: Tokens, positions: Positions = None) -> Metric:
    """The right token's logit minus the wrong one's, at the prompt's last position.

    Give one of each, or a list with one for each prompt. A token is an id, or text such as "Mary"
    that is a single token after the prompt. With `positions`, it is the mean over those.
    """
    return Metric(
        _DIFFERENCE, (_listed(right), _listed(wrong)), False, positions_of_each(positions)
    )


def log_probability(answer: Answer | Iterable[Answer] | PerPrompt[Answer]) -> Metric:
    """The log-probability of an answer after the prompt, in nats: the sum over its tokens.

    An answer is text such as " Kuala Lumpur", or ids. Give one, or a list with one for each prompt.
    """
    answers = _listed(answer)
    is_flat = not isinstance(answer, PerPrompt) and all(map(is_id, answers))
    return Metric(_LOG_PROBABILITY, ([answers] if is_flat else answers,), is_flat)


def probability_difference(right: TokenSet, wrong: TokenSet, positions: Positions = None) -> Metric:
    """The probability of any of the `right` tokens, minus that of any of the `wrong` ones.

    Each side is a list of tokens for all prompts, or a PerPrompt of such lists. With `positions`,
    it is the mean over those, and otherwise at the prompt's last.
    """
    answers = tuple(list(map(_listed, one_or_each(side))) for side in (right, wrong))
    return Metric(_PROBABILITIES, answers, False, positions_of_each(positions))


def loss(positions: Positions = None) -> Metric:
    """The mean negative log-probability of each of the prompt's tokens but the first, in nats.

    With `positions`, such as `Role("assistant")`, only the tokens there are scored.
    """
    return Metric(_LOSS, _positions=positions_of_each(positions))


def mean_logit(positions: Positions = None) -> Metric:
    """The mean logit that the prompt's own tokens get, each less the mean of the vocabulary's.

    It scores the tokens that `loss` does, with the same `positions`. Unlike the loss it is a sum of
    parts, so `direct_attribution` can split it.
    """
    return Metric(_MEAN_LOGIT, _positions=positions_of_each(positions) or (slice(None),))


def kl_divergence(positions: Positions = None, *, predicting: Positions = None) -> Metric:
    """KL(clean || changed) at the prompt's last position, in nats, over the whole vocabulary.

    With `positions`, it is the mean over those, each of which predicts the token after it. With
    `predicting`, it is the mean over the positions that predict these: `Role("assistant")` then
    includes the choice of a reply's first token.
    """
    if positions is not None and predicting is not None:
        raise EmberError("give a KL divergence positions or predicting, not both")
    chosen = positions_of_each(positions) or positions_of_each(predicting)
    return Metric(_DIVERGENCE, _positions=chosen, _is_predicting=predicting is not None)


def for_each(name: str, given: Sequence[Any], n_prompts: int) -> list[Any]:
    if len(given) not in (1, n_prompts):
        raise EmberError(f"there are {n_prompts} prompt(s), but {len(given)} {name}")
    return list(given) if len(given) == n_prompts else [given[0]] * n_prompts


def _one_for_each(metric: AnyMetric, n_prompts: int) -> list[Metric | Function]:
    listed: list[Any] = list(metric) if isinstance(metric, Sequence) else [metric]
    # A function of ember's own makes a metric, and its caller forgot to call it.
    is_uncalled = any(isfunction(x) and x.__module__.startswith("ember.research.") for x in listed)
    if is_uncalled or not all(map(callable, listed)):
        raise EmberError(
            "a metric is logit_difference(...), log_probability(...), loss(), kl_divergence(), a "
            f"function of the last logits, or a list with one for each prompt, not {metric!r}"
        )
    return for_each("functions", listed, n_prompts)


def _measured(
    model: Model, cases: Sequence[Sequence[Encoded]], metric: AnyMetric
) -> tuple[list[list[list[int]]], list[Measure]]:
    """The ids of each case (a prompt or a pair), and the measure of its first prompt."""
    if isinstance(metric, Metric):
        ids, of_ids = metric.read(reader_of(model), cases)
        return ids, of_ids._measures(model, [case[0] for case in ids])
    ids, measures = [[prompt.ids for prompt in case] for case in cases], list[Measure]()
    for number, each in enumerate(_one_for_each(metric, len(cases))):
        if isinstance(each, Metric):
            [ids[number]], [measure] = _measured(model, [cases[number]], each)
        else:
            measure = OfFunction(each)
        measures.append(measure)
    site_of(measures)  # This refuses metrics of several sites.
    return ids, measures


def measured(
    model: Model, prompts: Prompts | Encoded, metric: AnyMetric
) -> tuple[list[list[int]], list[Measure]]:
    """Each prompt's ids and measure. Joining an answer to a prompt can change the prompt's end."""
    cases = [[prompt] for prompt in reader_of(model).one_or_many(prompts)]
    ids, measures = _measured(model, cases, metric)
    return [own for [own] in ids], measures


def measured_pairs(
    model: Model, clean: Prompts | Encoded, corrupt: Prompts | Encoded, metric: AnyMetric
) -> tuple[list[list[int]], list[list[int]], list[Measure]]:
    """The clean ids, the corrupt ids and the measures. The answers follow the clean prompts."""
    reader = reader_of(model)
    ids, measures = _measured(model, reader.pairs(clean, corrupt), metric)
    for number, (pair, own) in enumerate(zip(ids, _one_for_each(metric, len(ids)), strict=True)):
        with naming(f"pair {number}"):
            reader.require_pair(*pair)
            if isinstance(own, Metric):
                require_same_roles(own._positions[number:][:1] or own._positions, *pair)
    return [good for good, _ in ids], [bad for _, bad in ids], measures


def name_of(metric: AnyMetric) -> str:
    return metric.name if isinstance(metric, Metric) else UNNAMED
