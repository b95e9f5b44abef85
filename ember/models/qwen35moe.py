"""Qwen3.5's mixtures, such as 35B-A3B: experts, and one more that every token shares."""

from ember.models import qwen35
from ember.models.blocks import gated_mlp
from ember.models.config import Config
from ember.models.experts import experts, route
from ember.plan.builder import Builder
from ember.plan.values import Value


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    width = c.keys.integer("expert_shared_feed_forward_length")
    shared = gated_mlp(b, x, width, b.silu, "_shexp")
    gate = b.repeat(b.sigmoid(b.dot("ffn_gate_inp_shexp", x)), x.width)
    shared = b.gated(shared, gate)
    return b.add(experts(b, c, x, route(b, c, x), c.expert_size(layer)), shared)


def define(model: Builder, c: Config) -> Value:
    return qwen35.define(model, c, mlp)
