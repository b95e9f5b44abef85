"""gpt-oss: sinks in attention, a window in every other layer, and experts with a clipped SwiGLU."""

import math

from ember.models.blocks import qkv, unembed
from ember.models.config import Config
from ember.models.experts import experts, route
from ember.plan.builder import Builder
from ember.plan.ops.clipped_swiglu import CLIPPED_GATE, CLIPPED_UP
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim, sliding = c.head_dim(), c.is_sliding(layer, period=2)
    window = c.keys.integer("attention.sliding_window")
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.site("query", b.rope(q, angles, "halves"), head_dim)
    cache = b.store(b.rope(k, angles, "halves"), v, head_dim)
    sinks = b.vector("attn_sinks", c.n_heads)
    heads = b.attend(q, cache, 1 / math.sqrt(head_dim), window if sliding else 0, sinks=sinks)
    return b.linear("attn_output", heads, c.hidden_size)


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    weights, width = route(b, c, x), c.expert_size(layer)
    return experts(b, c, x, weights, width, activation=CLIPPED_GATE, on_up=CLIPPED_UP)


def define(model: Builder, c: Config) -> Value:
    x = model.or_given_rows(model.embed_tokens("token_embd", c.hidden_size))
    # Early files do not say that YaRN's ramp starts and ends between two pairs.
    angles = c.rotation(model, c.head_dim(), yarn_truncates=False).angles(model)
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        normed = b.site("attention_input", b.rms_norm("attn_norm", x, c.rms_eps))
        attended = b.site("after_attention", attention(b, c, layer, normed, angles))
        x = b.site("mid_layer", b.add(x, attended))
        normed = b.site("mlp_input", b.rms_norm("post_attention_norm", x, c.rms_eps))
        computed = b.site("after_mlp", mlp(b, c, layer, normed))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    return model.site("after_logits", unembed(model, x))
