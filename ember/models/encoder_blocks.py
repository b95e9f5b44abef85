"""What the vision and audio encoders share: their keys, and a stack of unmasked blocks."""

import math
from collections.abc import Callable

from ember.formats.metadata import Metadata
from ember.plan.builder import Builder
from ember.plan.values import Value


def attention(b: Builder, x: Value, n_heads: int) -> Value:
    head_dim = x.width // n_heads
    q, k, v = (b.linear(name, x, x.width) for name in ("attn_q", "attn_k", "attn_v"))
    q = b.site("query", q, head_dim)
    heads = b.attend(q, b.store(k, v, head_dim), 1 / math.sqrt(head_dim), causal=False)
    return b.linear("attn_out", heads, x.width)


def mlp(b: Builder, x: Value, width: int, activation: Callable[[Builder, Value], Value]) -> Value:
    up, down = "ffn_up", "ffn_down"
    if width != x.width and b.shape(down) == (width, x.width):  # Older files swap the names.
        up, down = down, up
    inner = b.site("pre_activation", b.linear(up, x, width))
    return b.linear(down, b.site("neurons", activation(b, inner)), x.width)


def encoder_stack(
    model: Builder, keys: Metadata, x: Value, activation: Callable[[Builder, Value], Value]
) -> Value:
    """Learned positions, pre-LayerNorm blocks and a last norm."""
    eps, n_heads = keys.number("attention.layer_norm_epsilon", zero=True), model.info.n_heads
    if x.width % n_heads:
        raise model.error(f"{n_heads} heads do not divide a width of {x.width}")
    x = model.add(x, model.embed_positions("position_embd", x.width))
    for layer in range(model.info.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        normed = b.site("attention_input", b.layer_norm("ln1", x, eps))
        attended = b.site("after_attention", attention(b, normed, n_heads))
        x = b.site("mid_layer", b.add(x, attended))
        normed = b.site("mlp_input", b.layer_norm("ln2", x, eps))
        computed = mlp(b, normed, keys.integer("feed_forward_length"), activation)
        computed = b.site("after_mlp", computed)
        x = b.site("after_layer", b.add(x, computed))
    return model.site("encoded", model.layer_norm("post_ln", x, eps))
