"""The generation loop, for one prompt or many."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from ember.api.batches import ResultList, result_list
from ember.api.calls import InUse
from ember.api.origins import single_origin
from ember.api.prompts import Prompt, fitting
from ember.api.results import Completion, Timings, captures_of
from ember.backends.capacity import claim_memory, how_many
from ember.errors import EmberError, warn, whole_number
from ember.experiments.lineup import AnyExperiment
from ember.experiments.protocol import Outcome, Phase
from ember.plan.values import Floats
from ember.records.origin import Origin
from ember.records.result import with_origin
from ember.runtime.call import Call
from ember.runtime.diagnosis import non_finite_error
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Span, chosen_rows
from ember.text.generation_state import Choice, GenerationState, choose
from ember.text.generation_state import GenerationSettings as GenerationSettings
from ember.text.roles import in_place_of
from ember.text.sampling import chains_for, describe_chain
from ember.text.stops import StopStrings

if TYPE_CHECKING:
    from ember.api.context import Context
    from ember.api.recording import Recording
    from ember.records.trace import Trace
    from ember.runtime.stems import Stems

# At most this many prompts are continued at once. Each holds a cache and a row of logits.
_TOGETHER = 64
# Decoding is bound by reading the weights, so small batches are slow. Recurrent states may
# therefore take several memory budgets, and some prompts always run together.
_STATE_BUDGETS, _FEWEST_TOGETHER = 4, 8
_STATE_BYTES = 8000  # The size of a `GenerationState` without its ids.


class Generation:
    """Continues prompts by steps: a prefill reads prompts, and a decode reads their newest tokens.

    Prompt i runs in sequence i, which may already hold its first tokens. With `samples`, each
    prompt stands so many times in a row.
    """

    def __init__(
        self, sequences: Sequences, call: Call, states: list[GenerationState], samples: int = 1
    ) -> None:
        self._sequences, self._call, self._states = sequences, call, states
        self._samples, self._n_decodes = samples, 0
        self._stems: Stems | None = None
        if len(states) > 1:
            from ember.runtime.stems import Stems

            self._stems = Stems(sequences, call, [each.prompt for each in states], samples)
        state_bytes = 2 * sequences.session.snapshots.n_bytes  # A step reads one and writes one.
        n_bytes = 4 * call.plan.output.width + state_bytes // _STATE_BUDGETS
        most = _TOGETHER if samples == 1 else 2 * _TOGETHER  # Samples share their prompt's cache.
        n_fitting = how_many(n_bytes, min(most, len(states)))
        self._together = min(most, max(_FEWEST_TOGETHER, n_fitting))

    def run(self) -> Iterator[str]:
        """Generate until every prompt's text has ended, and yield text as it is released."""
        prompts = [each.prompt for each in self._states]
        most = max((each.max_tokens for each in self._states), default=0)
        self._call.lineup.begin(prompts, None, max(most, 1), self._samples)
        for prompt in prompts[:1]:  # A context may hold its first rows.
            self._sequences.keep_for(prompt, self._call)
        for numbers, phase in self._schedule():
            yield from self._prefill(numbers) if phase == "prefill" else self._decode(numbers)
        self._finish()

    def _schedule(self) -> Iterator[tuple[list[int], Phase]]:
        """The sequences that take part in each step, and the step's phase.

        New prompts join once half of the running ones have ended, so that decode steps stay full.
        If anything listens to the call, they wait until all have ended, as experiments expect.
        """
        states, running = self._states, list[int]()
        waiting = deque(number for number, each in enumerate(states) if not each.reason)
        most_before_refill = self._together // 2 if self._call.idle else 0
        while True:
            running = [number for number in running if not states[number].reason]
            if waiting and len(running) <= most_before_refill:
                count = min(len(waiting), self._together - len(running))
                # A prompt's samples share more if they start together.
                count = max(count - (waiting[count - 1] + 1) % self._samples, 0) or count
                new = [waiting.popleft() for _ in range(count)]
                running += new
                yield new, "prefill"
            elif running:
                yield running, "decode"
            else:
                return

    def _prefill(self, numbers: list[int]) -> Iterator[str]:
        """Read the prompts of these sequences, and choose the first new token of each."""
        spans = [self._unread(number, guesses=[]) for number in numbers]
        if self._stems is None:
            results, seconds = self._forward(spans, "prefill")
            counts = [len(span.tokens) for span in spans]
        else:
            started = time.perf_counter()
            results, counts = self._stems.read(spans)
            seconds = time.perf_counter() - started
        choices = self._first_choices(spans, results)
        for span, choice, count in zip(spans, choices, counts, strict=True):
            state = self._states[span.sequence]
            state.n_prefilled = count
            choice = self._made(choice, span, len(span.tokens), "prefill")
            if text := state.advance(choice, seconds):
                yield text
            self._trim_cache(span, len(span.tokens))

    def _decode(self, numbers: list[int]) -> Iterator[str]:
        """Read each sequence's newest token and any guesses after it, and choose what follows."""
        may_guess = self._call.idle  # A listener would see the rows of wrong guesses.
        guesses = [self._states[number].guess() if may_guess else [] for number in numbers]
        leaders = numbers
        if self._stems is not None:
            leaders = self._stems.leaders({n: self._states[n].history[-1] for n in numbers})
        each = zip(numbers, leaders, guesses, strict=True)
        read = {n: self._unread(n, guessed) for n, leader, guessed in each if n == leader}
        results, seconds = self._forward(spans := list(read.values()), "decode")
        if len(read) < len(numbers):
            results = list(map(dict(zip(read, results, strict=True)).__getitem__, leaders))
            spans = [replace(read[x], sequence=n) for n, x in zip(numbers, leaders, strict=True)]
        self._n_decodes += 1
        choices = self._first_choices(spans, results)
        for span, guessed, rows, choice in zip(spans, guesses, results, choices, strict=True):
            n_valid = yield from self._choose_tokens(span, guessed, rows, choice, seconds)
            self._trim_cache(span, n_valid)

    def _unread(self, number: int, guesses: list[int]) -> Span:
        """The tokens that a sequence has not read yet, followed by `guesses`.

        The last known token gets logits, and so does every guess.
        """
        state, start = self._states[number], self._sequences.length(number)
        known = state.history[start:]
        chosen = chosen_rows(len(known), "last") + [True] * len(guesses)
        return Span(number, start, known + guesses, chosen, prompt_length=len(state.prompt))

    def _forward(self, spans: list[Span], phase: Phase) -> tuple[list[Floats], float]:
        """Each span's logits, [chosen rows, vocabulary], and the seconds that the step took."""
        started = time.perf_counter()
        results = self._sequences.append(spans, self._call, phase)
        return results, time.perf_counter() - started

    def _first_choices(self, spans: list[Span], results: list[Floats]) -> list[Choice | None]:
        """Choose a token from each span's first row of logits, on the model's threads."""
        states = [self._states[span.sequence] for span in spans]
        return choose(states, [rows[0] for rows in results], self._sequences.session.team)

    def _choose_tokens(
        self, span: Span, guesses: list[int], rows: Floats, first: Choice | None, seconds: float
    ) -> Generator[str, None, int]:
        """Choose a token from each row of logits, for as long as the guesses prove right.

        Row 0 follows the known tokens, and row i follows the first i guesses. If those guesses are
        the tokens that were chosen, the row has the bits that a step of its own would have given.
        Returns how many of the span's tokens are valid: the known ones and the right guesses.
        """
        state = self._states[span.sequence]
        n_known = len(span.tokens) - len(guesses)
        for i, logits in enumerate(rows):
            [choice] = choose([state], [logits], None) if i else [first]
            choice = self._made(choice, span, n_known + i, "decode")
            # The time of the whole step is charged to its first token.
            if text := state.advance(choice, seconds if i == 0 else 0.0):
                yield text
            guessed_wrong = i < len(guesses) and guesses[i] != state.history[-1]
            if state.reason or guessed_wrong:
                return n_known + i
        return len(span.tokens)

    def _trim_cache(self, span: Span, n_valid: int) -> None:
        """Forget wrong guesses. In a batch, free the whole cache of a sequence that has ended."""
        if self._states[span.sequence].reason and self._stems is not None:
            self._stems.end(span.sequence)
        elif n_valid < len(span.tokens):
            self._sequences.truncate(span.sequence, span.start + n_valid)

    def _made(self, choice: Choice | None, span: Span, n_read: int, phase: Phase) -> Choice:
        """The choice after the span's first `n_read` tokens. Without one, name the faulty site."""
        if choice is None:
            read = replace(span, tokens=span.tokens[:n_read], chosen=chosen_rows(n_read, "last"))
            error = non_finite_error(self._sequences, read, self._call, phase)
            self._finish()  # Observers still write out what they saw, which may explain the fault.
            raise error
        return choice

    def _finish(self) -> None:
        n_prompt = sum(len(each.prompt) for each in self._states)
        n_generated = sum(len(each.tokens) for each in self._states)
        self._call.lineup.finish(Outcome(n_prompt, n_generated, self._n_decodes))

    def result(self, number: int, recording: Recording | None = None) -> Completion:
        """The outcome of one prompt, after `run`. A `recording` becomes its manifest."""
        done, manifest = self._states[number], None
        assert done.reason is not None
        if recording is not None:
            recording.note_generation(done.max_tokens, done.sampler, done.stops.stops)
            manifest = recording.finish(done.tokens, done.text, done.reason)
        prefill_seconds, *decode = done.seconds or [0.0]
        n_read = len(done.prompt) + len(decode) if done.seconds else 0
        scored = done.n_top is not None
        if shortfall := done.shortfall():
            warn(shortfall)
        thought, answer = done.thought_and_answer()
        return Completion(
            text=done.text,
            tokens=done.tokens,
            prompt_tokens=in_place_of(done.prompt, done.prompt),
            logprobs=np.array([score for score, _ in done.scores]) if scored else None,
            top_logprobs=[top for _, top in done.scores] if scored else None,
            timings=Timings(done.n_prefilled, prefill_seconds, len(decode), sum(decode)),
            stop_reason=done.reason,
            seed=done.sampler.seed,
            manifest=manifest,
            captures=captures_of(
                self._call.captures.take(number, n_read), self._call.plan.info.n_layers
            ),
            valid=not shortfall if done.is_constrained else None,
            thought=thought,
            answer=None if shortfall else answer,
        )


class Stream(Iterator[str]):
    """An iterator over the pieces of a text as they are generated. `Model.stream` makes it.

    The arguments are checked when the stream is made, and the model runs only as it is read.
    Use it in a `with` block, or call `close`, to stop early.

    Attributes:
        completion: The whole result, once the stream has been read to its end. Until then, None.
        seed: The seed that the sampler uses, or None without a sampler.
    """

    def __init__(
        self,
        generation: Generation,
        seed: int | None,
        recording: Recording | None,
        origin: Origin,
        reader: object,
    ) -> None:
        self._reader = reader  # A role in the chat needs it, even if the model is closed meanwhile.
        self.completion: Completion | None = None
        self.seed = seed
        self._closed, self._state = False, generation._states[0]

        # No reference to the stream itself, so that dropping it frees the cache at once.
        def pieces() -> Generator[str, None, Completion]:
            yield from generation.run()
            return with_origin(generation.result(0, recording), origin)

        self._pieces = pieces()

    def __repr__(self) -> str:
        if self.completion is not None:
            n_tokens, reason = len(self.completion.tokens), self.completion.stop_reason
            return f"<ember.Stream, ended by {reason} after {n_tokens} token(s)>"
        return f"<ember.Stream, {'closed' if self._closed else 'unfinished'}>"

    @property
    def thought(self) -> str | None:
        """The thought in the pieces so far, or None if they have none."""
        return self._state.thought_and_answer()[0]

    @property
    def answer(self) -> str | None:
        """The answer in the pieces so far, or None if it has not begun."""
        return self._state.thought_and_answer()[1]

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop generating, and free the cache. An unfinished stream has no `completion`."""
        self._pieces.close()
        self._closed = True


def stream(
    model: InUse,
    job: str,
    prompt: Prompt,
    settings: GenerationSettings,
    experiment: AnyExperiment,
    capture: Iterable[str],
    record: bool,
    trace: Trace | None,
    context: Context | None = None,
) -> Stream:
    ids, call = model.parts.reader.one(prompt).ids, model.call(experiment, capture, record, trace)
    sequences = model.sequences() if context is None else _reused(context, call, ids)
    state = _state(model, ids, settings, sequences)
    recording = model.recording(call, prompt, ids, "last")
    origin = single_origin(job, model.record, ids, experiment)
    generation = Generation(sequences, call, [state])
    return Stream(generation, state.sampler.seed, recording, origin, model.parts.reader)


def _reused(context: Context, call: Call, ids: list[int]) -> Sequences:
    from ember.api.context import Context

    if not isinstance(context, Context) or context._sequences.plan is not call.plan:
        raise EmberError(f"context must come from this model's context(), not {context!r}")
    fitting(ids, call.plan.info, n_ctx=context.n_ctx)
    return context._sequences


def _state(
    model: InUse, ids: list[int], settings: GenerationSettings, sequences: Sequences
) -> GenerationState:
    tokenizer, vocab_size = model.parts.reader.tokenizer, sequences.plan.info.vocab_size
    return GenerationState(ids, settings, tokenizer, vocab_size, sequences.n_ctx)


def complete_batch(
    model: InUse,
    prompts: Iterable[Prompt],
    settings: GenerationSettings,
    experiment: AnyExperiment,
    capture: Iterable[str],
    samples: int,
) -> ResultList[Completion]:
    sequences, samples = model.sequences(), whole_number("samples", samples, 1)
    given = model.parts.reader.many(prompts)
    # A sample's result, and the state that it comes of, hold about four lists of its ids.
    n_bytes = sum(_STATE_BYTES + 32 * len(each.ids) for each in given)
    claim_memory(samples * n_bytes, f"{samples * len(given):,} completions")
    ids = [each.ids for each in given for _ in range(samples)]
    settings = settings._replace(stop=StopStrings(settings.stop).stops)
    states = [
        _state(model, prompt, settings._replace(sampler=chain), sequences)
        for prompt, chain in zip(ids, chains_for(settings.sampler, ids, samples), strict=True)
    ]
    call = model.call(experiment, capture)
    generation = Generation(sequences, call, states, samples)
    for _ in generation.run():
        pass
    done = list(map(generation.result, range(len(states))))
    used = {name: getattr(settings, name) for name in ("max_tokens", "stop", "logprobs")}
    steps = None if settings.sampler is None else describe_chain(settings.sampler)
    # A chain without a seed draws one for each prompt, so those that were used are recorded.
    seeds = [each.seed for each in done]
    used |= {"capture": call.captures.sites, "sampler": steps, "seeds": seeds}
    used |= {"samples": samples} if samples > 1 else {}
    return result_list(done, model.origin("complete_batch", ids, used, experiment))


def read_to_end(stream: Stream) -> Completion:
    """Generate all that is left of a stream, and return its result."""
    for _ in stream:
        pass
    assert stream.completion is not None
    return stream.completion
