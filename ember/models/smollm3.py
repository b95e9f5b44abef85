"""SmolLM3: Llama with no RoPE in every fourth layer."""

import math

from ember.models.blocks import pre_norm_decoder, qkv
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def has_rope(c: Config, layer: int) -> bool:
    if (key := "attention.rope_pattern") in c.keys:
        return bool(c.keys.array(key, int, c.n_layers)[layer])
    return (layer + 1) % 4 != 0


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim = c.head_dim()
    q, k, v = qkv(b, c, layer, x, head_dim)
    if has_rope(c, layer):
        q, k = b.rope(q, angles, "adjacent"), b.rope(k, angles, "adjacent")
    q = b.site("query", q, head_dim)
    heads = b.attend(q, b.store(k, v, head_dim), 1 / math.sqrt(head_dim))
    return b.linear("attn_output", heads, c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, attention)
