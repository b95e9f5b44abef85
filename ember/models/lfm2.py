"""LFM2 and 2.5: Qwen3, with a short convolution in place of attention in most layers."""

from functools import partial

from ember.models.blocks import pre_norm_decoder
from ember.models.config import Config
from ember.models.qwen3 import attention
from ember.models.short_convolution import is_convolution, short_convolution
from ember.plan.builder import Builder
from ember.plan.values import Value


def mix(b: Builder, c: Config, layer: int, x: Value, angles: Value, window: int = 0) -> Value:
    if is_convolution(c, layer):
        return short_convolution(b, c, x)
    return attention(b, c, layer, x, angles, window)


def define(model: Builder, c: Config) -> Value:
    """A window, if the file has one, covers every attention layer."""
    return pre_norm_decoder(model, c, partial(mix, window=c.window), last_norm="token_embd_norm")
