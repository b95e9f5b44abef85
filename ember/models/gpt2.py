"""GPT-2: learned positions, LayerNorm, biases everywhere, and no gate."""

import math

from ember.models.blocks import qkv, unembed
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, c: Config, layer: int, x: Value) -> Value:
    head_dim = c.hidden_size // c.n_heads
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.site("query", q, head_dim)
    cache = b.store(k, v, head_dim)
    return b.linear("attn_output", b.attend(q, cache, 1 / math.sqrt(head_dim)), c.hidden_size)


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    up = b.site("pre_activation", b.linear("ffn_up", x, c.ffn_size(layer)))
    neurons = b.site("neurons", b.gelu(up))
    return b.linear("ffn_down", neurons, c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    if c.hidden_size % c.n_heads:
        raise model.error(f"{c.n_heads} heads do not divide a width of {c.hidden_size}")
    eps = c.keys.number("attention.layer_norm_epsilon", zero=True)
    x = model.add(
        model.or_given_rows(model.embed_tokens("token_embd", c.hidden_size)),
        model.embed_positions("position_embd", c.hidden_size),
    )
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        normed = b.site("attention_input", b.layer_norm("attn_norm", x, eps))
        attended = b.site("after_attention", attention(b, c, layer, normed))
        x = b.site("mid_layer", b.add(x, attended))
        normed = b.site("mlp_input", b.layer_norm("ffn_norm", x, eps))
        computed = b.site("after_mlp", mlp(b, c, layer, normed))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.layer_norm("output_norm", x, eps))
    return model.site("after_logits", unembed(model, x))
