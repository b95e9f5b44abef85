"""Llama 2 and 3, SmolLM2 and Mistral 7B; and Mixtral, whose MLPs are mixtures of experts."""

import math

from ember.models.blocks import pre_norm_decoder, qkv, swiglu
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim = c.head_dim()
    q, k, v = qkv(b, c, layer, x, head_dim)
    # Converters reorder this family's query and key rows so that RoPE's pairs are neighbours.
    q = b.site("query", b.rope(q, angles, "adjacent"), head_dim)
    cache = b.store(b.rope(k, angles, "adjacent"), v, head_dim)
    window = c.window if c.window < c.info.context_length else 0
    heads = b.attend(q, cache, 1 / math.sqrt(head_dim), window)
    return b.linear("attn_output", heads, c.hidden_size)


def mixture(b: Builder, c: Config, layer: int, x: Value) -> Value:
    from ember.models.experts import experts, route  # A plain Llama imports no experts.

    return experts(b, c, x, route(b, c, x), c.ffn_size(layer))


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, attention, mixture if c.keys.get("expert_count") else swiglu)
