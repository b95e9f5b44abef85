"""OLMoE: Llama with a norm over all queries and one over all keys, and experts for each MLP."""

import math

from ember.models.blocks import pre_norm_decoder
from ember.models.config import Config
from ember.models.experts import experts, route
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim = c.head_dim()
    q = b.linear("attn_q", x, c.n_heads * head_dim)
    k = b.linear("attn_k", x, c.n_kv_heads(layer) * head_dim)
    v = b.linear("attn_v", x, c.n_kv_heads(layer) * head_dim)
    q, k = b.rms_norm("attn_q_norm", q, c.rms_eps), b.rms_norm("attn_k_norm", k, c.rms_eps)
    q = b.site("query", b.rope(q, angles, "halves"), head_dim)
    cache = b.store(b.rope(k, angles, "halves"), v, head_dim)
    return b.linear("attn_output", b.attend(q, cache, 1 / math.sqrt(head_dim)), c.hidden_size)


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    """The chosen experts keep their share of the whole softmax, so the weights sum to under 1."""
    return experts(b, c, x, route(b, c, x, normalized=False), c.ffn_size(layer))


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, attention, mlp=mlp)
