"""Reads the `gen_kwargs` of lm-evaluation-harness as its transformers back end does."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ember.errors import EmberError, finite_number, flag, whole_number
from ember.text.sampling import SamplerChain
from ember.text.stops import StopStrings

_LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_DEFAULT_LENGTH = 256
_DEFAULT_TOP_K = 50  # transformers' own, when it samples
# These options have no effect without beams.
_NO_EFFECT = ("use_cache", "pad_token_id", "length_penalty", "early_stopping")
# Options that ember lacks, each with the value at which it does nothing.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
}
_WHOLE_HISTORY = 2**31


class TaskOptions(NamedTuple):
    """`max_length`, if a task gives one, counts the prompt too, and wins over `max_tokens`."""

    max_tokens: int
    max_length: int | None
    stops: list[str]
    sampler: SamplerChain | None


def read_options(given: Mapping[str, Any], draw_seed: Callable[[], int]) -> TaskOptions:
    options = {
        name: value
        for name, value in given.items()
        if value is not None and name not in _NO_EFFECT and value != _NEUTRAL.get(name)
    }
    lengths = [options.pop(name) for name in _LENGTHS if name in options]
    max_tokens = whole_number("max_gen_toks", lengths[0] if lengths else _DEFAULT_LENGTH, 0)
    if (max_length := options.pop("max_length", None)) is not None:
        max_length = whole_number("max_length", max_length, 1)
    until = options.pop("until", [])
    listed = until if isinstance(until, list | tuple) else [until]
    stops = StopStrings([stop for stop in listed if stop != ""]).stops
    top_k = options.pop("top_k", None if "top_k" in given else _DEFAULT_TOP_K)
    sampler = _sampler(options, top_k, draw_seed)
    if options:
        raise EmberError(f"the task's generation options {sorted(options)} are not implemented")
    return TaskOptions(max_tokens, max_length, stops, sampler)


def _sampler(
    options: dict[str, Any], top_k: int | None, draw_seed: Callable[[], int]
) -> SamplerChain | None:
    """Make the sampler, in transformers' order, and take what it reads out of `options`."""
    if (temperature := options.pop("temperature", None)) is not None:
        temperature = finite_number("temperature", temperature)
    sampled = flag("do_sample", options.pop("do_sample", (temperature or 0) > 0))
    top_p, min_p = options.pop("top_p", 1.0), options.pop("min_p", 0.0)
    penalty = options.pop("repetition_penalty", 1.0)
    if not sampled and penalty == 1:
        return None
    chain = SamplerChain(draw_seed() if sampled else 0).penalties(_WHOLE_HISTORY, penalty)
    if not sampled:
        return chain.temperature(0)
    if temperature == 0:
        raise EmberError("do_sample is true, but the temperature is 0: change one of them")
    chain = chain.temperature(1.0 if temperature is None else temperature)
    return (chain.top_k(top_k) if top_k else chain).top_p(top_p).min_p(min_p)
