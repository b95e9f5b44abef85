"""The front door: load a model, run it, and generate with it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from ember.audit.manifest import Manifest
from ember.audit.trace import Trace
from ember.errors import (
    EmberError,
    as_path,
    check_ids,
    flag,
    one_of,
    optional_flag,
    require_instance,
)
from ember.experiments.protocol import Experiment, Outcome
from ember.formats.sources import find_model, find_projector
from ember.formats.weights import Weights
from ember.generation import Completion, Continuation, Settings, Stream, generate
from ember.media.medium import Medium
from ember.opening import Engine, GpuLayers, Opened, Reference, open_model
from ember.plan.ops import ModelInfo
from ember.plan.sites import Site, tidy
from ember.prompts import Prompt, Tokens
from ember.recording import Recording
from ember.row_tokens import media_positions, shared_length
from ember.runtime.backend import Backend, Floats, Precision
from ember.runtime.batch import LOGITS, Logits, evaluate, make_span
from ember.runtime.context import Context
from ember.runtime.hooks import Hooks
from ember.runtime.numa import NumaMode
from ember.scoring import Score, score_tokens
from ember.text.contents import Messages
from ember.text.sampling import SamplerChain
from ember.text.stops import StopStrings
from ember.text.tokenizer import Tokenizer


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
    """Made by `ember.load`. It holds no state between calls, so threads may share it.

    It is pickled by reference: the receiver opens the same paths, and checks what it finds there.
    """

    def __init__(self, opened: Opened) -> None:
        self._opened: Opened | None = opened

    def __repr__(self) -> str:
        if self._opened is None:
            return "<ember.Model, closed>"
        return f"<ember.Model {self.info.architecture} from {self.path}>"

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._parts.reference(), self._parts.reader.given_tokenizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the file. Results stay valid. Contexts and streams keep it until they go."""
        self._opened = None

    @property
    def _parts(self) -> Opened:
        if self._opened is None:
            raise EmberError("this model is closed: load it again")
        return self._opened

    @property
    def _backend(self) -> Backend:
        return self._parts.backend

    @property
    def path(self) -> Path:
        """The GGUF file. It is mapped: once it is rewritten in place, the model refuses to run."""
        return self._parts.file.path

    @property
    def sha256(self) -> str:
        """Of the file, or of a split file's parts joined. Computed once, on first use."""
        return self._parts.identity.sha256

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
        return Weights(self._parts.file)

    @property
    def tokenizer(self) -> Tokenizer:
        """Built on first use: running token ids needs none."""
        return self._parts.reader.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer is not None:
            require_instance("a model's tokenizer", tokenizer, Tokenizer, "an ember.Tokenizer")
        self._parts.reader.given_tokenizer = tokenizer

    def tokenize(
        self, text: str | Medium, add_bos: bool | None = None, special: bool = True
    ) -> list[int]:
        """`add_bos=None` does as the file says. `special` reads `<|im_end|>` as one token.

        An image or a clip gets no BOS. Its ids carry it with them, for as long as they are kept.
        """
        add_bos, special = optional_flag("add_bos", add_bos), flag("special", special)
        return self._parts.reader.tokenize(text, add_bos, special)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.tokenizer._decoder().whole(check_ids(ids, self.info.vocab_size))

    def context(self, n_ctx: int | None = None) -> Context:
        """Empty sequences of at most `n_ctx` tokens each, or as many as the model allows."""
        return Context(self._backend, self._parts.identity, n_ctx)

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
        read, record = self._parts.reader.read(prompt), flag("record", record)
        hooks = Hooks(self._backend.plan, experiment, capture, record=record, trace=trace)
        recording = self._recording(prompt, read.ids, hooks, logits) if record else None
        [run] = self._run([read], logits, hooks)
        return run if recording is None else replace(run, manifest=recording.finish([], None, None))

    def run_batch(
        self,
        prompts: Iterable[Prompt],
        capture: Iterable[str] = (),
        logits: Logits = "last",
        experiment: Experiment | None = None,
    ) -> list[Run]:
        """As `run`, for many prompts in shared passes. Each gets the bits it would get alone."""
        each = self._parts.reader.read_each(prompts)
        return self._run(each, logits, Hooks(self._backend.plan, experiment, capture))

    def _run(self, prompts: list[Tokens], logits: Logits, hooks: Hooks) -> list[Run]:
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
        ids, context, record = self._ids(prompt), reuse or self.context(), flag("record", record)
        continuation = Continuation(ids, settings, self.tokenizer, context)
        hooks = Hooks(self._backend.plan, experiment, record=record, trace=trace)
        recording = self._recording(prompt, ids, hooks, "last") if record else None
        context.truncate(shared_length(context.tokens, ids[:-1]))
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
            for ids, _ in self._parts.reader.read_each(prompts)
        ]
        for _ in generate(context, Hooks(self._backend.plan, experiment), continuations):
            pass
        return [continuation.result() for continuation in continuations]

    def tokenize_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool | None = None,
    ) -> list[int]:
        """A conversation as a prompt, by the file's template, which also gets `variables`.

        It ends with the start of a new turn of the assistant's, unless `add_generation_prompt` is
        False. With `continue_final_message`, it ends with the last message's text instead.
        """
        new_turn = optional_flag("add_generation_prompt", add_generation_prompt)
        continuing = optional_flag("continue_final_message", continue_final_message)
        variables = {} if variables is None else variables
        return self._parts.reader.read_chat(messages, variables, new_turn, continuing)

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
        continue_final_message: bool | None = None,
        record: bool = False,
        trace: Trace | None = None,
        speculate: bool = False,
    ) -> Completion:
        """The assistant's next message: `complete` on the prompt that `tokenize_chat` gives."""
        self._parts.reader.refuse_if_far_too_long(messages)
        ids = self.tokenize_chat(
            messages, variables=variables, continue_final_message=continue_final_message
        )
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
        if window is None:
            try:
                self._parts.reader.refuse_if_far_too_long([prompt, continuation])
            except EmberError as error:
                raise EmberError(f"{error}: give a window") from None
        tokens, start = self._parts.reader.to_score(prompt, continuation)
        hooks = Hooks(self._backend.plan, experiment)
        return score_tokens(self.context(), hooks, tokens, start, window, stride)

    def _recording(self, prompt: Prompt, ids: list[int], hooks: Hooks, logits: Logits) -> Recording:
        text = prompt if isinstance(prompt, str) else None
        return Recording(self._parts, hooks, text, ids, logits)

    def _ids(self, prompt: Prompt) -> list[int]:
        return self._parts.reader.read(prompt).ids


def require_model(value: object, name: str = "model") -> None:
    require_instance(name, value, Model, "a model that ember.load has opened")


def _unpickled(reference: Reference, tokenizer: Tokenizer | None) -> Model:
    opened = reference.open("this process")
    opened.reader.given_tokenizer = tokenizer
    return Model(opened)


def load(
    source: str | os.PathLike[str],
    threads: int | None = None,
    precision: Precision = "high",
    backend: Literal["native", "reference"] = "native",
    *,
    type: Literal["f32", "f16", "bf16", "q8_0"] | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    numa: NumaMode | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    packed: bool = False,
    n_gpu_layers: GpuLayers | None = None,
    device: str | int | None = None,
) -> Model:
    """Open a GGUF path, a hub GGUF (`owner/repo:file.gguf`, `owner/repo:Q4_K_M`) or a hub id.

    The last is converted to `type`, by default Q8_0, once and cached. `@revision` may follow a
    repository's name, and a huggingface.co URL works too.

    `precision="fast"` rounds activations to 8 bits and the cache to 16, as llama.cpp does.
    `tokenizer` is a tokenizer.json to use in place of the file's own vocabulary.
    `numa` places threads on a machine with several nodes.
    `mmproj` is the projector for images or audio, which a converted hub model brings along.
    `packed` keeps a second copy of quantized matrices in memory, which speeds up short passes.

    `n_gpu_layers` runs that many of the last layers on a GPU, with the same bits: -1 is all, and
    "auto" as many as fit. `device` is part of a name that `ember info` lists, or its number there.
    """
    engine = Engine(threads, precision, backend, numa, flag("packed", packed), n_gpu_layers, device)
    backends = engine.backends()  # Before any download, since it checks the other arguments.
    path = find_model(source, type)
    opened = open_model(path, find_projector(mmproj, source, path), engine, backends)
    if tokenizer is not None:
        opened.reader.use_tokenizer_json(as_path(tokenizer))
    return Model(opened)
