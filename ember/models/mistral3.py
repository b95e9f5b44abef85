"""Ministral 3 and Mistral Small 3, text: Llama with YaRN, and queries that grow with position."""

import math
from functools import partial

from ember.models.blocks import pre_norm_decoder, qkv
from ember.models.config import Config
from ember.models.rope import ORIGINAL_CONTEXT, ln
from ember.plan.builder import Builder
from ember.plan.values import Value

_MOST_PERIODS = 1 << 12


def query_angles(model: Builder, c: Config) -> Value:
    """RoPE's angles, stretched by 1 + beta * ln(1 + floor(position / the original context))."""
    base, divisors, length = rotation = c.rotation(model, c.head_dim())
    if not (beta := c.keys.number("attention.temperature_scale", 0, zero=True)):
        return rotation.angles(model)
    period = c.keys.integer(ORIGINAL_CONTEXT, c.info.context_length)
    if (n_periods := math.ceil(c.info.context_length / period)) > _MOST_PERIODS:
        raise c.keys.error(ORIGINAL_CONTEXT, f"is below 1/{_MOST_PERIODS} of the context")
    lengths = [length * (1 + beta * ln(1 + i)) for i in range(n_periods)]
    return model.angles(base, divisors, lengths, period)


def attention(
    b: Builder, c: Config, layer: int, x: Value, angles: Value, of_queries: Value
) -> Value:
    head_dim = c.head_dim()
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.site("query", b.rope(q, of_queries, "adjacent"), head_dim)
    cache = b.store(b.rope(k, angles, "adjacent"), v, head_dim)
    return b.linear("attn_output", b.attend(q, cache, 1 / math.sqrt(head_dim)), c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, partial(attention, of_queries=query_angles(model, c)))
