"""Llama 2 and 3, SmolLM2 and Mistral 7B."""

import math

from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.ops import Value


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim = c.head_dim()
    q = b.linear("attn_q", x, c.n_heads * head_dim)
    k = b.linear("attn_k", x, c.n_kv_heads(layer) * head_dim)
    v = b.linear("attn_v", x, c.n_kv_heads(layer) * head_dim)
    # Converters reorder this family's query and key rows so that RoPE's pairs are neighbours.
    q = b.site("query", b.rope(q, angles, "adjacent"), head_dim)
    cache = b.store(b.rope(k, angles, "adjacent"), v, head_dim)
    return b.linear("attn_output", b.attend(q, cache, 1 / math.sqrt(head_dim)), c.hidden_size)


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    gate = b.linear("ffn_gate", x, c.ffn_size(layer))
    up = b.linear("ffn_up", x, c.ffn_size(layer))
    neurons = b.site("neurons", b.multiply(b.silu(gate), up))
    return b.linear("ffn_down", neurons, c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    x = model.embed_tokens("token_embd", c.hidden_size)
    angles = c.rope_angles(model, c.head_dim())
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        attended = attention(b, c, layer, b.rms_norm("attn_norm", x, c.rms_eps), angles)
        x = b.site("mid_layer", b.add(x, b.site("after_attention", attended)))
        computed = mlp(b, c, layer, b.rms_norm("ffn_norm", x, c.rms_eps))
        x = b.site("after_layer", b.add(x, b.site("after_mlp", computed)))
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    return model.site("after_logits", c.unembed(model, x))
