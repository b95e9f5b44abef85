"""Qwen3.5, 3.6 and 3.8: most layers are gated delta nets, and the others have gated attention."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from ember.models.blocks import Mlp, swiglu, unembed
from ember.models.config import Config
from ember.models.delta_net import delta_net
from ember.plan.builder import Builder
from ember.plan.values import Value

if TYPE_CHECKING:
    from ember.plan.ops.key_blocks import Blocks

Indexer = Callable[[Builder, Config, int, Value, Value], "tuple[Value, Blocks] | None"]


def attention(
    b: Builder, c: Config, layer: int, x: Value, angles: Value, indexer: Indexer | None = None
) -> Value:
    """Qwen3's attention with partial RoPE. In `attn_q`, each head's gate follows its query."""
    head_dim = c.head_dim(partial_rope=True)
    kv_width = c.n_kv_heads(layer) * head_dim
    widths = {"attn_q": 2 * c.n_heads * head_dim, "attn_k": kv_width, "attn_v": kv_width}
    both, k, v = (
        b.fused_linear("attn_qkv", x, widths, name) if b.has("attn_qkv") else b.linear(name, x, n)
        for name, n in widths.items()
    )
    q, gate = (b.pick_heads(both, range(first, 2 * c.n_heads, 2), head_dim) for first in (0, 1))
    gate = b.sigmoid(gate)
    q = b.rms_norm("attn_q_norm", q, c.rms_eps, head_dim)
    k = b.rms_norm("attn_k_norm", k, c.rms_eps, head_dim)
    q = b.site("query", b.rope(q, angles, "halves", head_dim), head_dim)
    cache = b.store(b.rope(k, angles, "halves", head_dim), v, head_dim)
    for stage in ("beta", "decay"):
        b.no_site(stage, "a layer with attention has no recurrent state")
    chosen = indexer(b, c, layer, x, angles) if indexer else None
    heads = b.attend(q, cache, 1 / math.sqrt(head_dim), gate=gate, chosen=chosen)
    return b.linear("attn_output", heads, c.hidden_size)


def recurrent_layers(c: Config) -> list[bool]:
    interval, key = c.keys.integer("full_attention_interval", 4), "attention.recurrent_layers"
    if key in c.keys:
        return c.keys.array(key, bool, c.keys.integer("block_count"))[: c.n_layers]
    return [(layer + 1) % interval != 0 for layer in range(c.n_layers)]


def define(model: Builder, c: Config, mlp: Mlp = swiglu) -> Value:
    model.ignore_layers(range(c.n_layers, c.keys.integer("block_count")))  # These draft tokens.
    x = model.or_given_rows(model.embed_tokens("token_embd", c.hidden_size))
    angles = c.rope_angles(model, c.rope_width())
    for layer, is_recurrent in enumerate(recurrent_layers(c)):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        normed = b.site("attention_input", b.rms_norm("attn_norm", x, c.rms_eps))
        mixed = delta_net(b, c, normed) if is_recurrent else attention(b, c, layer, normed, angles)
        mixed = b.site("after_attention", mixed)
        x = b.site("mid_layer", b.add(x, mixed))
        normed = b.site("mlp_input", b.rms_norm("post_attention_norm", x, c.rms_eps))
        computed = b.site("after_mlp", mlp(b, c, layer, normed))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    return model.site("after_logits", unembed(model, x))
