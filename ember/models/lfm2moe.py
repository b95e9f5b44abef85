"""LFM2's mixture: after the first few layers, experts that are chosen by sigmoids."""

from ember.models.blocks import pre_norm_decoder, swiglu
from ember.models.config import Config
from ember.models.experts import experts, route_by_sigmoid
from ember.models.lfm2 import mix
from ember.plan.builder import Builder
from ember.plan.values import Value


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    if layer >= c.keys.integer("leading_dense_block_count", 0, minimum=0):
        return experts(b, c, x, route_by_sigmoid(b, c, x, eps=1e-6), c.expert_size(layer))
    for stage in ("router", "expert_weights"):
        b.no_site(stage, "the first layers have an ordinary MLP, and no experts")
    return swiglu(b, c, layer, x)


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, mix, mlp, last_norm="token_embd_norm")
