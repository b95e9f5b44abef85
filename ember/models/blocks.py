"""Pieces that several families have in exactly the same form.

Two calls declare sites of their own: `b.store` has `key` and `value`, and `b.attend` has `scores`,
`pattern` and `heads`.
"""

from collections.abc import Callable

from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value

# (builder, config, layer, normed input, RoPE angles) to what attention adds to the residual.
Attention = Callable[[Builder, Config, int, Value, Value], Value]
# (builder, config, layer, normed input) to what the MLP adds to the residual.
Mlp = Callable[[Builder, Config, int, Value], Value]


def project(b: Builder, c: Config, layer: int, x: Value, head_dim: int, name: str) -> Value:
    """`attn_q`, `attn_k` or `attn_v`, which a file may hold as the rows of one `attn_qkv`."""
    kv_width = c.n_kv_heads(layer) * head_dim
    widths = {"attn_q": c.n_heads * head_dim, "attn_k": kv_width, "attn_v": kv_width}
    if b.has("attn_qkv"):
        return b.fused_linear("attn_qkv", x, widths, name)
    return b.linear(name, x, widths[name])


def qkv(b: Builder, c: Config, layer: int, x: Value, head_dim: int) -> list[Value]:
    return [project(b, c, layer, x, head_dim, name) for name in ("attn_q", "attn_k", "attn_v")]


def gated_mlp(
    b: Builder, x: Value, width: int, activation: Callable[[Value], Value], suffix: str = ""
) -> Value:
    gate, up = b.linear(f"ffn_gate{suffix}", x, width), b.linear(f"ffn_up{suffix}", x, width)
    gate = b.site("pre_activation", gate)
    neurons = b.site("neurons", b.multiply(activation(gate), up))
    return b.linear(f"ffn_down{suffix}", neurons, x.width)


def swiglu(b: Builder, c: Config, layer: int, x: Value) -> Value:
    return gated_mlp(b, x, c.ffn_size(layer), b.silu)


def unembed(model: Builder, x: Value, cap: float = 0) -> Value:
    """The logits, soft-capped if `cap` is set. Without `output`, the head is the embedding."""
    name = "output" if model.has("output") else "token_embd"
    logits = model.linear(name, x, model.info.vocab_size)
    return model.softcap(logits, cap) if cap else logits


def pre_norm_decoder(
    model: Builder,
    c: Config,
    attention: Attention,
    mlp: Mlp = swiglu,
    last_norm: str = "output_norm",
) -> Value:
    """Llama's whole model. Several families differ from it only inside attention or the MLP."""
    x = model.or_given_rows(model.embed_tokens("token_embd", c.hidden_size))
    angles = c.rope_angles(model, c.head_dim())
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        normed = b.site("attention_input", b.rms_norm("attn_norm", x, c.rms_eps))
        attended = b.site("after_attention", attention(b, c, layer, normed, angles))
        x = b.site("mid_layer", b.add(x, attended))
        normed = b.site("mlp_input", b.rms_norm("ffn_norm", x, c.rms_eps))
        computed = b.site("after_mlp", mlp(b, c, layer, normed))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.rms_norm(last_norm, x, c.rms_eps))
    return model.site("after_logits", unembed(model, x))
