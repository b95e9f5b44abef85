"""The front door: load a model, run it, and generate with it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ember.audit.identity import ModelIdentity
from ember.audit.manifest import Manifest
from ember.audit.trace import Trace
from ember.errors import EmberError, as_path, check_ids, one_of
from ember.experiments.protocol import Experiment, Outcome
from ember.formats.gguf_reader import GGUFFile, open_gguf
from ember.formats.sources import find_model
from ember.formats.weights import Weights
from ember.generation import Completion, Continuation, Settings, Stream, generate
from ember.levels import choose_level
from ember.models import build_plan
from ember.plan.ops import ModelInfo
from ember.plan.sites import Site, tidy
from ember.recording import Recording
from ember.runtime import cpu
from ember.runtime.backend import PRECISIONS, Backend, Floats, Precision
from ember.runtime.batch import LOGITS, Logits, check_prompt, evaluate, make_span
from ember.runtime.context import Context
from ember.runtime.hooks import Hooks
from ember.runtime.native import NativeBackend
from ember.runtime.numa import NumaMode, place
from ember.runtime.reference import ReferenceBackend
from ember.scoring import Score, score_tokens
from ember.text.chat import ChatTemplate, Messages
from ember.text.sampling import SamplerChain
from ember.text.stops import StopStrings
from ember.text.tokenizer import Tokenizer

Prompt = str | Iterable[int]


@dataclass(frozen=True, eq=False)
class Run:
    """One prompt's results. `run["4:after_mlp"]` is a captured site. Every array is a copy."""

    tokens: list[int]
    logits: Floats = field(repr=False)
    captures: dict[Site, Floats] = field(repr=False)
    manifest: Manifest | None = field(default=None, repr=False)

    def __getitem__(self, site: str) -> Floats:
        if site not in self:
            held = ", ".join(list(self.captures)[:8]) + (", ..." if len(self.captures) > 8 else "")
            raise EmberError(f"site {site!r} was not captured; this run has {held or 'none'}")
        return self.captures[tidy(site)]

    def __contains__(self, site: object) -> bool:
        return tidy(str(site)) in self.captures


class Model:
    """Made by `ember.load`. It holds no state between calls, so threads may share it."""

    def __init__(self, file: GGUFFile, backend: Backend, tokenizer_path: Path | None) -> None:
        self._file = file
        self._backend = backend
        self._identity = ModelIdentity(file)
        if tokenizer_path is not None:
            self.tokenizer = Tokenizer._from_json(tokenizer_path, file, self.info.vocab_size)

    def __repr__(self) -> str:
        return f"<ember.Model {self.info.architecture} from {self.path}>"

    @property
    def path(self) -> Path:
        """The GGUF file. It is mapped, so it must not be rewritten while the model lives."""
        return self._file.path

    @property
    def sha256(self) -> str:
        """Of the file, or of a split file's parts joined. Computed once, on first use."""
        return self._identity.sha256

    @property
    def info(self) -> ModelInfo:
        return self._backend.plan.info

    @property
    def sites(self) -> tuple[Site, ...]:
        """Every site, in execution order."""
        return self._backend.plan.sites

    @property
    def weights(self) -> Weights:
        """Dequantized and read-only, by GGUF name: `model.weights["blk.0.attn_output.weight"]`."""
        return Weights(self._file.tensors)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Built on first use: running token ids needs none."""
        return Tokenizer._from_file(self._file)

    def tokenize(self, text: str, add_bos: bool | None = None, special: bool = True) -> list[int]:
        """`add_bos=None` does as the file says. `special` reads `<|im_end|>` as one token."""
        return self.tokenizer.encode(text, add_bos=add_bos, special=special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer._decoder().whole(check_ids(ids, self.info.vocab_size))

    def context(self, n_ctx: int | None = None) -> Context:
        """Empty sequences of at most `n_ctx` tokens each, or as many as the model allows."""
        return Context(self._backend, self._identity, n_ctx)

    def run(
        self,
        prompt: Prompt,
        capture: Iterable[str] = (),
        logits: Logits = "last",
        experiment: Experiment | None = None,
        *,
        record: bool = False,
        trace: Trace | None = None,
    ) -> Run:
        """Read text or token ids once. `logits` says for which rows they are computed.

        `record` gives the result a `manifest`, and a `trace` is filled with the ops that ran.
        """
        ids = self._ids(prompt)
        hooks = Hooks(self._backend.plan, experiment, capture, record=record, trace=trace)
        recording = self._recording(prompt, ids, hooks, logits) if record else None
        [run] = self._run([ids], logits, hooks)
        return run if recording is None else replace(run, manifest=recording.finish([], None, None))

    def run_batch(
        self,
        prompts: Iterable[Prompt],
        capture: Iterable[str] = (),
        logits: Logits = "last",
        experiment: Experiment | None = None,
    ) -> list[Run]:
        """As `run`, for many prompts in shared passes. Each gets the bits it would get alone."""
        ids = self._ids_of_each(prompts)
        return self._run(ids, logits, Hooks(self._backend.plan, experiment, capture))

    def _run(self, ids: list[list[int]], logits: Logits, hooks: Hooks) -> list[Run]:
        one_of("logits", logits, LOGITS)
        if logits == "none":
            hooks.require_no_logit_captures()
        hooks.before_prefill(ids)
        spans = [make_span(sequence, 0, tokens, logits) for sequence, tokens in enumerate(ids)]
        results = evaluate(self._backend.session(), spans, hooks, "prefill", keep_cache=False)
        hooks.finish(Outcome(sum(map(len, ids)), 0, 0))
        return [Run(ids[i], results[i], hooks.take_captures(i)) for i in range(len(ids))]

    def complete(
        self,
        prompt: Prompt,
        max_tokens: int = 32,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: Experiment | None = None,
        *,
        record: bool = False,
        trace: Trace | None = None,
        speculate: bool = False,
    ) -> Completion:
        """Continue a prompt, greedily unless there is a sampler.

        `speculate` tries several tokens a pass where text repeats. The result is the same.
        """
        settings = Settings(max_tokens, sampler, stop, logprobs, speculate)
        return self._stream(prompt, settings, experiment, record, trace)._finished()

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 32,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: Experiment | None = None,
        *,
        record: bool = False,
        trace: Trace | None = None,
        speculate: bool = False,
    ) -> Stream:
        """As `complete`, but yields the text piece by piece and never splits a character."""
        settings = Settings(max_tokens, sampler, stop, logprobs, speculate)
        return self._stream(prompt, settings, experiment, record, trace)

    def _stream(
        self,
        prompt: Prompt,
        settings: Settings,
        experiment: Experiment | None,
        record: bool,
        trace: Trace | None,
        reuse: Context | None = None,
    ) -> Stream:
        """`reuse` keeps what it shares with the prompt, and must have had the same experiment."""
        ids, context = self._ids(prompt), reuse or self.context()
        continuation = Continuation(ids, settings, self.tokenizer, context)
        hooks = Hooks(self._backend.plan, experiment, record=record, trace=trace)
        recording = self._recording(prompt, ids, hooks, "last") if record else None
        context.truncate(_shared_length(context.tokens, ids[:-1]))
        return Stream(context, hooks, continuation, recording)

    def complete_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 32,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: Experiment | None = None,
    ) -> list[Completion]:
        """As `complete`, for many prompts in shared passes. Each comes out as it would alone."""
        context = self.context()
        settings = Settings(max_tokens, sampler, StopStrings(stop).stops, logprobs)
        continuations = [
            Continuation(ids, settings, self.tokenizer, context)
            for ids in self._ids_of_each(prompts)
        ]
        for _ in generate(context, Hooks(self._backend.plan, experiment), continuations):
            pass
        return [continuation.result() for continuation in continuations]

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._file.metadata, self.tokenizer)

    def tokenize_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A conversation as a prompt, by the file's template, which also gets `variables`."""
        given = {**(variables or {}), "add_generation_prompt": add_generation_prompt}
        return self._chat_template.encode(messages, given)

    def chat(
        self,
        messages: Messages,
        max_tokens: int = 256,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: Experiment | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        record: bool = False,
        trace: Trace | None = None,
        speculate: bool = False,
    ) -> Completion:
        """The assistant's next message: `complete` on the prompt that `tokenize_chat` gives."""
        ids = self.tokenize_chat(messages, variables=variables)
        settings = Settings(max_tokens, sampler, stop, logprobs, speculate)
        return self._stream(ids, settings, experiment, record, trace)._finished()

    def score(
        self,
        prompt: Prompt,
        experiment: Experiment | None = None,
        *,
        continuation: Prompt | None = None,
        window: int | None = None,
        stride: int | None = None,
    ) -> Score:
        """The log-probability and rank of every token but the first, or of a continuation's.

        Two texts are tokenized joined, and a token that spans the join is the continuation's.
        A long text is read `window` tokens at a time, moving on by `stride`, or a whole window.
        """
        size = self.info.vocab_size
        tokens = self.tokenize(prompt) if isinstance(prompt, str) else check_ids(prompt, size)
        start = 1 if continuation is None else len(tokens)
        if isinstance(prompt, str) and isinstance(continuation, str):
            alone, tokens = tokens, self.tokenize(prompt + continuation)
            start = _shared_length(alone, tokens)
        elif isinstance(continuation, str):
            raise EmberError("a continuation may be text only if the prompt is: tokenize it first")
        elif continuation is not None:
            tokens += check_ids(continuation, size)
        hooks = Hooks(self._backend.plan, experiment)
        return score_tokens(self.context(), hooks, check_ids(tokens, size), start, window, stride)

    def _recording(self, prompt: Prompt, ids: list[int], hooks: Hooks, logits: Logits) -> Recording:
        text = prompt if isinstance(prompt, str) else None
        return Recording(self._identity, self.tokenizer, self._backend, hooks, text, ids, logits)

    def _ids(self, prompt: Prompt) -> list[int]:
        ids = self.tokenize(prompt) if isinstance(prompt, str) else prompt
        return check_prompt(ids, self.info, 0, self.info.context_length)

    def _ids_of_each(self, prompts: Iterable[Prompt]) -> list[list[int]]:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise EmberError("a batch is a list of prompts, not one prompt")
        return [self._ids(prompt) for prompt in prompts]


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


def load(
    source: str | os.PathLike[str],
    threads: int | None = None,
    precision: Precision = "high",
    backend: Literal["native", "reference"] = "native",
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    numa: NumaMode | None = None,
) -> Model:
    """Open a GGUF path, a hub GGUF (`owner/repo:file.gguf`) or a hub safetensors id.

    The last is converted to Q8_0 once and cached. `precision="fast"` rounds activations to 8 bits
    and the cache to 16, as llama.cpp does. `tokenizer` is a tokenizer.json to use in place of the
    file's own vocabulary. `numa` places threads on a machine with several nodes.
    """
    one_of("precision", precision, PRECISIONS)
    one_of("backend", backend, ("native", "reference"))
    if (backend, precision) == ("reference", "fast"):
        raise EmberError('the reference backend computes in float64, and has no precision "fast"')
    level, placement = choose_level(), place(numa)
    threads = cpu.choose_threads(threads, frozenset().union(*placement.cpus))
    file = open_gguf(find_model(source))
    plan = build_plan(file)
    engine: Backend = (
        NativeBackend(plan, cpu.load_kernels(level), threads, placement, precision)
        if backend == "native"
        else ReferenceBackend(plan)
    )
    return Model(file, engine, None if tokenizer is None else as_path(tokenizer))
