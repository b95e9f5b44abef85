"""A plan: the immutable list of ops that a model definition records.

How many rows a pass has, and their tokens and positions, is known only at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.mapped_file import MappedFile
from ember.plan.ops.op import Op
from ember.plan.ops.site import AtSite, Given
from ember.plan.recent import Recent
from ember.plan.sites import EMBEDDING, FIRST, Site
from ember.plan.values import Cache, Floats, HasFields, Recurrence, Value

if TYPE_CHECKING:
    from ember.formats.lora.adapter import Adapter
    from ember.plan.ops.ngrams import EmbedNgrams

#: The plans derived from one plan, or its programs, may together have this many times its ops.
KEPT_PLANS = 128
_WHY_SHORT = {
    "phi3": ". A model with LongRoPE has more under long_rope (--long-rope)",
    "qwen4exp": ". If a file's attention.compress_ratios are all 0, its converter lost what "
    "Qwen4's indexer needs, and its context ends early: `ember convert` keeps them",
}


@dataclass(frozen=True)
class ModelInfo:
    """A model's name and sizes, as its file gives them.

    Attributes:
        architecture: The family's GGUF name, such as "llama" or "qwen3".
        name: The model's own name.
        n_layers: The number of layers.
        hidden_size: The width of the residual stream.
        n_heads: The number of query heads in an attention layer.
        vocab_size: The number of logits in a row. It may include padding past the last token.
        context_length: The most tokens that a sequence may have.
    """

    architecture: str
    name: str
    n_layers: int
    hidden_size: int
    n_heads: int
    vocab_size: int
    context_length: int


def context_advice(info: ModelInfo, limit: int) -> str:
    """The end of an error that says that something does not fit a context of `limit`."""
    return _WHY_SHORT.get(info.architecture, "") if limit == info.context_length else ""


class Plan(HasFields):
    """Each value is made by one op, and never changes. `output` is a language model's logits."""

    info: ModelInfo
    ops: tuple[Op, ...]
    output: Value
    #: For each stage that other models have and this one lacks, the reason, for error messages.
    lacking: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    #: Whether RoPE has LongRoPE's long factors.
    long_rope: bool = field(default=False, kw_only=True)
    #: The keys that ember 0.5.0 read otherwise. What it stored for this file is of another model.
    corrected_keys: tuple[str, ...] = field(default=(), kw_only=True)
    #: The sites of the model's encoder, which a call may name beside the plan's own.
    encoder_sites: tuple[Site, ...] = ()
    #: The file that the weights lie in.
    file: GGUFFile | None = None
    #: The files with the weights of any adapters and SAEs.
    other_files: tuple[MappedFile, ...] = ()
    #: The LoRA adapters that were added, in order.
    adapters: tuple[Adapter, ...] = ()

    @cached_property
    def _derived(self) -> Recent[Plan]:
        return Recent(KEPT_PLANS * len(self.ops), lambda plan: len(plan.ops))

    def derive(self, transform: Callable[..., Plan], *arguments: Any) -> Plan:
        """`transform(self, *arguments)`. The result is kept, so that a backend compiles it once."""
        return self._derived.get(transform, self, *arguments, key=(transform, arguments))

    def forget_derived(self) -> None:
        vars(self).pop("_derived", None)

    def require_unchanged_file(self) -> None:
        if self.file:
            self.file.require_unchanged()
        for file in self.other_files:
            file.require_unchanged()

    @cached_property
    def makers(self) -> dict[Value, Op]:
        """The op that makes each value."""
        return {op.out: op for op in self.ops}

    def before(self, site: Site) -> Op:
        """The op that makes the value which enters a site."""
        return self.makers[self.at[site].inputs[0]]

    @cached_property
    def at(self) -> dict[Site, AtSite]:
        """The op of each site that a user can name, in execution order."""
        return {op.site: op for op in self.ops if isinstance(op, AtSite) and op.site != EMBEDDING}

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        return tuple(self.at)

    @cached_property
    def has_streams(self) -> bool:
        """Whether the residual stream's sites have an axis of streams."""
        return any(op.out.n_streams for op in self.ops)

    def require_one_stream(self, job: str, instead: str) -> None:
        """Refuse a job that has no meaning where several streams are mixed."""
        if self.has_streams:
            raise EmberError(
                f"{job} needs a residual stream that is a plain sum, but this model has several "
                f"streams, which it mixes anew for each token: {instead}"
            )

    @cached_property
    def shelves_streams(self) -> bool:
        """Whether the streams grow in number. The last is then the one that the layers add to."""
        return len({op.out.n_streams for op in self.at.values()} - {0}) > 1

    @cached_property
    def ngram_site(self) -> Site | None:
        """The site where tokens enter a second time, as rows of a table of n-grams."""
        return next((site for site in self.sites if site.stage == "ngrams"), None)

    @property
    def ngrams(self) -> EmbedNgrams:
        """The op that looks up the rows of the table of n-grams."""
        from ember.plan.ops.ngrams import EmbedNgrams

        return next(op for op in self.ops if isinstance(op, EmbedNgrams))

    def with_ngrams(self, *sites: Site) -> list[Site]:
        """The sites, and if the tokens' embeddings are among them, the tokens' other way in."""
        return [*sites, self.ngram_site] if self.ngram_site and FIRST in sites else list(sites)

    @cached_property
    def given(self) -> tuple[Site, ...]:
        """The sites whose values the caller must supply."""
        return tuple(op.site for op in self.ops if isinstance(op, Given))

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        """The states that the plan writes."""
        return tuple(op.out.state for op in self.ops if op.out.state is not None)

    @cached_property
    def recurrences(self) -> tuple[Recurrence, ...]:
        """The states that its ops carry from row to row."""
        return tuple(op.carries for op in self.ops if op.carries is not None)


@dataclass(frozen=True)
class EncoderPlan:
    """The plans of an image or audio encoder, which run one after another.

    `tower` is "vision" or "audio". Each of the `parts` is a NumPy function that rearranges the
    previous result into rows, and the plan that reads those rows. `n_rows` is the number of rows
    that the last plan yields.
    """

    tower: str
    parts: list[tuple[Callable[[Floats], Floats], Plan]]
    n_rows: int

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        return tuple(site for _, plan in self.parts for site in plan.sites)
