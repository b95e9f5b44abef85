"""LFM3: LFM2 with sliding layers, a gate for each head, and a norm after each branch."""

import math

from ember.models.blocks import pre_norm_decoder, swiglu
from ember.models.config import Config
from ember.models.corrections import WINDOW
from ember.models.qwen3 import query_and_cache
from ember.models.short_convolution import is_convolution, short_convolution
from ember.plan.builder import Builder
from ember.plan.values import Value


def define(model: Builder, c: Config) -> Value:
    def any_layer_has(*names: str) -> bool:
        return any(model.in_layer(i).has(name) for i in range(c.n_layers) for name in names)

    # A checkpoint may switch off the gates or the later norms, but only in all of its layers.
    has_gates = any_layer_has("attn_gate")
    has_post_norms = any_layer_has("post_attention_norm", "post_ffw_norm")
    sliding = [c.is_sliding(layer) for layer in range(c.n_layers)]
    window = c.keys.integer(WINDOW) if any(sliding) else c.window
    sliding_angles = c.sliding_rope_angles(model, c.head_dim())

    def post_norm(b: Builder, name: str, x: Value) -> Value:
        return b.rms_norm(name, x, c.rms_eps) if has_post_norms else x

    def attention(b: Builder, layer: int, x: Value, angles: Value, window: int) -> Value:
        gates = b.linear("attn_gate", x, c.n_heads) if has_gates else None
        q, cache = query_and_cache(b, c, layer, x, angles)
        gate = None if gates is None else b.repeat(b.sigmoid(gates), q.width)
        heads = b.attend(q, cache, 1 / math.sqrt(c.head_dim()), window, gate=gate)
        return b.linear("attn_output", heads, c.hidden_size)

    def mix(b: Builder, c: Config, layer: int, x: Value, full_angles: Value) -> Value:
        if is_convolution(c, layer):
            mixed = short_convolution(b, c, x)
        elif sliding[layer]:
            mixed = attention(b, layer, x, sliding_angles, window)
        else:  # Here the tensor `rope_freqs` holds a head's later pairs still.
            mixed = attention(b, layer, x, full_angles, 0)
        return post_norm(b, "post_attention_norm", mixed)

    def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
        return post_norm(b, "post_ffw_norm", swiglu(b, c, layer, x))

    return pre_norm_decoder(model, c, mix, mlp)
