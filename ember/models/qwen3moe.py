"""Qwen3's mixtures of experts, such as 30B-A3B: Qwen3 with experts in place of each MLP."""

from ember.models.blocks import pre_norm_decoder
from ember.models.config import Config
from ember.models.experts import experts, route
from ember.models.qwen3 import attention
from ember.plan.builder import Builder
from ember.plan.values import Value


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    return experts(b, c, x, route(b, c, x), c.expert_size(layer))


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, attention, mlp)
