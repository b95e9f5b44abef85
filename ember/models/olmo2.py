"""OLMo 2: a norm after each branch and none before it. OLMo 3 adds sliding windows and YaRN."""

import math

from ember.models.blocks import gated_mlp, qkv, unembed
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value, window: int) -> Value:
    head_dim = c.head_dim()
    q, k, v = qkv(b, c, layer, x, head_dim)
    # Each of these norms is over all heads together.
    q, k = b.rms_norm("attn_q_norm", q, c.rms_eps), b.rms_norm("attn_k_norm", k, c.rms_eps)
    q = b.site("query", b.rope(q, angles, "halves"), head_dim)
    cache = b.store(b.rope(k, angles, "halves"), v, head_dim)
    heads = b.attend(q, cache, 1 / math.sqrt(head_dim), window)
    return b.linear("attn_output", heads, c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    x = model.or_given_rows(model.embed_tokens("token_embd", c.hidden_size))
    rotation = c.rotation(model, c.head_dim())
    full = rotation.angles(model), 0
    sliding = c.sliding_rope_angles(model, c.head_dim(), rotation.base), c.window
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        reach = sliding if c.window and c.is_sliding(layer, period=4) else full
        attended = attention(b, c, layer, b.site("attention_input", x), *reach)
        attended = b.site("after_attention", b.rms_norm("post_attention_norm", attended, c.rms_eps))
        x = b.site("mid_layer", b.add(x, attended))
        computed = gated_mlp(b, b.site("mlp_input", x), c.ffn_size(layer), b.silu)
        computed = b.site("after_mlp", b.rms_norm("post_ffw_norm", computed, c.rms_eps))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    return model.site("after_logits", unembed(model, x))
