"""A loaded model, which runs, generates and scores. Each kind of call is imported on first use."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from numpy.typing import ArrayLike

from ember.api.calls import InUse
from ember.api.loading import LoadedModel
from ember.api.origins import UsedModel
from ember.api.prompts import Answer, Positions, Prompt
from ember.backends.protocol import Precision
from ember.errors import EmberError, check_ids, finite_number, flag, optional_flag, require_instance
from ember.experiments.lineup import AnyExperiment
from ember.formats.json_files import Json
from ember.media.medium import Medium
from ember.plan.ops.op import Rule
from ember.plan.plan import ModelInfo, Plan
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.records.models import ModelRecord
from ember.runtime.call import expand_sites
from ember.runtime.spans import Logits
from ember.text.contents import Messages
from ember.text.tokenizer import Tokenizer, bos_rule_of, spell, with_bos_rule
from ember.version import ARITHMETIC_VERSION

if TYPE_CHECKING:
    from ember.api.batches import ResultList
    from ember.api.context import Context
    from ember.api.generation import Stream
    from ember.api.gradients import Differentiable
    from ember.api.piece import Piece
    from ember.api.results import Completion, Gradients, Run, Score, VariantRun
    from ember.api.tape import Tape
    from ember.formats.lora.adapter import Adapter
    from ember.formats.sae.sae import SAE
    from ember.formats.weights import Weights
    from ember.plan.direct_path import DirectPath
    from ember.plan.heads import Head
    from ember.plan.transforms.holds import Hold
    from ember.records.trace import Trace
    from ember.text.sampling import SamplerChain


class Model:
    """Made by `ember.load`. It holds no state between calls, so threads may share it.

    It is pickled by reference: the receiver opens the same paths, and checks what it finds there.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded: LoadedModel | None = loaded
        self._record: ModelRecord | None = None

    def __repr__(self) -> str:
        if self._loaded is None:
            return "<ember.Model, closed>"
        added = "".join(f" with {adapter.path}" for adapter in self.adapters)
        return f"<ember.Model {self.info.architecture} from {self.path}{added}>"

    def __reduce__(self) -> tuple[object, ...]:
        from ember.api.opener import opener_of

        return opener_of(Model, self._parts, "this process"), ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the file. Results stay valid. Contexts and streams keep it until they go."""
        self._loaded = None

    def opener(self, threads: int = 1) -> Callable[[], Model]:
        """A function that opens this model's file again, on so many threads and with no projector.

        It can be pickled for other processes, and two for the same model are equal.
        """
        from ember.api.opener import for_worker, opener_of

        return opener_of(Model, for_worker(self._parts, threads), "a worker")

    @property
    def _parts(self) -> LoadedModel:
        if self._loaded is None:
            raise EmberError("this model is closed: load it again")
        return self._loaded

    @property
    def _in_use(self) -> InUse:
        if self._record is None:
            self._record = UsedModel(self._parts)
        return InUse(self._parts, self._record)

    @property
    def _plan(self) -> Plan:
        return self._parts.backend.plan

    # What the model is

    @property
    def path(self) -> Path:
        """The GGUF file. It is mapped: once it is rewritten in place, the model refuses to run."""
        return self._parts.file.path

    @property
    def sha256(self) -> str:
        """The hash of the file, or of a split file's parts joined, without adapters or SAEs."""
        return self._parts.identity.sha256

    @property
    def info(self) -> ModelInfo:
        """The architecture, the name, and the numbers of layers, heads and tokens."""
        return self._plan.info

    @property
    def backend(self) -> str:
        """The backend's name: "native" or "reference"."""
        return self._parts.backend.name

    @property
    def precision(self) -> Precision:
        """The precision that was given to `ember.load`: "high" or "fast"."""
        return self._parts.backend.precision

    @property
    def arithmetic(self) -> tuple[int | str, ...]:
        """What decides a file's bits: the arithmetic version, the backend and the precision.

        Then come any "long_rope", and the file's keys that ember 0.5.0 read otherwise.
        """
        long_rope = ["long_rope"] if self._plan.long_rope else []
        usual = ARITHMETIC_VERSION, self.backend, self.precision
        return (*usual, *long_rope, *self._plan.corrected_keys)

    def describe(self) -> Json:
        """The sections `model`, `tokenizer` and `runtime` that a manifest of its runs has."""
        from ember.api.recording import describe_setting

        return describe_setting(self._parts)

    @property
    def weights(self) -> Weights:
        """Dequantized and read-only, by GGUF name: `model.weights["blk.0.attn_output.weight"]`."""
        from ember.formats.weights import Weights

        assert self._plan.file is not None
        return Weights(self._plan.file, self.adapters)

    def head(self, layer: int, head: int, *, fold_norms: bool = True) -> Head:
        """One attention head's weights, dequantized, as TransformerLens has them.

        Args:
            layer: From 0. A negative one counts from the last.
            head: From 0.
            fold_norms: Fold in the norms' gains and biases, and a LayerNorm's centring.

        Returns:
            A `Head`, with `W_Q`, `W_K`, `W_V`, `W_O`, their biases, and the products `QK` and `OV`.
        """
        from ember.plan.heads import head_of

        if folds := flag("fold_norms", fold_norms):
            self._plan.require_one_stream("folding norms into a head", "pass fold_norms=False")
        return head_of(self.unspliced()._plan, layer, head, folds)

    # Sites

    @property
    def sites(self) -> tuple[Site, ...]:
        """Every site of the language model, in execution order."""
        return self._plan.sites

    @property
    def encoder_sites(self) -> tuple[Site, ...]:
        """The sites of the vision or audio encoder, if there is a projector."""
        return self._plan.encoder_sites

    def expand_sites(self, names: Iterable[str]) -> list[Site]:
        """The sites that names such as "*:heads" or "-3--1:after_mlp" stand for, in order."""
        return expand_sites(self._plan, names)

    def _one_site(self, name: str) -> Site:
        if len(sites := self.expand_sites([name])) > 1 or sites[0].encoder:
            raise EmberError(f"expected one site of the language model, not {name!r}")
        return sites[0]

    def site_shape(self, site: str) -> tuple[int | None, ...]:
        """The shape of one row of a site. None stands for the number of keys."""
        return tuple(size for _, size in self._plan.at[self._one_site(site)].out.axes)

    def direct_path(self, start: str, end: str) -> DirectPath:
        """The linear way from the site `start` to the later site `end`.

        Returns:
            A path whose `pull_back` turns a direction that reads `end` into one that reads `start`.
        """
        from ember.plan.direct_path import DirectPath

        sites, plain = (self._one_site(start), self._one_site(end)), self.unspliced()._plan
        return DirectPath(plain if plain.at.keys() >= set(sites) else self._plan, *sites)

    # Adapters

    def with_adapter(
        self, path: str | os.PathLike[str], strength: float = 1.0, *, any_base: bool = False
    ) -> Model:
        """This model with a LoRA adapter, whose effect is multiplied by `strength`.

        `path` is a GGUF adapter, a PEFT folder, or the name of either on the hub. Nothing is
        merged: both models share the weights, and this one stays as it is. Adapters add up.
        `any_base` allows one that names another model as its base.
        """
        from ember.api.adapters import check_base, find_adapter, read_adapter

        strength = finite_number("strength", strength)
        found = find_adapter(path, self.info.architecture)
        loaded = self._parts.with_adapter(adapter := read_adapter(found, strength, self._plan))
        if not flag("any_base", any_base):
            check_base(adapter, self._parts.identity.path, self.info.name)
        return Model(loaded)

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """The LoRA adapters, in order. Each has a `path`, a `strength` and a `sha256`."""
        return self._plan.adapters

    # Sparse autoencoders

    def splice(self, sae: SAE | Iterable[SAE]) -> Model:
        """This model with an SAE in it, and the sites `L:features` and `L:reconstruction_error`.

        Both models share the weights, and have the same bits until one of those sites is edited.

        Args:
            sae: From `research.SAE.load`: an SAE, or a whole set of transcoders. It may also be a
                list of SAEs. L is the layer of each.
        """
        from ember.formats.sae.transcoders import members_of

        return Model(self._parts.with_saes(members_of(sae, self.info.n_layers)))

    @property
    def saes(self) -> tuple[SAE, ...]:
        """The SAEs that were spliced in, sorted by layer."""
        return self._parts.saes

    def unspliced(self) -> Model:
        """This model without its SAEs."""
        return Model(self._parts.without_saes())

    # Text

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer. It is built on first use, since running token ids needs none."""
        return self._parts.reader.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer is not None:
            require_instance("a model's tokenizer", tokenizer, Tokenizer, "an ember.Tokenizer")
        reader, self._record = self._parts.reader, None
        bos = bos_rule_of(reader.given_tokenizer) if reader.given_tokenizer else None
        reader.use(tokenizer)
        if bos is not None:
            reader.use(with_bos_rule(reader.tokenizer, bos))

    def tokenize(
        self, text: str | Medium, add_bos: bool | None = None, special: bool = True
    ) -> list[int]:
        """The token ids of a text, an image or a clip.

        Args:
            text: An image or a clip gets no BOS. Its ids carry it with them, so keep them as the
                list that is returned.
            add_bos: Whether to start with the BOS token. None does as the model was loaded.
            special: Read text such as `<|im_end|>` as that one control token.
        """
        add_bos, special = optional_flag("add_bos", add_bos), flag("special", special)
        return self._parts.reader.tokenize(text, add_bos, special)

    def tokenize_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool | None = None,
    ) -> list[int]:
        """The token ids of a conversation, by the file's chat template.

        Args:
            messages: Dicts with a `role` and a `content`.
            add_generation_prompt: End with the start of a new turn of the assistant's. That is the
                default, unless the last message is the assistant's.
            variables: More values for the template, such as `tools`.
            continue_final_message: End with the last message's text instead, so that the model goes
                on with it. That is the default if the message is the assistant's.
        """
        new_turn = optional_flag("add_generation_prompt", add_generation_prompt)
        continuing = optional_flag("continue_final_message", continue_final_message)
        return self._parts.reader.chat(messages, variables, new_turn, continuing).ids

    def detokenize(self, ids: Iterable[int]) -> str:
        """The text of token `ids`. Bytes that are no whole character become U+FFFD."""
        return spell(self.tokenizer, check_ids(ids, self.info.vocab_size))

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids that `run` reads for any prompt: text, ids, a conversation or chunks."""
        return self._parts.reader.one(prompt).ids

    def encode_batch(self, prompts: Iterable[Prompt]) -> list[list[int]]:
        """For each of `prompts`, the ids that `run_batch` reads."""
        return [each.ids for each in self._parts.reader.many(prompts)]

    def token_labels(self, prompt: Prompt) -> list[str]:
        """The text of the token at each position of a prompt, with its leading space."""
        return self.tokenizer.labels(self.encode(prompt))

    def find(
        self, prompt: Prompt, text: str, occurrence: int | None = None, *, word_parts: bool = False
    ) -> list[int]:
        """The positions of the tokens that spell `text`, wherever it stands as whole words.

        Args:
            prompt: Any prompt. A chat's messages are searched before its template's own text.
            text: What to find.
            occurrence: Picks one place: 1 is the first, and -1 the last.
            word_parts: Accept a text that is only a part of a word or of a token.
        """
        read = self._parts.reader.one(prompt)
        return read.find(text, occurrence, flag("word_parts", word_parts))

    def positions(self, prompt: Prompt, positions: Positions) -> list[int]:
        """What a slice, a `Role` or a list of `positions` stands for in a `prompt`, from 0."""
        return self._parts.reader.positions(positions, [self.encode(prompt)])[0]

    # Running

    def context(self, n_ctx: int | None = None) -> Context:
        """Empty sequences of at most `n_ctx` tokens each, or as many as the model allows."""
        from ember.api.context import Context

        return Context(self._parts.backend, self._parts.identity, n_ctx, self._parts.reader)

    def run(
        self,
        prompt: Prompt,
        capture: Iterable[str] = (),
        logits: Logits = "last",
        experiment: AnyExperiment = None,
        *,
        record: bool = False,
        trace: Trace | None = None,
    ) -> Run:
        """Read a prompt once.

        Args:
            prompt: Text, token ids, a conversation's messages, or a list of chunks.
            capture: The sites whose values to keep, such as `["4:after_mlp", "*:heads"]`.
            logits: The positions that get logits: "last", "all" or "none".
            experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.
            record: Give the result a `manifest`, which `research.replay` can repeat.
            trace: An `ember.Trace` to fill with the ops that ran.

        Returns:
            A `Run`. Its `logits` are [rows, vocabulary], and each capture is [positions, ...].
        """
        from ember.api import running

        use, owner = self._in_use, weakref.ref(self)
        return running.run(use, owner, prompt, capture, logits, experiment, record, trace)

    def run_batch(
        self,
        prompts: Iterable[Prompt],
        capture: Iterable[str] = (),
        logits: Logits = "last",
        experiment: AnyExperiment = None,
        *,
        positions: Positions = None,
    ) -> ResultList[Run]:
        """As `run`, for many prompts in shared passes. Each gets the bits it would get alone.

        Tokens that several prompts start with are computed once. The other arguments are those
        of `run`.

        Args:
            prompts: A list of prompts, which may differ in length.
            experiment: As in `run`. An edit may differ by prompt, with `PerPrompt`.
            positions: The only rows to capture: a list, in its order, or a slice or a `Role`.
                Negative ones count from each prompt's end. A `PerPrompt` gives each prompt its own.

        Returns:
            A list with a `Run` for each prompt, which also has `save`.
        """
        from ember.api import running

        use, owner = self._in_use, weakref.ref(self)
        return running.run_batch(use, owner, prompts, capture, logits, experiment, positions)

    def run_variants(
        self,
        prompts: Iterable[Prompt],
        variants: Iterable[AnyExperiment],
        experiment: AnyExperiment = None,
        *,
        continuations: Iterable[Iterable[int]] | None = None,
        logits: Literal["last", "all"] | int = "last",
        tokens: Iterable[int] | None = None,
        capture: Iterable[str] = (),
        output: str | None = None,
    ) -> Iterator[VariantRun]:
        """The logits of each prompt under `experiment`, and then under that and each variant.

        A variant is computed from the site and the position where it first differs, with the bits
        of a full run. `research.sweep` is built on this.

        Args:
            prompts: A list of prompts.
            variants: A list of experiments.
            experiment: It is in the background of every run, and acts before the variant.
            continuations: For each prompt, ids to read after it. All their rows get logits.
            logits: The positions of the prompt that get logits: "last", "all", or so many last.
            tokens: The only ids whose logits are computed. By default, all.
            capture: The sites to keep of each prompt's run without a variant.
            output: A site whose flattened rows take the place of the logits, so that `tokens` are
                its columns. The variants stop there.

        Yields:
            A `VariantRun` for each run, whose logits are [rows, tokens]. Each prompt's own run
            comes first, and the others in any order.
        """
        from ember.api import running

        backend, ids = self._parts.backend, self.encode_batch(prompts)
        end = None if output is None else self._one_site(output)
        return running.run_variants(
            backend, ids, variants, experiment, continuations, logits, tokens, capture, end
        )

    def gradients(
        self,
        prompt: Prompt,
        metric: Differentiable | ArrayLike,
        at: Iterable[str],
        rule: Rule = "exact",
        experiment: AnyExperiment = None,
        *,
        capture: Iterable[str] = (),
        clean: Run | ArrayLike | None = None,
    ) -> Gradients:
        """The gradient of a metric with respect to some sites.

        Args:
            prompt: Text, token ids, a conversation's messages, or a list of chunks.
            metric: A built-in one from `ember.research`, or [vocabulary] weights on the last
                logits.
            at: The sites, such as `["*:heads"]`.
            rule: "exact", or "relp" for relevance propagation.
            experiment: Built-in edits, which are differentiated through, and any observers.
            capture: The sites whose own values the result keeps in `activations`.
            clean: The run or the logits that `kl_divergence` compares with.

        Returns:
            The metric's `value`, and for each site a gradient in the shape of its capture.
        """
        read: Any = self._parts.reader.one(prompt)
        each = None if clean is None else [clean]
        [found] = self.gradients_batch(
            [read], metric, at, rule, experiment, capture=capture, clean=each
        )
        return found

    def gradients_batch(
        self,
        prompts: Iterable[Prompt],
        metric: Differentiable | ArrayLike,
        at: Iterable[str],
        rule: Rule = "exact",
        experiment: AnyExperiment = None,
        *,
        capture: Iterable[str] = (),
        clean: Iterable[Run | ArrayLike] | None = None,
        after: Iterable[Run | None] | None = None,
    ) -> list[Gradients]:
        """As `gradients`, for many prompts at once. The other arguments are those of `gradients`.

        Args:
            prompts: A list of prompts.
            metric: As in `gradients`. Weights may also be [prompts, vocabulary].
            clean: For `kl_divergence`, a run or logits for each prompt.
            after: For each prompt, None or a run of its first tokens that captured "*:key" and
                "*:value". Only the later rows are then computed, edited and returned.

        Returns:
            A `Gradients` for each prompt.
        """
        from ember.api.gradients import gradients_of

        use = self._in_use
        return gradients_of(use, self, prompts, metric, at, rule, experiment, capture, clean, after)

    def linearize(
        self,
        prompt: Prompt,
        experiment: AnyExperiment = None,
        rule: Rule = "exact",
        hold: Iterable[Hold] | Hold = (),
    ) -> Tape:
        """Read a prompt once, and keep that pass so that it can be run backwards many times.

        Args:
            prompt: Text, token ids, a conversation's messages, or a list of chunks.
            experiment: Built-in edits, which are differentiated through, and any observers.
            rule: "exact", or "relp" for relevance propagation.
            hold: Any of "norms", "patterns" and "mlps", which then count as constants in the
                backward pass. No forward value changes.

        Returns:
            A `Tape`, which has every site's value, and whose `vjp` gives gradients.
        """
        from ember.api.tape import Tape

        return Tape(self._parts.backend, self.encode(prompt), experiment, rule, hold)

    def piece(self, start: str, end: str, head: int | None = None) -> Piece:
        """The part of the model that makes `end` of `start`, to run by itself on any rows.

        It cannot include attention. With `head`, it makes only that head's query, key or value.
        """
        from ember.api.piece import Piece

        return Piece(self._parts.backend, self._one_site(start), self._one_site(end), head)

    def matmul(self, x: ArrayLike, weights: ArrayLike) -> Floats:
        """`x @ weights.T` in float32 on the model's threads, with the same bits on every CPU."""
        from ember.api.piece import multiply

        return multiply(self._parts.backend, x, weights)

    def unembed(self, residuals: ArrayLike) -> Floats:
        """The logits that rows of the stream would give as the last layer's output.

        Args:
            residuals: Floats, [..., hidden], or [..., streams, hidden] in a model with several.

        Returns:
            Float32, [..., vocabulary].
        """
        from ember.api.piece import unembed

        return unembed(self._parts.backend, residuals)

    # Generating

    def complete(
        self,
        prompt: Prompt,
        max_tokens: int = 32,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: AnyExperiment = None,
        *,
        record: bool = False,
        trace: Trace | None = None,
        speculate: bool = False,
        capture: Iterable[str] = (),
    ) -> Completion:
        """Continue a prompt.

        Args:
            prompt: Text, token ids, a conversation's messages, or a list of chunks.
            max_tokens: The most tokens to generate.
            sampler: How each token is chosen. None takes the likeliest.
            stop: A text, or several, before which the answer ends. A thought may hold them.
            logprobs: With a number k, the result has each token's log-probability and the k
                likeliest tokens.
            experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.
            record: Give the result a `manifest`, which `research.replay` can repeat.
            trace: An `ember.Trace` to fill with the ops that ran.
            speculate: Try several tokens in a pass where text repeats. The result is the same.
            capture: The sites whose values to keep, such as `["4:after_mlp", "*:heads"]`.

        Returns:
            A `Completion`, with the new `text` and `tokens`, and the text's `thought` and `answer`.
        """
        from ember.api import generation

        settings = generation.GenerationSettings(max_tokens, sampler, stop, logprobs, speculate)
        use, watching = self._in_use, (experiment, capture, record, trace)
        return generation.read_to_end(
            generation.stream(use, "complete", prompt, settings, *watching)
        )

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 32,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: AnyExperiment = None,
        *,
        record: bool = False,
        trace: Trace | None = None,
        speculate: bool = False,
        capture: Iterable[str] = (),
        context: Context | None = None,
    ) -> Stream:
        """As `complete`, but yields the text piece by piece and never splits a character.

        The other arguments are those of `complete`.

        Args:
            context: From `model.context()`. Rows of its sequence 0 that this call would compute
                again, with the same tokens and edits, are reused. The result is that of a fresh
                context. Afterwards it holds all that was read.

        Returns:
            An iterator of texts. Once it is exhausted, its `completion` has the whole result.
        """
        from ember.api import generation

        settings = generation.GenerationSettings(max_tokens, sampler, stop, logprobs, speculate)
        watching = experiment, capture, record, trace
        return generation.stream(self._in_use, "stream", prompt, settings, *watching, context)

    def complete_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 32,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: AnyExperiment = None,
        *,
        capture: Iterable[str] = (),
        samples: int = 1,
    ) -> ResultList[Completion]:
        """As `complete`, for many prompts in shared passes. Each comes out as it would alone.

        The other arguments are those of `complete`.

        Args:
            prompts: A list of prompts, which may differ in length.
            sampler: Every prompt starts from its seed, but one that is listed again is a new draw.
                Each completion's `seed` gives that completion alone.
            samples: How many completions each prompt gets. It is read once for all of them. With
                several, every completion of the batch is an independent draw.

        Returns:
            A flat list, which also has `save`: the first prompt's `Completion`s, then the second's,
            and so on.
        """
        from ember.api import generation

        settings = generation.GenerationSettings(max_tokens, sampler, stop, logprobs)
        use = self._in_use
        return generation.complete_batch(use, prompts, settings, experiment, capture, samples)

    def chat(
        self,
        messages: Messages,
        max_tokens: int = 256,
        sampler: SamplerChain | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
        experiment: AnyExperiment = None,
        *,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        record: bool = False,
        trace: Trace | None = None,
        speculate: bool = False,
        capture: Iterable[str] = (),
    ) -> Completion:
        """The assistant's next message: `complete` on the prompt that `tokenize_chat` gives.

        The other arguments are those of `complete`.

        Args:
            messages: Dicts with a `role` and a `content`.
            variables: More values for the chat template, such as `tools`.
            continue_final_message: Go on with the last message's text, and begin no new turn. That
                is the default if the message is the assistant's. False closes it.
        """
        from ember.api import generation

        self._parts.reader.refuse_if_far_too_long(messages)
        ids = self.tokenize_chat(
            messages, variables=variables, continue_final_message=continue_final_message
        )
        settings = generation.GenerationSettings(max_tokens, sampler, stop, logprobs, speculate)
        use, watching = self._in_use, (experiment, capture, record, trace)
        return generation.read_to_end(generation.stream(use, "chat", ids, settings, *watching))

    # Scoring

    def score(
        self,
        prompt: Prompt,
        experiment: AnyExperiment = None,
        *,
        continuation: Answer | None = None,
        window: int | None = None,
        stride: int | None = None,
        capture: Iterable[str] = (),
    ) -> Score:
        """The log-probability and rank of every token but the first, or of a continuation's.

        Args:
            prompt: Text, token ids, a conversation's messages, or a list of chunks.
            experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.
            continuation: Text or ids to score after the prompt. A text follows the prompt as a
                metric's answer does.
            window: For a long text, how many tokens are read at a time.
            stride: How far the window moves on. By default, a whole window.
            capture: The sites whose values to keep, such as `["4:after_mlp", "*:heads"]`.

        Returns:
            A `Score`, whose `logprobs` and `ranks` are [scored tokens].
        """
        from ember.api.scoring import score

        return score(self._in_use, prompt, experiment, continuation, window, stride, capture)

    def score_batch(
        self,
        prompts: Iterable[Prompt],
        experiment: AnyExperiment = None,
        *,
        continuations: Iterable[Answer] | None = None,
        capture: Iterable[str] = (),
    ) -> ResultList[Score]:
        """As `score`, for many prompts in shared passes. The other arguments are those of `score`.

        Args:
            prompts: A list of prompts. Each must fit the context, with its continuation.
            continuations: One for each prompt.

        Returns:
            A list with a `Score` for each prompt, which also has `save`.
        """
        from ember.api.scoring import score_batch

        return score_batch(self._in_use, prompts, experiment, continuations, capture)
