"""The mixture of experts that stands in place of an MLP in several families."""

import numpy as np

from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.ops.elementwise import SILU, Formula
from ember.plan.ops.experts import Experts
from ember.plan.ops.routing import Choose, ChooseBySigmoid
from ember.plan.values import Value, flat, like

_SIGMOID = 2  # as a value of expert_gating_func
_NO_NEURONS = (
    "in a mixture of experts each token uses other experts' neurons, so they form no one array: "
    "use router, expert_weights or after_mlp"
)


def route(b: Builder, c: Config, x: Value, normalized: bool = True) -> Value:
    """Each expert's weight: a softmax of the site `router`, and 0 for all but the largest few.

    If `normalized`, the weights that are left are divided by their sum.
    """
    n_experts, n_used = c.expert_counts()
    logits = b.site("router", b.linear("ffn_gate_inp", x, n_experts))
    return b.record(Choose((logits,), flat(n_experts, "expert"), n_used, normalized))


def route_by_sigmoid(b: Builder, c: Config, x: Value, eps: float) -> Value:
    """Each expert's weight: a sigmoid of the site `router`, and 0 for all but the largest few.

    A bias counts in the choice alone. The weights that are left are divided by their sum plus
    `eps`, and multiplied by the file's scale.
    """
    n_experts, n_used = c.expert_counts()
    if (function := c.keys.integer(key := "expert_gating_func", _SIGMOID)) != _SIGMOID:
        raise c.keys.error(key, f"is {function}, but this family routes by a sigmoid, {_SIGMOID}")
    bias = np.zeros(n_experts, np.float32)
    if b.has("exp_probs_b", "bias"):
        bias = b.vector("exp_probs_b", n_experts, "bias")
    logits = b.site("router", b.linear("ffn_gate_inp", x, n_experts))
    out = flat(n_experts, "expert")
    weights = b.record(ChooseBySigmoid((logits,), out, n_used, True, bias, eps))
    scale = c.keys.number("expert_weights_scale", 1, zero=True)  # 0 stands for no scale.
    return weights if scale in (0, 1) else b.scale(weights, scale)


def experts(
    b: Builder,
    c: Config,
    x: Value,
    weights: Value,
    width: int,
    activation: Formula = SILU,
    on_up: Formula | None = None,
) -> Value:
    """The sum of gated MLPs with `width` neurons each, by the site `expert_weights`."""
    n_experts, n_used = c.expert_counts()
    if b.has("ffn_gate_up_exps"):
        gate, up = b.stacks(("gate", "up"), n_experts, width, x.width)
    else:
        [gate], [up] = (b.stacks((name,), n_experts, width, x.width) for name in ("gate", "up"))
    [down] = b.stacks(("down",), n_experts, x.width, width)
    for stage in ("pre_activation", "neurons"):
        b.no_site(stage, _NO_NEURONS)
    weights = b.site("expert_weights", weights)
    return b.record(Experts((x, weights), like(x), gate, up, down, activation, n_used, on_up))
