"""What a model's calls return."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ember import display, records
from ember.errors import EmberError
from ember.plan.sites import Site, names_site, tidy
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, Count, DamagedResult, RandomSeed, Unstored
from ember.records.origin import Origin
from ember.records.result import Fields, Savable, origin_of
from ember.row_tokens import media_positions
from ember.text.probabilities import Softmax, exp
from ember.text.stops import StopReason

N_GUESSES = 5  # The likeliest next tokens that a table lists after each position.
_BARS = 10  # The likeliest next tokens that a figure shows.
_PROMPT_END = 12  # The tokens that stand for a prompt in a batch's table.


class Captures(dict[Site, Floats]):
    """Values by site, in execution order, with the model's depth for negative layers."""

    n_layers: int | None = None


def captures_of(values: dict[Site, Floats], n_layers: int) -> Captures:
    captures = Captures(values)
    captures.n_layers = n_layers
    return captures


class Capturing(Fields):
    """`result["4:after_mlp"]` is a captured site, and so is `result["-1:after_mlp"]`."""

    captures: dict[Site, Floats]

    def _named(self, name: object) -> list[Site]:
        if (site := tidy(str(name))) in self.captures:
            return [site]
        if not site.startswith("-") or not site.partition(":")[0][1:].isdigit():
            return []
        n_layers = getattr(self.captures, "n_layers", None)
        return [held for held in self.captures if names_site(site, held, n_layers)]

    def __getitem__(self, site: str) -> Floats:
        if not (found := self._named(site)):
            held = ", ".join(list(self.captures)[:8]) + (", ..." if len(self.captures) > 8 else "")
            raise EmberError(f"site {site!r} was not captured; this run has {held or 'none'}")
        return self.captures[found[0]]

    def __contains__(self, site: object) -> bool:
        try:
            return bool(self._named(site))
        except EmberError:  # The model has no such layer.
            return False

    def _completed(self, origin: Origin) -> Self:
        """Put a loaded result's captures back in execution order."""
        order = {site: place for place, site in enumerate(origin.settings.get("capture", ()))}
        held = sorted(self.captures.items(), key=lambda each: order.get(each[0], len(order)))
        object.__setattr__(self, "captures", captures_of(dict(held), origin.model.info.n_layers))
        return self

    def _summary(self) -> dict[str, Any]:
        """The result's row in the table of a batch."""
        raise NotImplementedError

    def _text(self) -> display.Texts | None:
        """The result as coloured text, if it has a value for each token."""
        return None

    def _listed_captures(self) -> list[display.View]:
        rows = [[site, str(list(values.shape))] for site, values in self.captures.items()]
        return [display.Table.of_rows(["site", "shape"], rows).titled("Captures")] if rows else []

    def _tokens(self, ids: list[int]) -> display.Axis:
        if origin := origin_of(self):
            return display.Axis.of_bytes(origin.token_bytes(ids))
        return display.Axis.of_prompt(self._labels(ids))

    def _end_of(self, ids: list[int]) -> str:
        from ember.display.running import excerpt

        text = excerpt(self._tokens(ids[-_PROMPT_END:]).spelled())
        return text if len(ids) <= _PROMPT_END else f"…{text}"

    def _logprobs_in(self, title: str, ids: list[int], logprobs: Doubles) -> display.Texts:
        """The ids as coloured text. `logprobs` are of the last ones, and the others have none."""
        padded = np.pad(logprobs, (len(ids) - len(logprobs), 0), constant_values=np.nan)
        line = display.Line("", self._tokens(ids), padded)
        return display.Texts(title, "log-probability", [line])

    def _require_lengths(self, n_tokens: int, *names: str) -> None:
        for name in names:
            if (each := getattr(self, name)) is not None and len(each) != n_tokens:
                raise DamagedResult(name, f"it has {len(each)} entries, for {n_tokens} tokens")


@dataclass(frozen=True, eq=False, repr=False)
class Run(Capturing):
    """One prompt's results. `run["4:after_mlp"]` is a captured site. Every array is a copy.

    Attributes:
        tokens: The prompt's ids.
        logits: Float32, [rows, vocabulary], with one row, one for each position, or none.
        captures: Each captured site's values, [positions, ...], in execution order.
        manifest: With `record=True`, what replays the run.
        chunks: The positions that each chunk of the prompt took. Text or ids alone are one chunk.
        captured_positions: The position of each row of a capture, if the call had `positions`.
    """

    tokens: list[int]
    logits: Annotated[Floats, Axes("", "")] = field(repr=False)
    captures: dict[Site, Floats] = field(repr=False)
    manifest: Annotated[records.Manifest | None, Unstored()] = field(default=None, repr=False)
    chunks: list[range] = field(default_factory=list, repr=False)
    captured_positions: list[int] | None = field(default=None, repr=False)
    _model: Annotated[weakref.ref[Any] | None, Unstored()] = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": None}

    @property
    def model(self) -> Any:
        """The `Model` that made the run, or None: a run does not keep it alive, or pickle it."""
        return self._model() if self._model else None

    @property
    def media_positions(self) -> list[list[int]]:
        """The positions of the rows of each image, clip or array, less the tokens around them."""
        return media_positions(self.tokens)

    def _likeliest(self, n_rows: int, count: int) -> display.Table:
        """The likeliest tokens after each of the last `n_rows` positions."""
        if not len(self.logits):
            raise EmberError('this run has no logits: run it with logits="last" or "all"')
        rows, softmax = [], Softmax(self.logits[-n_rows:])
        ids, logs = softmax.best(count)
        each = zip(softmax.tops, ids.tolist(), exp(logs).tolist(), strict=True)
        for position, (top, best, shares) in enumerate(each, len(self.tokens) - n_rows):
            if not np.isfinite(top):
                raise EmberError(f"the logits at position {position} are not finite")
            token, *guesses = self._labels([self.tokens[position], *best])
            for rank, guess in enumerate(zip(guesses, best, shares, strict=True), 1):
                rows.append([position, token, rank, *guess])
        names = ["position", "token", "rank", "next_token", "next_id", "probability"]
        return display.Table.of_rows(names, rows)

    def _views(self) -> list[display.View]:
        if not len(self.logits):
            return [display.Table({}, "Run", "This run has no logits."), *self._listed_captures()]
        best = self._top(_BARS).columns
        tokens = display.Axis("next token", list(map(display.quoted, best["next_token"])))
        bars = display.Bars("The likeliest next tokens", "probability", tokens, best["probability"])
        return [bars, *self._listed_captures()]

    def _tables(self, mean: bool) -> Iterable[display.Table]:
        return [self._likeliest(len(self.logits), N_GUESSES)]

    def _top(self, k: int) -> display.Table:
        return self._likeliest(1, k)

    def _summary(self) -> dict[str, Any]:
        row = {"text": self._end_of(self.tokens), "length": len(self.tokens)}
        if not len(self.logits):
            return row
        best = self._top(1).columns
        return row | {name: best[name][0] for name in ("next_token", "probability")}


class VariantRun(NamedTuple):
    """One result of `Model.run_variants`.

    Attributes:
        prompt: The prompt's index.
        variant: The variant's index, or None for the prompt's run without any.
        logits: Float32, [rows, tokens].
        captures: Each captured site's values. Only the run without a variant has any.
    """

    prompt: int
    variant: int | None
    logits: Floats
    captures: dict[Site, Floats]


@dataclass(frozen=True)
class Timings:
    """Time spent in forward passes. Of n tokens, the prefill gives one and decoding the rest."""

    prefill_tokens: int
    prefill_seconds: float
    decode_tokens: int
    decode_seconds: float


@dataclass(frozen=True, eq=False, repr=False)
class Completion(Capturing):
    """What was generated. Neither `text` nor `tokens` holds the end-of-generation token.

    Attributes:
        text: All that was generated, with any thought and its marks. It ends before a stop string.
        thought: What a thinking model wrote before its answer, or None if it wrote no thought.
        answer: The text after any thought. None if the reply ended before its answer began, or if
            `valid` is False.
        tokens: The generated ids, with those that spelled a stop string.
        prompt_tokens: The prompt's ids.
        logprobs: With `logprobs=k`, each token's log-probability under the model, before any
            sampler, [tokens].
        top_logprobs: With `logprobs=k`, for each token the k likeliest (id, log-probability) pairs.
        timings: The tokens and the seconds of the prefill and of decoding.
        stop_reason: "end_of_generation", "stop_string", "max_tokens" or "context_full".
        seed: The seed that the sampler used, or None without a sampler.
        manifest: With `record=True`, what replays the run.
        captures: Each has a row for each position that the model read: the prompt's, and then the
            generated tokens'. The last token that was chosen is never read.
        valid: None unless the sampler has a JSON schema or a regular expression. Then True if the
            answer is whole and fits, and False, with a warning, if anything cut it short.
    """

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    logprobs: Annotated[Doubles, Axes("")] | None
    top_logprobs: list[list[tuple[int, float]]] | None = field(repr=False)
    timings: Timings = field(repr=False)
    stop_reason: StopReason
    seed: RandomSeed | None
    manifest: Annotated[records.Manifest | None, Unstored()] = field(default=None, repr=False)
    captures: dict[Site, Floats] = field(default_factory=dict, repr=False)
    valid: bool | None = None
    thought: str | None = field(default=None, metadata={"since": 2})
    answer: str | None = field(default=None, metadata={"since": 2})

    @property
    def message(self) -> dict[str, str]:
        """The reply as a message of the assistant's, for a chat's history or to be continued."""
        if self.answer is None and self.thought == self.text.strip():  # No mark shows the thought.
            return {"role": "assistant", "content": "", "reasoning_content": self.text}
        return {"role": "assistant", "content": self.text}

    @property
    def media_positions(self) -> list[list[int]]:
        """The positions of the rows of each of the prompt's images, clips or arrays."""
        return media_positions(self.prompt_tokens)

    def _completed(self, origin: Origin) -> Self:
        self._require_lengths(len(self.tokens), "logprobs", "top_logprobs")
        if origin.file_version == 1 and self.valid is not False:  # It told no thought apart.
            object.__setattr__(self, "answer", self.text)
        return super()._completed(origin)

    def _about(self) -> display.About:
        return self._source(prompts=self.logprobs is None)

    def _text(self) -> display.Texts | None:
        if self.logprobs is None:
            return None
        return self._logprobs_in("Completion", self.prompt_tokens + self.tokens, self.logprobs)

    def _reply(self) -> dict[str, Any]:
        return {"text": self.text, "length": len(self.tokens), "stop_reason": self.stop_reason}

    def _summary(self) -> dict[str, Any]:
        return {"prompt_text": self._end_of(self.prompt_tokens)} | self._reply()

    def _views(self) -> list[display.View]:
        summary = self._reply()
        table = display.Table.of_rows(list(summary), [list(summary.values())])
        if text := self._text():
            return [text, table, *self._listed_captures()]
        note = "With logprobs=0, each token would have a log-probability to show."
        return [replace(table, title="Completion", note=note), *self._listed_captures()]

    def _tables(self, mean: bool) -> Iterable[display.Table]:
        yield display.Table.of(
            position=np.arange(len(self.tokens)) + len(self.prompt_tokens),
            token=self._labels(self.tokens),
            id=np.array(self.tokens, np.int64),
            **({} if self.logprobs is None else {"logprob": self.logprobs}),
        )

    def _top(self, k: int) -> display.Table:
        if self.logprobs is None:
            raise EmberError(
                "top ranks tokens by log-probability, which `complete` gives with logprobs=0"
            )
        return super()._top(k)


@dataclass(frozen=True, eq=False, repr=False)
class Score(Capturing, Savable):
    """How likely the model finds given tokens.

    Attributes:
        tokens: All the ids, of the prompt and of any continuation.
        start: The position of the first token that is scored.
        logprobs: The log-probability of each of `tokens[start:]`, in nats. The rows of an image or
            a clip are not scored, and have NaN.
        ranks: The rank of each of those. The model's best token has rank 1, and those rows have 0.
        captures: Each has a row for each token but the last, which is predicted and never read.
    """

    tokens: list[int]
    start: Count
    logprobs: Annotated[Doubles, Axes("")]
    ranks: Annotated[NDArray[np.int64], Axes("")]
    captures: dict[Site, Floats] = field(default_factory=dict, repr=False)

    @property
    def total(self) -> float:
        """The sum of the scored tokens' `logprobs`."""
        return math.fsum(self.logprobs[self.ranks > 0])

    @property
    def n_scored(self) -> int:
        """How many tokens were scored."""
        return int(np.count_nonzero(self.ranks))

    @property
    def perplexity(self) -> float:
        """e to the power of the mean negative log-probability."""
        return float(exp(-self.total / self.n_scored))

    def _completed(self, origin: Origin) -> Self:
        self._require_lengths(len(self.tokens) - self.start, "logprobs", "ranks")
        if origin.job == "score":
            restore_media(self.tokens, origin.main_prompts[0])
        return super()._completed(origin)

    def _compared(self, saved: Self) -> display.Labelled:
        positions = range(self.start, len(self.tokens))
        tokens = display.Axis("token", self._labels(self.tokens[self.start :]), positions)
        return display.Labelled(self.logprobs, [tokens], "logprob", "log-probability", signed=False)

    def _place(self, key: str, cell: Sequence[int]) -> str:
        return self._compared(self).place(cell) if key in ("logprobs", "ranks") else ""

    def _about(self) -> display.About:
        return self._source(prompts=False)

    def _text(self) -> display.Texts:
        title = f"Score: perplexity {self.perplexity:.4g}"
        return self._logprobs_in(title, self.tokens, self.logprobs)

    def _summary(self) -> dict[str, Any]:
        return {"scored": self.n_scored, "total": self.total, "perplexity": self.perplexity}

    def _views(self) -> list[display.View]:
        return [self._text(), self._largest("The least likely"), *self._listed_captures()]

    def _tables(self, mean: bool) -> Iterable[display.Table]:
        yield display.Table.of(
            position=range(self.start, len(self.tokens)),
            token=self._labels(self.tokens[self.start :]),
            id=self.tokens[self.start :],
            logprob=self.logprobs,
            rank=self.ranks,
        )

    def _top(self, k: int) -> display.Table:
        return display.Table.joined(self._tables(mean=False)).largest("logprob", k)


@dataclass(frozen=True, eq=False, repr=False)
class Gradients(Capturing):
    """A metric's gradients. `g["9:heads"]` is the one at a site, in the shape of a capture.

    Attributes:
        tokens: The prompt's ids.
        value: The metric.
        captures: Each site's gradient, [positions, ...]. Row -1 is the prompt's last token.
        activations: The values of the sites that the call was asked to `capture`.
        answer: To score an answer of several tokens, the model reads all but the last of them.
            This has the same attributes for those rows. For other metrics it is None.
    """

    tokens: list[int]
    value: float
    captures: dict[Site, Floats] = field(repr=False)
    activations: dict[Site, Floats] = field(repr=False)
    answer: Gradients | None = field(repr=False)

    def _norms(self) -> display.Labelled:
        """The gradients' norms, [sites, tokens]. A site may have rows for the last tokens only."""
        norms = np.full((len(self.captures), len(self.tokens)), np.nan)
        for own, gradient in zip(norms, self.captures.values(), strict=True):
            rows = gradient.reshape(len(gradient), -1).astype(np.float64)
            own[len(own) - len(rows) :] = np.linalg.norm(rows, axis=1)
        axes = display.Axis("site", list(self.captures)), self._tokens(self.tokens)
        return display.Labelled(norms, axes, "norm", "norm of the gradient")

    def _about(self) -> display.About:
        return self._source(prompts=False)

    def _summary(self) -> dict[str, Any]:
        return {"text": self._end_of(self.tokens), "value": self.value}

    def _views(self) -> list[display.View]:
        return [self._norms().view(f"Gradients of a metric of {self.value:.4g}")]

    def _tables(self, mean: bool) -> Iterable[display.Table]:
        return self._norms().tables(exists=True)


def restore_media(loaded: list[int], prompt: list[int]) -> None:
    """Give a loaded result's ids the rows of the images or clips that they stand for."""
    if loaded == prompt:
        loaded[:] = prompt
