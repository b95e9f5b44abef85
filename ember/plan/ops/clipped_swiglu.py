"""The two factors of a neuron of gpt-oss. simd/clipped_swiglu.h has the same constants."""

from typing import Any

import numpy as np

from ember.plan.ops.elementwise import Formula, sigmoid, times_slope
from ember.plan.values import Doubles

LIMIT, SHARPNESS = 7.0, 1.702


def _gate(x: Doubles, _: float) -> Any:
    return np.minimum(x, LIMIT) * sigmoid(SHARPNESS * np.minimum(x, LIMIT))


def _gate_slope(x: Doubles) -> Any:
    return (x <= LIMIT) * sigmoid(SHARPNESS * x) * (1 + SHARPNESS * x * sigmoid(-SHARPNESS * x))


def _gate_ratio(x: Doubles) -> Any:
    return sigmoid(SHARPNESS * np.minimum(x, LIMIT)) * LIMIT / np.maximum(x, LIMIT)


CLIPPED_GATE = Formula(
    "clipped_gate",
    _gate,
    6,
    slopes=(
        times_slope("clipped_gate_slope", _gate_slope),
        times_slope("clipped_gate_ratio", _gate_ratio),
    ),
)
#: For relp, the 1 is a bias.
CLIPPED_UP = Formula(
    "clipped_up",
    lambda x, _: np.clip(x, -LIMIT, LIMIT) + 1,
    3,
    slopes=(
        times_slope("clipped_up_slope", lambda x: np.abs(x) <= LIMIT),
        times_slope("clipped_up_ratio", lambda x: LIMIT / np.maximum(np.abs(x), LIMIT)),
    ),
)
