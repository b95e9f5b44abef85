"""Ultravox: Whisper's encoder on 30 seconds of log-mel features, [frames, bins], and an MLP."""

from functools import partial

import numpy as np

from ember.formats.metadata import Metadata
from ember.models.encoder_blocks import encoder_stack
from ember.plan.builder import Builder
from ember.plan.values import Floats, Value

_POSITIONS = 1500
_PROJECTOR_EPS = 1e-6


def n_positions(keys: Metadata) -> int:
    return _POSITIONS


def n_rows(keys: Metadata) -> int:
    return -(-_POSITIONS // keys.integer("projector.stack_factor"))


def _windows(frames: Floats, stride: int) -> Floats:
    """What a kernel of 3 with a padding of 1 reads: each channel's three values together."""
    padded = np.pad(frames, [(1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=0)[::stride]
    return windows.reshape(len(windows), -1)


def define(model: Builder, keys: Metadata) -> Value:
    bins, width = keys.integer("num_mel_bins"), model.info.hidden_size
    stack = keys.integer("projector.stack_factor")

    def stacked(frames: Floats) -> Floats:
        return np.pad(frames, [(0, -len(frames) % stack), (0, 0)]).reshape(-1, stack * width)

    x = model.rearranged(None, partial(_windows, stride=1), 3 * bins)
    x = model.exact_gelu(model.convolution("conv1d.1", x, (width, bins, 3)))
    x = model.rearranged(x, partial(_windows, stride=2), 3 * width)
    x = model.exact_gelu(model.convolution("conv1d.2", x, (width, width, 3)))
    x = encoder_stack(model, keys, x, Builder.exact_gelu)

    x = model.rms_norm("mm.a.norm_pre", model.rearranged(x, stacked, stack * width), _PROJECTOR_EPS)
    value, gate = model.stacked_linear("mm.a.mlp.1", x, model.shape("mm.a.mlp.1")[0] // 2, 2)
    x = model.rms_norm("mm.a.norm_mid", model.multiply(value, model.silu(gate)), _PROJECTOR_EPS)
    return model.site("projected", model.linear("mm.a.mlp.2", x, model.shape("mm.a.mlp.2")[0]))
