"""LFM3: LFM2 with sliding layers, a gate for each head, and a norm after each branch."""

from ember.models.blocks import pre_norm_decoder, swiglu
from ember.models.config import Config
from ember.models.corrections import WINDOW
from ember.models.qwen3 import attention
from ember.models.short_convolution import is_convolution, short_convolution
from ember.plan.builder import Builder
from ember.plan.values import Value


def gates_of_heads(b: Builder, c: Config, x: Value) -> Value:
    """One sigmoid for each head, repeated for each of the head's values."""
    return b.sigmoid(b.repeat(b.linear("attn_gate", x, c.n_heads), c.n_heads * c.head_dim()))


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

    def mix(b: Builder, c: Config, layer: int, x: Value, full_angles: Value) -> Value:
        """In a full layer, the tensor `rope_freqs` holds the later pairs of a head still."""
        if is_convolution(c, layer):
            return post_norm(b, "post_attention_norm", short_convolution(b, c, x))
        gate = gates_of_heads(b, c, x) if has_gates else None
        reach = (sliding_angles, window) if sliding[layer] else (full_angles, 0)
        return post_norm(b, "post_attention_norm", attention(b, c, layer, x, *reach, gate))

    def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
        return post_norm(b, "post_ffw_norm", swiglu(b, c, layer, x))

    return pre_norm_decoder(model, c, mix, mlp)
