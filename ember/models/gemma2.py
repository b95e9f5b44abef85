"""Gemma 2: norms on both sides of each branch, and soft caps on the scores and the logits."""

import math

from ember.models.blocks import gated_mlp, qkv, unembed
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim = c.head_dim()
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.site("query", b.rope(q, angles, "halves"), head_dim)
    cache = b.store(b.rope(k, angles, "halves"), v, head_dim)
    # The 27B has another scale, which its files omit. Its 46 layers are how llama.cpp knows it.
    usual = 1 / math.sqrt(c.hidden_size / c.n_heads if c.n_layers == 46 else head_dim)
    scale = c.keys.number("attention.scale", usual)
    window = c.keys.integer("attention.sliding_window", 4096)
    cap = c.keys.number("attn_logit_softcapping", 50, zero=True)
    heads = b.attend(q, cache, scale, window if c.is_sliding(layer, period=2) else 0, cap=cap)
    return b.linear("attn_output", heads, c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    x = model.scale(model.embed_tokens("token_embd", c.hidden_size), math.sqrt(c.hidden_size))
    x = model.or_given_rows(x)  # Given rows, such as an image's, are not scaled.
    angles = c.rope_angles(model, c.head_dim())
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        normed = b.site("attention_input", b.rms_norm("attn_norm", x, c.rms_eps))
        attended = attention(b, c, layer, normed, angles)
        attended = b.site("after_attention", b.rms_norm("post_attention_norm", attended, c.rms_eps))
        x = b.site("mid_layer", b.add(x, attended))
        normed = b.site("mlp_input", b.rms_norm("ffn_norm", x, c.rms_eps))
        computed = gated_mlp(b, normed, c.ffn_size(layer), b.gelu)
        computed = b.site("after_mlp", b.rms_norm("post_ffw_norm", computed, c.rms_eps))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    cap = c.keys.number("final_logit_softcapping", 30, zero=True)
    return model.site("after_logits", unembed(model, x, cap))
