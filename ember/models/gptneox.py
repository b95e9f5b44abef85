"""GPT-NeoX and Pythia: attention and the MLP side by side, and RoPE on a part of each head."""

import math

from ember.models.blocks import qkv, unembed
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.values import Value

_GELUS = {"gelu": Builder.exact_gelu, "gelu_pytorch_tanh": Builder.gelu}
_PARALLEL = (
    "this model has no mid_layer, because attention and the MLP run in parallel. Both read "
    "before_layer, and after_layer is the sum of that, after_attention and after_mlp"
)


def attention(b: Builder, c: Config, layer: int, x: Value, angles: Value) -> Value:
    head_dim = c.head_dim(partial_rope=True)
    q, k, v = qkv(b, c, layer, x, head_dim)
    q = b.site("query", b.rope(q, angles, "halves", head_dim), head_dim)
    cache = b.store(b.rope(k, angles, "halves", head_dim), v, head_dim)
    return b.linear("attn_output", b.attend(q, cache, 1 / math.sqrt(head_dim)), c.hidden_size)


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    if (gelu := c.keys.text("hidden_activation", "gelu")) not in _GELUS:
        raise c.keys.error("hidden_activation", f"is {gelu!r}, which ember does not implement")
    up = b.site("pre_activation", b.linear("ffn_up", x, c.ffn_size(layer)))
    return b.linear("ffn_down", b.site("neurons", _GELUS[gelu](b, up)), c.hidden_size)


def define(model: Builder, c: Config) -> Value:
    eps = c.keys.number("attention.layer_norm_epsilon", zero=True)
    if parallel := c.keys.flag("use_parallel_residual", True):
        model.no_site("mid_layer", _PARALLEL)
    x = model.or_given_rows(model.embed_tokens("token_embd", c.hidden_size))
    angles = c.rope_angles(model, c.rope_width())
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = before = b.site("before_layer", x)
        normed = b.site("attention_input", b.layer_norm("attn_norm", x, eps))
        attended = b.site("after_attention", attention(b, c, layer, normed, angles))
        x = b.add(x, attended)
        if not parallel:
            x = b.site("mid_layer", x)
        normed = b.site("mlp_input", b.layer_norm("ffn_norm", before if parallel else x, eps))
        computed = b.site("after_mlp", mlp(b, c, layer, normed))
        x = b.site("after_layer", b.add(x, computed))
    x = model.site("before_logits", model.layer_norm("output_norm", x, eps))
    return model.site("after_logits", unembed(model, x))
