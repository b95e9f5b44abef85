"""The front door: load a model, run it, and generate with it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, Literal

from ember.audit.identity import ModelIdentity
from ember.audit.manifest import Manifest
from ember.audit.trace import Trace
from ember.errors import EmberError, as_path, check_ids, one_of
from ember.experiments.protocol import Experiment, Outcome
from ember.formats.gguf_reader import GGUFFile, open_gguf
from ember.formats.sources import find_model, find_projector
from ember.formats.weights import Weights
from ember.generation import Completion, Continuation, Settings, Stream, generate
from ember.levels import choose_level
from ember.media.chunks import chunk_tokens, has_chunks, set_media_aside
from ember.media.medium import Medium
from ember.media.projector import Projector
from ember.models import build_plan
from ember.plan.ops import ModelInfo, Plan
from ember.plan.sites import Site, tidy
from ember.recording import Recording
from ember.row_tokens import media_positions, same_token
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

#: Text, token ids, or a list of chunks: text, ids, images, audio and arrays of embedding rows.
Prompt = str | Iterable[int] | Sequence[str | int | Iterable[int] | Medium | Floats]
_Read = tuple[list[int], list[range]]


@dataclass(frozen=True, eq=False)
class Run:
    """One prompt's results. `run["4:after_mlp"]` is a captured site. Every array is a copy."""

    tokens: list[int]
    logits: Floats = field(repr=False)
    captures: dict[Site, Floats] = field(repr=False)
    manifest: Manifest | None = field(default=None, repr=False)
    #: The positions that each chunk of the prompt took. Text or ids alone are one chunk.
    chunks: list[range] = field(default_factory=list, repr=False)

    @property
    def media_positions(self) -> list[list[int]]:
        """The positions of the rows of each image, clip or array, less the tokens around them."""
        return media_positions(self.tokens)

    def __getitem__(self, site: str) -> Floats:
        if site not in self:
            held = ", ".join(list(self.captures)[:8]) + (", ..." if len(self.captures) > 8 else "")
            raise EmberError(f"site {site!r} was not captured; this run has {held or 'none'}")
        return self.captures[tidy(site)]

    def __contains__(self, site: object) -> bool:
        return tidy(str(site)) in self.captures


class Model:
    """Made by `ember.load`. It holds no state between calls, so threads may share it."""

    def __init__(
        self,
        file: GGUFFile,
        backend: Backend,
        tokenizer_path: Path | None,
        projector: Projector | None = None,
    ) -> None:
        self._file, self._projector = file, projector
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
        """Every site of the language model, in execution order."""
        return self._backend.plan.sites

    @property
    def encoder_sites(self) -> tuple[Site, ...]:
        """Those of the vision or audio encoder, if there is a projector."""
        return self._backend.plan.encoder_sites

    @property
    def weights(self) -> Weights:
        """Dequantized and read-only, by GGUF name: `model.weights["blk.0.attn_output.weight"]`."""
        return Weights(self._file.tensors)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Built on first use: running token ids needs none."""
        return Tokenizer._from_file(self._file)

    def tokenize(
        self, text: str | Medium, add_bos: bool | None = None, special: bool = True
    ) -> list[int]:
        """`add_bos=None` does as the file says. `special` reads `<|im_end|>` as one token.

        An image or a clip gets no BOS. Its ids carry it with them, for as long as they are kept.
        """
        if isinstance(text, Medium):
            if self._projector is None:
                raise EmberError(f"{text} needs the model's projector: name its file as mmproj")
            return self._projector.tokens(text, self.tokenizer)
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
        ids, chunks = self._read(prompt)
        hooks = Hooks(self._backend.plan, experiment, capture, record=record, trace=trace)
        recording = self._recording(prompt, ids, hooks, logits) if record else None
        [run] = self._run([(ids, chunks)], logits, hooks)
        return run if recording is None else replace(run, manifest=recording.finish([], None, None))

    def run_batch(
        self,
        prompts: Iterable[Prompt],
        capture: Iterable[str] = (),
        logits: Logits = "last",
        experiment: Experiment | None = None,
    ) -> list[Run]:
        """As `run`, for many prompts in shared passes. Each gets the bits it would get alone."""
        return self._run(
            self._read_each(prompts), logits, Hooks(self._backend.plan, experiment, capture)
        )

    def _run(self, prompts: list[_Read], logits: Logits, hooks: Hooks) -> list[Run]:
        ids = [tokens for tokens, _ in prompts]
        one_of("logits", logits, LOGITS)
        if logits == "none":
            hooks.require_no_logit_captures()
        hooks.before_prefill(ids)
        spans = [make_span(sequence, 0, tokens, logits) for sequence, tokens in enumerate(ids)]
        results = evaluate(self._backend.session(), spans, hooks, "prefill", keep_cache=False)
        hooks.finish(Outcome(sum(map(len, ids)), 0, 0))
        return [
            Run(tokens, results[i], hooks.take_captures(i), None, chunks)
            for i, (tokens, chunks) in enumerate(prompts)
        ]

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
            for ids, _ in self._read_each(prompts)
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
        plain, inserts = set_media_aside(messages, self._chat_template.source, self.tokenize)
        return self._chat_template.encode(plain, given, inserts)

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
        tokens = check_ids(self._tokens(prompt)[0], size)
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
        projector = self._projector.identity if self._projector else None
        return Recording(
            self._identity, projector, self.tokenizer, self._backend, hooks, text, ids, logits
        )

    def _tokens(self, prompt: Any) -> tuple[object, list[range]]:
        """Not yet checked. A BOS belongs to no chunk, and is never put before ids or rows."""
        if not has_chunks(prompt):
            return self.tokenize(prompt) if isinstance(prompt, str) else prompt, []
        each = chunk_tokens(prompt, self.info, lambda: self.tokenizer, self.tokenize)
        ids = own = list(chain.from_iterable(each))
        if isinstance(prompt[0], str | Medium):
            ids = self.tokenizer._with_bos(own, None)
        starts = accumulate(map(len, each), initial=len(ids) - len(own))
        return ids, [range(*ends) for ends in pairwise(starts)]

    def _read(self, prompt: Prompt) -> _Read:
        tokens, chunks = self._tokens(prompt)
        ids = check_prompt(tokens, self.info, 0, self.info.context_length)
        return ids, chunks or [range(len(ids))]

    def _ids(self, prompt: Prompt) -> list[int]:
        return self._read(prompt)[0]

    def _read_each(self, prompts: Iterable[Prompt]) -> list[_Read]:
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise EmberError("a batch is a list of prompts, not one prompt")
        return [self._read(prompt) for prompt in prompts]


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next(
        (i for i, pair in enumerate(pairs) if not same_token(*pair)), min(len(first), len(second))
    )


def load(
    source: str | os.PathLike[str],
    threads: int | None = None,
    precision: Precision = "high",
    backend: Literal["native", "reference"] = "native",
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    numa: NumaMode | None = None,
    mmproj: str | os.PathLike[str] | None = None,
) -> Model:
    """Open a GGUF path, a hub GGUF (`owner/repo:file.gguf`) or a hub safetensors id.

    The last is converted to Q8_0 once and cached. `precision="fast"` rounds activations to 8 bits
    and the cache to 16, as llama.cpp does. `tokenizer` is a tokenizer.json to use in place of the
    file's own vocabulary. `numa` places threads on a machine with several nodes.
    `mmproj` is the projector for images or audio, which a converted hub model brings along.
    """
    one_of("precision", precision, PRECISIONS)
    one_of("backend", backend, ("native", "reference"))
    if (backend, precision) == ("reference", "fast"):
        raise EmberError('the reference backend computes in float64, and has no precision "fast"')
    level, placement = choose_level(), place(numa)
    n_threads = cpu.choose_threads(threads, frozenset().union(*placement.cpus))

    def backend_for(plan: Plan) -> Backend:
        if backend == "reference":
            return ReferenceBackend(plan)
        return NativeBackend(plan, cpu.load_kernels(level), n_threads, placement, precision)

    file = open_gguf(find_model(source))
    plan, projector = build_plan(file), None
    if (path := find_projector(mmproj, source, file.path)) is not None:
        projector = Projector(open_gguf(path), plan.info, backend_for)
        plan = replace(plan, encoder_sites=projector.encoder.plan.sites)
    return Model(
        file, backend_for(plan), None if tokenizer is None else as_path(tokenizer), projector
    )
