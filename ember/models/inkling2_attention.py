"""Inkling 2's attention, which has a bias by distance in place of RoPE, and its convolutions."""

import math

import numpy as np

from ember.models import streams
from ember.models.config import Config
from ember.models.corrections import WINDOW
from ember.models.delta_net import convolve
from ember.models.short_convolution import n_taps
from ember.plan.builder import Builder
from ember.plan.ops.attention_positions import MOST_DISTANCES, Distances, LogScale
from ember.plan.ops.bounds import Shorten
from ember.plan.ops.gain import Gain
from ember.plan.values import Floats, Value, like


def _taps(b: Builder, c: Config, name: str, width: int) -> Floats:
    """The taps, [width, taps], oldest first. The last has 1 added: the path around them."""
    taps = b.array(name, (width, n_taps(c))).copy()
    taps[:, -1] += 1
    return taps


def short_convolution(b: Builder, c: Config, name: str, x: Value) -> Value:
    """(x + its causal convolution) / sqrt(taps + 1)."""
    return b.scale(convolve(b, x, _taps(b, c, name, x.width)), 1 / math.sqrt(n_taps(c) + 1))


def varying_convolution(b: Builder, c: Config, name: str, x: Value, u: Value, size: int) -> Value:
    """A short convolution in which u adds taps to each head of x, over sqrt(2 * taps + 1)."""
    count, n_heads = n_taps(c), x.width // size
    own = b.linear(f"{name}_proj", u, n_heads * count)  # [head, tap], the newest first
    own = b.pick_heads(own, np.arange(own.width).reshape(n_heads, count).T[::-1].ravel(), 1)
    own = streams.outer(b, streams.constant(b, np.ones(size)), own)
    taps = b.add(own, streams.constant(b, _taps(b, c, name, x.width).T))
    # A copy of x for each tap, each delayed to the row that its tap weighs.
    copies = streams.outer(b, x, streams.constant(b, np.ones(count)))
    earlier = convolve(b, copies, np.eye(count, dtype=np.float32).repeat(x.width, axis=0))
    shares = streams.constant(b, np.full(count, 1 / math.sqrt(2 * count + 1)))
    return streams.weighted_sum(b, b.gated(earlier, taps), shares)


def attention(b: Builder, c: Config, block: int, x: Value, for_k: Value, for_v: Value) -> Value:
    """x, the queries' input, also makes the bias's terms, the sinks and the gate."""
    sliding, n_heads = c.is_sliding(block), c.n_heads
    size = c.head_dim("_swa" if sliding else "", partial_rope=True)
    if c.keys.integer(key := "rope.dimension_count", 0, minimum=0):
        raise c.keys.error(key, "is not 0, but this family has no RoPE")
    window, n_terms = c.keys.integer(WINDOW), c.keys.integer("attention.relative_length")
    extent = c.keys.integer("attention.relative_extent")
    alpha = c.keys.number("attention.log_scale_alpha", zero=True)
    floor = c.keys.integer("attention.log_scale_floor")

    def shortened(y: Value, size: int, limit: str) -> Value:
        return b.record(Shorten((y,), like(y), size, c.keys.number(f"attention.{limit}"), 1e-6))

    def asking(name: str, size: int, limit: str) -> Value:
        """A query, or the terms. Far into a context, a full layer stretches both."""
        y = b.linear(name, x, n_heads * size)
        gain = b.array(f"{name}_clip", (n_heads, size)).ravel()
        y = shortened(b.record(Gain((y,), like(y), gain), f"{name}_clip"), size, limit)
        return y if sliding else b.gated(y, b.record(LogScale((), like(y), alpha, floor)))

    def convolved(name: str, u: Value) -> Value:
        y = b.linear(name, u, c.n_kv_heads(block) * size)
        if sliding:
            return short_convolution(b, c, f"{name}_conv", y)
        return varying_convolution(b, c, f"{name}_conv", y, u, size)

    sinks, gate = b.linear("attn_sink_proj", x, n_heads), b.linear("attn_gate", x, n_heads * size)
    relative = b.join(sinks, asking("attn_rel", n_terms, "relative_clip"))
    table = b.array("attn_rel_bias", (window if sliding else extent, n_terms))
    if max(table.shape) > MOST_DISTANCES:
        raise b.error(f"attn_rel_bias has the shape {table.shape}, past {MOST_DISTANCES}")
    distances = Distances.of(table)
    q = b.site("query", asking("attn_q", size, "qk_clip"), size)
    k = shortened(convolved("attn_k", for_k), size, "qk_clip")
    cache = b.store(k, b.rms_norm(None, convolved("attn_v", for_v), c.rms_eps, size), size)
    scale, seen = 1 / math.sqrt(size), window if sliding else 0
    heads = b.attend(q, cache, scale, seen, gate=b.sigmoid(gate), relative=(relative, distances))
    return short_convolution(b, c, "attn_post_conv", b.linear("attn_output", heads, x.width))
