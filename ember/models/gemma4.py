"""Gemma 4's text model: two kinds of layer, shared caches, per-layer embeddings, and experts."""

import math
from dataclasses import dataclass

from ember.models.blocks import gated_mlp, project, unembed
from ember.models.config import Config
from ember.models.experts import experts, route
from ember.plan.builder import Builder
from ember.plan.ops.elementwise import GELU
from ember.plan.values import Value


@dataclass
class LayerKind:
    """What all sliding layers, or all full ones, have in common.

    `cache` belongs to the latest such layer that stores keys and values. Later ones may share it.
    """

    head_dim: int
    angles: Value
    window: int
    cache: Value | None = None


def attention(b: Builder, c: Config, layer: int, x: Value, kind: LayerKind) -> Value:
    head_dim, eps = kind.head_dim, c.rms_eps

    def turned(name: str, heads: Value) -> Value:
        return b.rope(b.rms_norm(name, heads, eps, head_dim), kind.angles, "halves")

    q = project(b, c, layer, x, head_dim, "attn_q")
    if layer < c.n_layers - c.keys.integer("attention.shared_kv_layers", 0, minimum=0):
        k = project(b, c, layer, x, head_dim, "attn_k")
        # K=V layers share the projection only: keys and values are normed apart.
        has_values = kind.window or b.has("attn_v") or b.has("attn_qkv")
        v = project(b, c, layer, x, head_dim, "attn_v") if has_values else k
        q = b.site("query", turned("attn_q_norm", q), head_dim)
        kind.cache = b.store(turned("attn_k_norm", k), b.rms_norm(None, v, eps, head_dim), head_dim)
    else:
        b.ignore("attn_k", "attn_v", "attn_k_norm")
        q = b.site("query", turned("attn_q_norm", q), head_dim)
    if kind.cache is None:
        raise b.error(f"layer {layer} shares keys and values, but no layer of its kind has any")
    return b.linear("attn_output", b.attend(q, kind.cache, 1.0, kind.window), c.hidden_size)


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    normed = b.site("mlp_input", b.rms_norm("ffn_norm", x, c.rms_eps))
    return gated_mlp(b, normed, c.ffn_size(layer), b.gelu)


def mlp_and_experts(b: Builder, c: Config, layer: int, x: Value) -> Value:
    """The MLP, the router and the experts have a norm each. `mlp_input` is what the three share."""
    normed = b.site("mlp_input", b.rms_norm(None, x, c.rms_eps))
    dense = gated_mlp(b, b.gain("ffn_norm", normed), c.ffn_size(layer), b.gelu)
    for_router = b.scale(b.gain("ffn_gate_inp", normed, "scale"), 1 / math.sqrt(c.hidden_size))
    weights, down = route(b, c, for_router), b.file.tensors.get(f"blk.{layer}.ffn_down_exps.weight")
    if not (down and down.scaled_by):  # In NVFP4 the experts' scales are a part of their matrices.
        weights = b.gain("ffn_down_exps", weights, "scale")
    mixed = experts(b, c, b.gain("pre_ffw_norm_2", normed), weights, c.expert_size(layer), GELU)
    dense = b.rms_norm("post_ffw_norm_1", dense, c.rms_eps)
    return b.add(dense, b.rms_norm("post_ffw_norm_2", mixed, c.rms_eps))


def per_layer_inputs(model: Builder, c: Config, x: Value, width: int) -> list[Value]:
    """For each layer, a projection of the embedding blended with the token's own table entry."""
    projections = model.stacked_linear("per_layer_model_proj", x, width, c.n_layers)
    entries = model.embed_tokens("per_layer_token_embd", c.n_layers * width)
    inputs = []
    for layer, projected in enumerate(projections):
        projected = model.scale(projected, 1 / math.sqrt(c.hidden_size))
        projected = model.rms_norm("per_layer_proj_norm", projected, c.rms_eps)
        entry = model.scale(model.columns(entries, layer * width, width), math.sqrt(width))
        inputs.append(model.scale(model.add(projected, entry), 1 / math.sqrt(2)))
    return inputs


def define(model: Builder, c: Config) -> Value:
    x = model.scale(model.embed_tokens("token_embd", c.hidden_size), math.sqrt(c.hidden_size))
    x = model.or_given_rows(x)  # Given rows, such as an image's, are not scaled.
    width = c.keys.integer("embedding_length_per_layer_input", 0, minimum=0)
    inputs = per_layer_inputs(model, c, x, width) if width else []
    full = LayerKind(c.head_dim(), c.rope_angles(model, c.head_dim()), window=0)
    window = c.keys.integer("attention.sliding_window")
    sliding = LayerKind(
        c.head_dim("_swa"), c.sliding_rope_angles(model, c.head_dim("_swa")), window
    )
    has_experts = c.keys.integer("expert_count", 0, minimum=0) > 0
    for layer in range(c.n_layers):
        b = model.in_layer(layer)
        x = b.site("before_layer", x)
        kind = sliding if c.is_sliding(layer) else full
        normed = b.site("attention_input", b.rms_norm("attn_norm", x, c.rms_eps))
        attended = attention(b, c, layer, normed, kind)
        attended = b.site("after_attention", b.rms_norm("post_attention_norm", attended, c.rms_eps))
        x = b.site("mid_layer", b.add(x, attended))
        computed = (mlp_and_experts if has_experts else mlp)(b, c, layer, x)
        computed = b.site("after_mlp", b.rms_norm("post_ffw_norm", computed, c.rms_eps))
        x = b.add(x, computed)
        if inputs:
            gate = b.gelu(b.linear("inp_gate", x, width))
            gated = b.multiply(gate, b.site("per_layer_input", inputs[layer]))
            x = b.add(x, b.rms_norm("post_norm", b.linear("proj", gated, x.width), c.rms_eps))
        if b.has("layer_output_scale"):
            x = b.scale(x, float(b.vector("layer_output_scale", 1)[0]))
        x = b.site("after_layer", x)
    x = model.site("before_logits", model.rms_norm("output_norm", x, c.rms_eps))
    cap = c.keys.number("final_logit_softcapping", 30, zero=True)
    return model.site("after_logits", unembed(model, x, cap))
