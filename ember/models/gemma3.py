"""Gemma 3, text: a norm after each branch as well as before it, and sliding windows."""

import math

from ember.models.blocks import gated_mlp, qkv, unembed
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value, window: int) -> Value:
    head_dim = c.head_dim()
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.rope(b.rms_norm("attn_q_norm", q, c.rms_eps, head_dim), angles, "halves")
    k = b.rope(b.rms_norm("attn_k_norm", k, c.rms_eps, head_dim), angles, "halves")
    # The 27B has another scale, which no key records. Its 62 layers are how llama.cpp knows it.
    scale = 1 / math.sqrt(c.hidden_size / c.n_heads if c.n_layers == 62 else head_dim)
    q = b.site("query", q, head_dim)
    heads = b.attend(q, b.store(k, v, head_dim), scale, window)
    return b.linear("attn_output", heads, c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    window = c.window
    x = model.scale(model.embed_tokens("token_embd", c.hidden_size), math.sqrt(c.hidden_size))
    x = model.or_given_rows(x)  # Given rows, such as an image's, are not scaled.
    full_angles = c.rope_angles(model, c.head_dim())
    sliding_angles = c.sliding_rope_angles(model, c.head_dim())
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        sliding = window and c.is_sliding(layer, period=6)
        reach = (sliding_angles, window) if sliding else (full_angles, 0)
        normed = b.site("attention_input", b.rms_norm("attn_norm", x, c.rms_eps))
        attended = attention(b, c, layer, normed, *reach)
        attended = b.site("after_attention", b.rms_norm("post_attention_norm", attended, c.rms_eps))
        x = b.site("mid_layer", b.add(x, attended))
        normed = b.site("mlp_input", b.rms_norm("ffn_norm", x, c.rms_eps))
        computed = gated_mlp(b, normed, c.ffn_size(layer), b.gelu)
        computed = b.site("after_mlp", b.rms_norm("post_ffw_norm", computed, c.rms_eps))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    cap = c.keys.number("final_logit_softcapping", 0, zero=True)
    return model.site("after_logits", unembed(model, x, cap))
