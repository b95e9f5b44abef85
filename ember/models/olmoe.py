"""OLMoE: OLMo 2's attention in Llama's layer, with experts in place of each MLP."""

from functools import partial

from ember.models.blocks import pre_norm_decoder
from ember.models.config import Config
from ember.models.experts import experts, route
from ember.models.olmo2 import attention
from ember.plan.builder import Builder
from ember.plan.values import Value


def mlp(b: Builder, c: Config, layer: int, x: Value) -> Value:
    """The chosen experts keep their share of the whole softmax, so the weights sum to under 1."""
    return experts(b, c, x, route(b, c, x, normalized=False), c.ffn_size(layer))


def define(model: Builder, c: Config) -> Value:
    return pre_norm_decoder(model, c, partial(attention, window=0), mlp)
