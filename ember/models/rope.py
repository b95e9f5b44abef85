"""RoPE's frequencies as a file's keys and tensors scale them: linearly, by YaRN or by LongRoPE.

Logarithms are taken in Decimal, because the last bit of a float's differs between C libraries.
"""

import math
from decimal import Context, Decimal
from typing import NamedTuple

from ember.formats.metadata import Metadata
from ember.plan.builder import Builder
from ember.plan.values import Value
from ember.readings import is_first_reading

ORIGINAL_CONTEXT = "rope.scaling.original_context_length"


class Rotation(NamedTuple):
    """Pair i of n turns by position * base^(-i / n) / divisors[i], and is stretched by `length`."""

    base: float
    divisors: list[float]
    length: float = 1.0

    def angles(self, model: Builder) -> Value:
        return model.angles(self.base, self.divisors, [self.length])


def ln(x: float) -> float:
    return float(Context(prec=30).ln(Decimal(x)))


def read_rotation(
    model: Builder, keys: Metadata, width: int, long_rope: bool, yarn_truncates: bool
) -> Rotation:
    """The rotation that a file asks for, of the first `width` values of each head."""
    kind = keys.text("rope.scaling.type", "linear")
    has_two_sets = model.has("rope_factors_short")
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and has_two_sets):
        raise keys.error(
            "rope.scaling.type", f"asks for {kind!r} scaling, which ember does not implement"
        )
    base, length = keys.number("rope.freq_base", 10_000), keys.number("rope.scaling.attn_factor", 1)
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"
    linear_factor = keys.number(key, 1, zero=True) if kind == "linear" else 1.0
    divisors = [linear_factor or 1.0] * (width // 2)  # A factor of 0 means no scaling.
    if kind == "yarn":
        factor = keys.number("rope.scaling.factor")
        divisors = _yarn_divisors(
            keys, factor, base, width, model.info.context_length, yarn_truncates
        )
        length *= _yarn_length(keys, factor)
    name = "rope_freqs"
    if has_two_sets:
        model.ignore("rope_factors_short", "rope_factors_long")
        name = "rope_factors_long" if long_rope else "rope_factors_short"
    if has_two_sets or model.has(name):
        stored = model.vector(name, width // 2).tolist()
        if not all(0 < divisor < math.inf for divisor in stored):
            raise model.error(f"tensor '{name}.weight' must hold positive numbers")
        divisors = [divisor * own for divisor, own in zip(divisors, stored, strict=True)]
    return Rotation(base, divisors, length)


def _yarn_divisors(
    keys: Metadata, factor: float, base: float, width: int, context_length: int, truncates: bool
) -> list[float]:
    """Pairs that turned many times in training keep their speed. Slow ones lose all of `factor`."""
    if base <= 1:
        raise keys.error("rope.freq_base", f"is {base:g}, but YaRN needs more than 1")
    trained = keys.integer(ORIGINAL_CONTEXT, context_length)

    def pair_that_turns(times: float) -> float:
        return width * (ln(trained / math.tau) - ln(times)) / (2 * ln(base))

    first = pair_that_turns(keys.number("rope.scaling.yarn_beta_fast", 32))
    last = pair_that_turns(keys.number("rope.scaling.yarn_beta_slow", 1))
    if keys.flag("rope.scaling.yarn_truncate", truncates):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    shares = (min(max((i - first) / ((last - first) or 0.001), 0), 1) for i in range(width // 2))
    return [1 / (1 - share + share / factor) for share in shares]


def yarn_growth(factor: float) -> float:
    """What YaRN adds to a length of 1."""
    return 0.1 * ln(max(factor, 1))


def _yarn_length(keys: Metadata, factor: float) -> float:
    growth = yarn_growth(factor)
    damping = keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
    length = (1 + growth) / (1 + damping * growth)
    # This key holds config.json's `attention_factor`, which is the length, or its `attn_factor`,
    # which transformers ignores. The second comes with `extrapolation_factor`, or undoes YaRN's.
    key = "rope.scaling.yarn_attn_factor"
    stated = keys.number(key, length)
    agrees = any(math.isclose(stated, each, rel_tol=1e-4) for each in (length, 1 / length))
    if not (agrees or "rope.scaling.yarn_ext_factor" in keys or is_first_reading()):
        problem = (
            f"is {stated:g}, which may be config.json's attention_factor or its attn_factor. For "
            "transformers' model, load the checkpoint. For llama.cpp's, which ignores the key, "
            "remove it with `gguf-new-metadata --remove-metadata`"
        )
        raise keys.error(key, problem)
    return length
