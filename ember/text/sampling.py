"""Chooses the next token from logits."""

from __future__ import annotations

import copy
import math
import os
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import (
    EmberError,
    brief,
    check_ids,
    is_finite,
    one_of,
    require_instance,
    whole_number,
)
from ember.formats.mapped_file import hex_sha256
from ember.row_tokens import GivenRows, RowToken, count_repeats
from ember.text.grammars import Constraint, JsonSchema, Regex, checked_regex, checked_schema
from ember.text.sampler_steps import (
    Draw,
    LogitBias,
    MinP,
    Penalties,
    Temperature,
    TopK,
    TopP,
    draw_tokens,
)
from ember.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ember.text.matching import Matcher

_Step = Temperature | TopK | TopP | MinP | Penalties | LogitBias
# Each step's fields are named as the arguments of the method that adds it.
_METHODS = {
    Temperature: "temperature",
    TopK: "top_k",
    TopP: "top_p",
    MinP: "min_p",
    Penalties: "penalties",
    LogitBias: "logit_bias",
    JsonSchema: "json_schema",
    Regex: "regex",
}


def _number(name: str, value: object, rule: str, holds: Callable[[float], bool]) -> float:
    if not is_finite(value) or not holds(float(value)):
        raise EmberError(f"{name} must be {rule}, not {value!r}")
    return float(value)


class SamplerChain:
    """Says how tokens are drawn: filters, applied in the order written, and then one draw.

    For example, `SamplerChain(seed=1).temperature(0.8).top_p(0.95)`. Each method returns a new
    chain. A JSON schema or a regular expression acts before all the filters, wherever it is
    written.

    Args:
        seed: Where the random numbers start. A chain keeps no state, so every call that uses it
            starts from this seed. With None, each call takes a fresh seed and reports it. A prompt
            that a batch lists again gets another seed, which follows from this one.
    """

    def __init__(self, seed: int | None = None) -> None:
        self.seed = None if seed is None else whole_number("seed", seed, 0)
        self._steps: tuple[_Step, ...] = ()
        self._constraint: Constraint | None = None
        self._keeps_seed = False
        #: For the replay of a batch, each prompt's seed.
        self._seeds: Sequence[int] = ()

    def __repr__(self) -> str:
        calls = [f"SamplerChain(seed={self.seed})"]
        for step in describe_chain(self):
            method = step.pop("step")
            calls.append(f"{method}({', '.join(f'{k}={brief(v)}' for k, v in step.items())})")
        return ".".join(calls)

    def sampler(self, tokenizer: Tokenizer | None = None) -> Sampler:
        """Start using the chain for one sequence of a hand-written loop.

        Args:
            tokenizer: The model's. It is needed only with a JSON schema or a regular expression.

        Returns:
            A sampler with its own stream of random numbers.
        """
        return Sampler(self, tokenizer)

    def _then(self, step: _Step) -> SamplerChain:
        chain = copy.copy(self)
        chain._steps = (*self._steps, step)
        return chain

    def _held_to(self, constraint: Constraint) -> SamplerChain:
        if self._constraint is not None:
            raise EmberError("a chain takes one JSON schema or regular expression, and has one")
        chain = copy.copy(self)
        chain._constraint = constraint
        return chain

    def json_schema(self, schema: Mapping[str, Any] | bool | str) -> SamplerChain:
        """Keep only the tokens that lead to an answer that is one line of JSON and fits a schema.

        The completion's `valid` says whether it got there. This needs the `constraints` extra.

        Args:
            schema: A JSON Schema, as a dict or as JSON text.
        """
        return self._held_to(checked_schema(schema))

    def regex(self, pattern: str) -> SamplerChain:
        """Keep only the tokens that lead to an answer that a regular expression matches.

        The completion's `valid` says whether it got there. This needs the `constraints` extra.

        Args:
            pattern: It must match the answer from its start to its end.
        """
        return self._held_to(checked_regex(pattern))

    def temperature(self, value: float) -> SamplerChain:
        """Divide the logits by a temperature.

        Args:
            value: 0 or more. 0 keeps only the best token.
        """
        return self._then(Temperature(_number("temperature", value, "0 or more", lambda t: t >= 0)))

    def top_k(self, k: int) -> SamplerChain:
        """Keep the best tokens.

        Args:
            k: How many. The lowest id wins a tie.
        """
        return self._then(TopK(whole_number("top-k", k, 1)))

    def top_p(self, p: float, min_keep: int = 1) -> SamplerChain:
        """Keep the fewest best tokens whose probabilities add up to `p`.

        Args:
            p: Above 0 and at most 1.
            min_keep: At least this many tokens are kept.
        """
        p = _number("top-p", p, "above 0 and at most 1", lambda p: 0 < p <= 1)
        return self._then(TopP(p, whole_number("min_keep", min_keep, 0)))

    def min_p(self, p: float, min_keep: int = 1) -> SamplerChain:
        """Keep the tokens that are at least `p` times as likely as the best.

        Args:
            p: From 0 to 1.
            min_keep: At least this many tokens are kept.
        """
        p = _number("min-p", p, "from 0 to 1", lambda p: 0 <= p <= 1)
        return self._then(MinP(p, whole_number("min_keep", min_keep, 0)))

    def logit_bias(self, biases: Mapping[int, float] | Iterable[tuple[int, float]]) -> SamplerChain:
        """Add to the logits of some tokens.

        Args:
            biases: From token id to bias, as a dict or as pairs. Minus infinity rules a token out.
        """
        try:
            given = biases.items() if isinstance(biases, Mapping) else biases
            pairs = [(token, bias) for token, bias in given]
        except (TypeError, ValueError):
            raise EmberError(f"a logit bias must be a dict of id to bias, not {biases!r}") from None
        rule = "a finite number or minus infinity"
        checked = [
            [
                whole_number("a biased token id", token, 0),
                None if bias in (None, -math.inf) else _number("a bias", bias, rule, math.isfinite),
            ]
            for token, bias in pairs
        ]
        for token, count in Counter(token for token, _ in checked).items():
            if count > 1:
                raise EmberError(f"a logit bias names token {token} twice: give each one bias")
        return self._then(LogitBias(checked))

    def penalties(
        self, last_n: int = 64, repeat: float = 1.0, frequency: float = 0.0, presence: float = 0.0
    ) -> SamplerChain:
        """Discourage tokens that have occurred recently.

        Args:
            last_n: How many of the last tokens count, the prompt's included.
            repeat: Such a token's logit is divided by this if it is positive, and otherwise
                multiplied.
            frequency: Then subtracted from the logit for each occurrence.
            presence: Then subtracted once.
        """
        return self._then(
            Penalties(
                whole_number("last_n", last_n, 0),
                _number("the repeat penalty", repeat, "above 0", lambda r: r > 0),
                _number("the frequency penalty", frequency, "a finite number", math.isfinite),
                _number("the presence penalty", presence, "a finite number", math.isfinite),
            )
        )


def with_one_seed(chain: SamplerChain, seed: int | None = None) -> SamplerChain:
    """A chain that starts every prompt of a batch from one seed, even a prompt that is repeated.

    That is `seed`, or the chain's own, or a fresh one.
    """
    fixed = copy.copy(chain)
    fixed.seed, fixed._keeps_seed = Sampler(chain).seed if seed is None else seed, True
    return fixed


def with_seeds(chain: SamplerChain, seeds: Sequence[int]) -> SamplerChain:
    """A chain that starts each prompt of a batch from its own seed."""
    fixed = copy.copy(chain)
    fixed._seeds = seeds
    return fixed


def _meaning(token: int) -> Hashable:
    """Two images have the same ids, so a placeholder counts as the row that it stands for."""
    if not isinstance(token, RowToken):
        return token
    source = token.source
    return source.values[token.index].tobytes() if isinstance(source, GivenRows) else source


def _derived(chain: SamplerChain, key: object) -> SamplerChain:
    # With seed + repeat, batches of the seeds 1 and 2 would share most of their draws.
    digest = bytes.fromhex(hex_sha256(f"{chain.seed} {key}".encode()))
    return with_one_seed(chain, int.from_bytes(digest[:6]))


def chains_for(
    chain: SamplerChain | None, prompts: list[list[int]], samples: int = 1
) -> list[SamplerChain | None]:
    """The chain for each prompt of a batch. Each repeat of a prompt is a draw of its own.

    `prompts` has each so many `samples` times. Those get seeds that depend on their prompt too: if
    all prompts had the same few, a rate over all the samples would rest on only those few draws.
    """
    if isinstance(chain, SamplerChain) and chain._seeds:
        return [with_one_seed(chain, seed) for seed in chain._seeds]
    chains = [chain] * len(prompts)
    if not isinstance(chain, SamplerChain) or chain.seed is None or chain._keeps_seed:
        return chains
    if samples > 1:
        hashes = (hex_sha256(np.array(ids, "<i8").data) for ids in prompts[::samples])
        each = [own for own in hashes for _ in range(samples)]
        return [_derived(chain, key) for key in zip(each, count_repeats(each), strict=True)]
    meanings = {id(ids): ids for ids in prompts}  # A prompt's samples are one list.
    keys = {key: tuple(map(_meaning, ids)) for key, ids in meanings.items()}
    for number, repeat in enumerate(count_repeats(keys[id(ids)] for ids in prompts)):
        if repeat:
            chains[number] = _derived(chain, repeat)
    return chains


def describe_chain(chain: SamplerChain) -> list[dict[str, Any]]:
    """The steps as data, in the order in which they act, for a manifest."""
    steps = filter(None, (chain._constraint, *chain._steps))
    return [{"step": _METHODS[type(step)], **copy.deepcopy(step._asdict())} for step in steps]


def rebuild_chain(steps: list[dict[str, Any]], seed: int) -> SamplerChain:
    """The inverse of `describe_chain`, for all the prompts that recorded this seed."""
    chain = with_one_seed(SamplerChain(seed))
    for step in steps:
        one_of("a sampler step", step["step"], tuple(_METHODS.values()))
        try:
            chain = getattr(chain, step["step"])(**{k: v for k, v in step.items() if k != "step"})
        except TypeError as error:
            raise EmberError(str(error)) from error
    return chain


class Sampler:
    """Draws the tokens of one sequence. `SamplerChain.sampler` is the usual way to make one.

    Args:
        chain: How to draw. With None, the best token is always chosen.
        tokenizer: The model's. It is needed only with a JSON schema or a regular expression.

    Attributes:
        seed: The seed in use: the chain's, or a fresh one. None without a chain.
    """

    def __init__(
        self, chain: SamplerChain | None = None, tokenizer: Tokenizer | None = None
    ) -> None:
        if chain is not None and not isinstance(chain, SamplerChain):
            raise EmberError(f"sampler must be an ember.SamplerChain or None, not {chain!r}")
        self.chain = chain
        self.seed = None
        if chain is not None:
            self.seed = int.from_bytes(os.urandom(4)) if chain.seed is None else chain.seed
        # Python promises that random() gives the same numbers for a seed in every version.
        self._random = random.Random(self.seed)
        self._matcher: Matcher | None = None
        if tokenizer is not None:
            require_instance("tokenizer", tokenizer, Tokenizer, "a model's tokenizer")
            if chain is not None and chain._constraint is not None:
                from ember.text.matching import Matcher

                self._matcher = Matcher(chain._constraint, tokenizer)

    def __repr__(self) -> str:
        if self.chain is None:
            return "<ember.Sampler, greedy>"
        return f"<ember.Sampler with seed {self.seed}, of {self.chain!r}>"

    @property
    def finished(self) -> bool:
        """Whether the tokens chosen have completed the chain's schema or regular expression."""
        return self._matcher is not None and self._matcher.finished

    def _check_biases(self, vocab_size: int) -> None:
        if self.chain is None:
            return
        for step in self.chain._steps:
            if isinstance(step, LogitBias):
                check_ids([token for token, _ in step.biases], vocab_size)

    def choose(self, logits: ArrayLike, history: Sequence[int] = ()) -> int:
        """Draw the next token.

        Args:
            logits: One row, [vocabulary].
            history: The sequence's token ids so far. Penalties read them, and they tell a schema or
                a regular expression whether a thought comes before the answer.

        Returns:
            The token's id.
        """
        try:
            row = np.asarray(logits, np.float32)
        except (TypeError, ValueError):
            raise EmberError(f"logits must be real numbers, not {brief(logits)}") from None
        if row.ndim != 1 or not row.size:
            raise EmberError(f"expected one row of logits, not an array of shape {row.shape}")
        if not math.isfinite(top := row.max()):
            raise EmberError(f"cannot choose a token: the largest logit is {top}")
        self._check_biases(len(row))
        [token] = draw_tokens([self._next_draw(row, check_ids(history, len(row)))])
        assert token is not None
        self._take(token)
        return token

    def _next_draw(self, logits: NDArray[np.float32], history: Sequence[int]) -> Draw:
        """`_take` must be told what comes of it."""
        logits, ids = np.ascontiguousarray(logits, np.float32), None
        if self.chain is None:
            return Draw(logits, None, None, 0)
        if self.chain._constraint is not None and self._matcher is None:
            raise EmberError(
                f"{self.chain._constraint.described} needs a vocabulary: make the sampler with "
                "chain.sampler(model.tokenizer)"
            )
        if self._matcher:
            logits = logits[ids := self._matcher.candidates(logits, history)]
        filters = [step.filter(history) for step in self.chain._steps]
        return Draw(logits, ids, filters, self._random.random())

    def _take(self, token: int) -> None:
        if self._matcher:
            self._matcher.take(token)
