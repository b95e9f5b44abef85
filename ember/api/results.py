"""What a model's calls return."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.display.showing import Shown
from ember.errors import EmberError
from ember.plan.sites import Site, names_site, tidy
from ember.plan.values import Floats
from ember.records.manifest import Manifest
from ember.records.origin import Savable, WithSlot
from ember.row_tokens import media_positions
from ember.text.generation_state import StopReason
from ember.text.probabilities import exp

if TYPE_CHECKING:
    from ember.api.model import Model
    from ember.display.presenter import Presenter


class Captures(dict[Site, Floats]):
    """By site, in execution order. It knows the model's depth, which a negative layer needs."""

    n_layers: int | None = None


def captures_of(values: dict[Site, Floats], n_layers: int) -> Captures:
    captures = Captures(values)
    captures.n_layers = n_layers
    return captures


class ShownResult(Shown):
    """Gives a model's results their figures, pages and tables."""

    def _presenter(self) -> Presenter[Any]:
        from ember.api.views import presenter_of

        return presenter_of(self)


class Capturing(WithSlot, ShownResult):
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
    logits: Floats = field(repr=False)
    captures: dict[Site, Floats] = field(repr=False)
    manifest: Manifest | None = field(default=None, repr=False)
    chunks: list[range] = field(default_factory=list, repr=False)
    captured_positions: list[int] | None = field(default=None, repr=False)
    _model: weakref.ref[Model] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": None}

    @property
    def model(self) -> Model | None:
        """The model that made the run. A run does not keep it alive, or take it into a pickle."""
        return self._model() if self._model else None

    @property
    def media_positions(self) -> list[list[int]]:
        """The positions of the rows of each image, clip or array, less the tokens around them."""
        return media_positions(self.tokens)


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
    logprobs: NDArray[np.float64] | None
    top_logprobs: list[list[tuple[int, float]]] | None = field(repr=False)
    timings: Timings = field(repr=False)
    stop_reason: StopReason
    seed: int | None
    manifest: Manifest | None = field(repr=False)
    captures: dict[Site, Floats] = field(default_factory=dict, repr=False)
    valid: bool | None = None
    thought: str | None = None
    answer: str | None = None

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
    start: int
    logprobs: NDArray[np.float64]
    ranks: NDArray[np.int64]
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
        return exp(-self.total / self.n_scored)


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
