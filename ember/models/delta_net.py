"""The gated delta net: a recurrent layer that stands in place of attention."""

import math

import numpy as np

from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.ops.norm import Norm
from ember.plan.ops.recurrences import MOST_TAPS, Convolve, Decay, DeltaRule
from ember.plan.values import Floats, Recurrence, Value, flat, like

_NO_PATTERN = "a recurrent layer reads a state of fixed size, and not each earlier position"


def _sizes(c: Config) -> tuple[int, int, int, int]:
    """The taps, the key heads, the value heads, and the size of a head."""
    names = "conv_kernel", "group_count", "time_step_rank", "state_size"
    n_taps, n_keys, n_heads, size = (c.keys.integer(f"ssm.{name}") for name in names)
    if not 2 <= n_taps <= MOST_TAPS:
        raise c.keys.error("ssm.conv_kernel", f"is {n_taps}, but must be from 2 to {MOST_TAPS}")
    if n_heads % n_keys:
        raise c.keys.error("ssm.group_count", f"is {n_keys}, which {n_heads} heads cannot share")
    if c.keys.integer("ssm.inner_size", n_heads * size) != n_heads * size:
        problem = "ember does not implement keys and values of different sizes"
        raise c.keys.error("ssm.inner_size", f"is not {n_heads * size}: {problem}")
    return n_taps, n_keys, n_heads, size


def projections(b: Builder, x: Value, merged: str, apart: dict[str, dict[str, int]]) -> list[Value]:
    """The projections of x, in order. `apart` maps each matrix to the widths of its parts.

    A newer file has all of them in the one matrix `merged`.
    """
    if b.has(merged):
        apart = {merged: {part: n for widths in apart.values() for part, n in widths.items()}}
    return [b.fused_linear(name, x, apart[name], part) for name in apart for part in apart[name]]


def convolve(b: Builder, x: Value, taps: Floats) -> Value:
    state = Recurrence(taps.shape[1] - 1, 1, x.width)
    return b.record(Convolve((x,), like(x), np.ascontiguousarray(taps.T), carries=state))


def _unit_length(b: Builder, x: Value, size: int) -> Value:
    """Each head divided by sqrt(its sum of squares + 1e-6), written as an RMS norm."""
    weight = np.full(size, 1 / math.sqrt(size), np.float32)
    norm = Norm((x,), like(x), size, eps=1e-6 / size, centered=False, weight=weight, bias=None)
    return b.record(norm, "l2_norm")


def delta_net(b: Builder, c: Config, x: Value, output_gate: str = "silu") -> Value:
    """`output_gate` is "silu" or "sigmoid"."""
    n_taps, n_keys, n_heads, size = _sizes(c)
    widths = {"ssm_q": n_keys * size, "ssm_k": n_keys * size, "ssm_v": n_heads * size}
    apart = {"attn_qkv": widths, "attn_gate": {"attn_gate": n_heads * size}}
    *qkv, gate = projections(b, x, "attn_qkv_gate", apart)
    apart = {name: {name: n_heads} for name in ("ssm_beta", "ssm_alpha")}
    beta, alpha = projections(b, x, "ssm_beta_alpha", apart)

    def site(stage: str, heads: Value) -> Value:
        """GGUF reorders the value heads. A site numbers them as transformers and papers do."""
        head_dim = heads.width // n_heads
        if n_keys in (1, n_heads):
            return b.site(stage, heads, head_dim)
        stored = np.arange(n_heads).reshape(-1, n_keys).T.ravel()
        heads = b.site(stage, b.pick_heads(heads, stored, head_dim), head_dim)
        return b.pick_heads(heads, np.argsort(stored), head_dim)

    taps = b.array("ssm_conv1d", (sum(widths.values()), n_taps))
    own_taps = np.split(taps, [n_keys * size, 2 * n_keys * size])
    convolved = [convolve(b, *each) for each in zip(qkv, own_taps, strict=True)]
    q, k, v = map(b.silu, convolved)
    q = b.scale(b.site("query", _unit_length(b, q, size), size), 1 / math.sqrt(size))
    k = b.site("key", _unit_length(b, k, size), size)
    v, beta = site("value", v), site("beta", b.sigmoid(beta))
    rate, bias = b.vector("ssm_a", n_heads, ""), b.vector("ssm_dt", n_heads, "bias")
    decay = site("decay", b.record(Decay((alpha,), like(alpha), rate, bias)))

    row = b.join(b.join(q, k), b.join(v, b.join(beta, decay)))
    state = Recurrence(n_heads, size, size)
    read = b.record(DeltaRule((row,), flat(v.width), n_keys, size, carries=state))
    read = b.rms_norm("ssm_norm", read, c.rms_eps, size)
    is_silu = output_gate == "silu"
    heads = b.multiply(read, b.silu(gate)) if is_silu else b.gated(read, b.sigmoid(gate))
    for stage in ("scores", "pattern"):
        b.no_site(stage, _NO_PATTERN)
    return b.linear("ssm_out", site("heads", heads), c.hidden_size)
