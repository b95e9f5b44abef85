"""How likely a model finds given tokens."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ember.api.batches import ResultList, result_list
from ember.api.calls import InUse
from ember.api.prompts import Answer, Prompt, as_batch
from ember.api.reader import Reader
from ember.api.results import Score, captures_of
from ember.errors import EmberError, naming
from ember.experiments.edits import BY_KEY
from ember.experiments.lineup import AnyExperiment
from ember.experiments.protocol import Outcome
from ember.formats.json_files import Json
from ember.levels import Team
from ember.plan.sites import LOGIT_STAGES, Site
from ember.plan.values import Floats
from ember.readings import is_first_reading
from ember.records.result import with_origin
from ember.row_tokens import RowToken
from ember.runtime.call import Call
from ember.runtime.diagnosis import non_finite_error
from ember.runtime.listeners import Capturer
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Span
from ember.runtime.variants import logits_of_residuals
from ember.text.probabilities import Softmax
from ember.text.roles import in_place_of
from ember.text.windows import Window, Windows

_LOGIT_ROWS = 64  # So many rows are held at once: 67 MB for the largest vocabularies.


class Scored:
    """A text whose tokens from `start` on are scored, some rows of logits at a time."""

    def __init__(
        self, tokens: list[int], start: int, has_continuation: bool, has_bos: bool
    ) -> None:
        if start == 0 and len(tokens) > 1:
            raise EmberError(
                "the very first token belongs to the continuation, so nothing predicts it: "
                "begin the prompt with more text, or with the model's BOS"
            )
        if not 0 < start < len(tokens):
            raise EmberError(
                "there is nothing to score: it takes one token to read and one to predict"
            )
        self._skips_media = not is_first_reading()
        if self._skips_media and all(isinstance(token, RowToken) for token in tokens[start:]):
            raise EmberError(
                "there is nothing to score: the rows of an image or clip are no tokens"
            )
        self.tokens, self.start = tokens, start
        self.has_bos = has_bos and not is_first_reading()
        self.prompt_length = start if has_continuation else len(tokens)
        self._logprobs: list[float] = []
        self._ranks: list[int] = []

    @property
    def next_input(self) -> int:
        """The position whose logits predict the first token that is not yet scored."""
        return self.start - 1 + len(self._ranks)

    def span(self, sequence: int, window: Window, at: int, stop: int) -> Span:
        """The span of a window's rows `at` to `stop` - 1. Those from `next_input` on get logits."""
        chosen = [window.start + i >= self.next_input for i in range(at, stop)]
        return Span(sequence, at, window.ids[at:stop], chosen, self.prompt_length - window.start)

    def add(self, rows: Floats, team: Team | None) -> bool:
        """Score the next rows of logits. Returns False if a row is not finite."""
        tokens = self.tokens[self.next_input + 1 :][: len(rows)]
        softmax = Softmax(rows, team, tokens)
        # The id of a medium's row only holds a place.
        is_skipped = [self._skips_media and isinstance(token, RowToken) for token in tokens]
        self._logprobs += np.where(is_skipped, math.nan, softmax.logs).tolist()
        self._ranks += np.where(is_skipped, 0, softmax.ranks).tolist()
        return bool(np.isfinite(softmax.tops).all())

    def result(self, captures: dict[Site, Floats]) -> Score:
        logprobs, ranks = np.array(self._logprobs), np.array(self._ranks, np.int64)
        return Score(self.tokens, self.start, logprobs, ranks, captures)


def _windows(
    text: Scored, call: Call, n_ctx: int, size: int | None, stride: int | None
) -> list[Window]:
    """The windows that predict a scored token. Raises if the captures cannot be taken in them."""
    inputs = text.tokens[:-1]
    if size is None and (stride is not None or len(inputs) > n_ctx):
        problem = "a stride was given" if stride else f"{len(text.tokens)} tokens do not fit"
        raise EmberError(f"{problem}: give a window, up to the context of {n_ctx}")
    size = len(inputs) if size is None else size
    cut = Windows.of(size, size if stride is None else stride, n_ctx)
    windows = [each for each in cut.over(inputs, text.has_bos) if each.new.stop >= text.start]
    if not (call.captures.sites and windows[-1].start):
        return windows
    if windows[0].start:
        raise EmberError("cannot capture here: the prompt's first tokens are in no window")
    if by_key := [site for site in call.captures.sites if site.stage in BY_KEY]:
        raise EmberError(f"cannot capture {by_key[0]} in several windows, which have other keys")
    if stride is None and not text.has_bos and not is_first_reading():
        raise EmberError(
            "each window's first row would be captured as an attention sink, far larger than the "
            f"others. Give stride={max(size // 2, 1)} for windows that overlap, or stride={size} "
            "to keep those rows"
        )
    return windows


def _begin(call: Call, texts: list[Scored]) -> None:
    prompts = [in_place_of(text.tokens, text.tokens[: text.prompt_length]) for text in texts]
    call.lineup.begin(prompts, [text.tokens[text.prompt_length :] for text in texts], max_tokens=0)


def _logits(sequences: Sequences, call: Call, span: Span) -> Iterator[Floats]:
    """Read a span, and yield its logits. If nobody listens to them, few are held at a time."""
    n_rows, heard = sum(span.chosen), (*call.lineup.sites, *call.captures.sites)
    if n_rows <= _LOGIT_ROWS or any(site.stage in LOGIT_STAGES for site in heard):
        yield from sequences.append([span], call, "prefill")
        return
    stream = Capturer(call.plan, [Site(f"{call.plan.info.n_layers - 1}:after_layer")])
    call.listeners.append(stream)
    sequences.append([replace(span, chosen=[False] * len(span.tokens))], call, "prefill")
    call.listeners.remove(stream)
    [residuals] = stream.take(0, span.end).values()
    for first in range(len(residuals) - n_rows, len(residuals), _LOGIT_ROWS):
        yield logits_of_residuals(sequences.backend, residuals[first : first + _LOGIT_ROWS])


def _read(reader: Reader, prompt: Prompt, answer: Answer | None, in_windows: bool) -> Scored:
    if not in_windows:
        try:
            reader.refuse_if_far_too_long([prompt, answer])
        except EmberError as error:
            raise EmberError(f"{error}: give a window") from None
    read, has_answer = reader.one(prompt, answer, any_length=True), answer is not None
    return Scored(read.ids, read.prompt_length if has_answer else 1, has_answer, read.has_bos)


def score(
    model: InUse,
    prompt: Prompt,
    experiment: AnyExperiment,
    continuation: Answer | None,
    window: int | None,
    stride: int | None,
    capture: Iterable[str],
) -> Score:
    """`Model.score`. Each token is predicted and captured in the first window that reaches it."""
    text = _read(model.parts.reader, prompt, continuation, window is not None)
    call, sequences = model.call(experiment, capture), model.sequences()
    windows, lineup = _windows(text, call, sequences.n_ctx, window, stride), call.lineup
    is_cut = windows[-1].start > 0 and not is_first_reading()
    if is_cut:
        lineup.require_windows()
    _begin(call, [text])
    is_whole = lineup.needs_whole_prompts and not is_first_reading()
    team = sequences.session.team
    for each in windows:
        sequences.truncate(0, 0)
        if is_cut:
            lineup.move_to_window(each.start, text.has_bos, text.prompt_length)
        at, end = 0, len(each.ids)
        while at < end:
            stop = min(max(at, text.next_input - each.start) + _LOGIT_ROWS, end)
            span = text.span(0, each, at, end if is_whole else stop)
            span.captured = range(each.new.start - each.start, end) if each.start else None
            if not all(text.add(rows, team) for rows in _logits(sequences, call, span)):
                raise non_finite_error(sequences, span, call, "prefill")
            at = span.end
    call.lineup.finish(Outcome(len(text.tokens), 0, 0))
    captured = call.captures.take(0, len(text.tokens) - 1)
    result = text.result(captures_of(captured, call.plan.info.n_layers))
    settings: Json = {"window": window, "stride": stride, "capture": call.captures.sites}
    settings["prompt_lengths"] = [text.prompt_length]
    return with_origin(result, model.origin("score", [text.tokens], settings, experiment))


def score_batch(
    model: InUse,
    prompts: Iterable[Prompt],
    experiment: AnyExperiment,
    continuations: Iterable[Answer] | None,
    capture: Iterable[str],
) -> ResultList[Score]:
    """`Model.score_batch`. Logits are scored as they come, so that few are held."""
    given, texts, spans = as_batch(prompts), [], []
    after = (
        [None] * len(given) if continuations is None else as_batch(continuations, "continuation")
    )
    if len(after) != len(given):
        raise EmberError(f"there are {len(given)} prompt(s), but {len(after)} continuations")
    for number, (prompt, answer) in enumerate(zip(given, after, strict=True)):
        with naming(f"prompts[{number}]"):
            texts.append(_read(model.parts.reader, prompt, answer, False))
    call, sequences = model.call(experiment, capture), model.sequences()
    for number, text in enumerate(texts):
        if len(text.tokens) - 1 > sequences.n_ctx:
            raise EmberError(
                f"the {len(text.tokens)} tokens of prompt {number} do not fit the context of "
                f"{sequences.n_ctx}: score it by itself, with a window"
            )
        whole = Window(0, text.tokens[:-1], range(len(text.tokens) - 1))
        spans.append(text.span(number, whole, 0, len(whole.ids)))
    broken: list[Span] = []

    def consume(span: Span, rows: Floats) -> None:
        if span not in broken and not texts[span.sequence].add(rows, sequences.session.team):
            broken.append(span)

    _begin(call, texts)
    call.step(sequences.session, spans, "prefill", keep_state=False, consume=consume)
    if broken:
        error = non_finite_error(sequences, broken[0], call, "prefill")
        raise EmberError(f"prompt {broken[0].sequence}: {error}")
    call.lineup.finish(Outcome(sum(len(text.tokens) for text in texts), 0, 0))
    n_layers = call.plan.info.n_layers
    scores = [
        text.result(captures_of(call.captures.take(number, len(text.tokens) - 1), n_layers))
        for number, text in enumerate(texts)
    ]
    lengths, ids = [text.prompt_length for text in texts], [text.tokens for text in texts]
    settings = {"capture": call.captures.sites, "prompt_lengths": lengths}
    return result_list(scores, model.origin("score_batch", ids, settings, experiment))
