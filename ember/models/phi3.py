"""Phi-3 and Phi-4: Llama with fused matrices, a window in every layer, partial RoPE, LongRoPE."""

import math

from ember.models.blocks import qkv, unembed
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim = c.head_dim(partial_rope=True)
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.site("query", b.rope(q, angles, "halves", head_dim), head_dim)
    cache = b.store(b.rope(k, angles, "halves", head_dim), v, head_dim)
    heads = b.attend(q, cache, 1 / math.sqrt(head_dim), c.window)
    return b.linear("attn_output", heads, c.hidden_size)


def mlp(b: Builder, x: Value, width: int) -> Value:
    widths = {"ffn_gate": width, "ffn_up": width}
    gate, up = (b.fused_linear("ffn_up", x, widths, part) for part in widths)
    neurons = b.multiply(b.silu(b.site("pre_activation", gate)), up)
    return b.linear("ffn_down", b.site("neurons", neurons), x.width)


def define(model: Builder, c: Config) -> Value:
    x = model.or_given_rows(model.embed_tokens("token_embd", c.hidden_size))
    angles = c.rope_angles(model, c.rope_width())
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        normed = b.site("attention_input", b.rms_norm("attn_norm", x, c.rms_eps))
        attended = b.site("after_attention", attention(b, c, layer, normed, angles))
        x = b.site("mid_layer", b.add(x, attended))
        normed = b.site("mlp_input", b.rms_norm("ffn_norm", x, c.rms_eps))
        computed = b.site("after_mlp", mlp(b, normed, c.ffn_size(layer)))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    return model.site("after_logits", unembed(model, x))
