"""Qwen3: Llama with a norm on each query and key head, and RoPE across halves."""

import math

from ember.models.blocks import pre_norm_decoder, qkv
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(
    b: Builder,
    c: Config,
    layer: int,
    x: Value,
    angles: Value,
    window: int = 0,
    gate: Value | None = None,
) -> Value:
    head_dim = c.head_dim()
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.rms_norm("attn_q_norm", q, c.rms_eps, head_dim)
    k = b.rms_norm("attn_k_norm", k, c.rms_eps, head_dim)
    q = b.site("query", b.rope(q, angles, "halves"), head_dim)
    cache = b.store(b.rope(k, angles, "halves"), v, head_dim)
    heads = b.attend(q, cache, 1 / math.sqrt(head_dim), window, gate=gate)
    return b.linear("attn_output", heads, c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, attention)
