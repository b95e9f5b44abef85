"""LFM's gated short convolution: a recurrent layer that stands in place of attention.

It has the sites of an attention layer with one head, as wide as the stream.
"""

from ember.models.config import Config
from ember.models.delta_net import convolve
from ember.plan.builder import Builder
from ember.plan.ops.recurrences import MOST_TAPS
from ember.plan.values import Value

_NO_PATTERN = "a convolution weighs the last few positions by fixed taps, and has no scores"


def is_convolution(c: Config, layer: int) -> bool:
    """A layer without key-value heads is a convolution. The taps are checked in any case."""
    n_taps(c)
    return not c.keys.integer("attention.head_count_kv", c.n_heads, minimum=0, layer=layer)


def n_taps(c: Config) -> int:
    if not 2 <= (count := c.keys.integer(key := "shortconv.l_cache")) <= MOST_TAPS:
        raise c.keys.error(key, f"is {count}, but must be from 2 to {MOST_TAPS}")
    return count


def short_convolution(b: Builder, c: Config, x: Value) -> Value:
    """query * convolution(key * value). transformers calls these three C, B and x."""
    width = c.hidden_size
    k, q, v = b.stacked_linear("shortconv.in_proj", x, width, 3)
    q, k, v = b.site("query", q, width), b.site("key", k, width), b.site("value", v, width)
    mixed = convolve(b, b.multiply(k, v), b.array("shortconv.conv", (width, n_taps(c))))
    for stage in ("scores", "pattern"):
        b.no_site(stage, _NO_PATTERN)
    return b.linear("shortconv.out_proj", b.site("heads", b.multiply(mixed, q), width), width)
