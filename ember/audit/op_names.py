"""Names, kinds and costs of ops in a trace, in ember 0.1's vocabulary where it had a word."""

import numpy as np
from numpy.typing import NDArray

from ember.plan import ops
from ember.backends.lowering import Attend

_BY_WEIGHT = {
    "token_embd": "lm_head",
    "output": "lm_head",
    "output_norm": "final_norm",
    "attn_norm": "attn_rms_norm",
    "ffn_norm": "mlp_rms_norm",
    "attn_q": "q_proj",
    "attn_k": "k_proj",
    "attn_v": "v_proj",
    "attn_output": "o_proj",
    "ffn_gate": "gate_proj",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
}
_RESIDUAL_ADDS = {"after_attention": "attn_residual_add", "after_mlp": "mlp_residual_add"}
_FORMULAS = {"multiply": ("elemul", "Elemul"), "silu": ("silu", "Silu")}
_FLOPS_PER_VALUE = {"add": 1, "multiply": 1, "scale": 1, "silu": 4, "gelu": 8, "softcap": 3}


def name_and_kind(op: ops.Op, stage_of: dict[ops.Value, str]) -> tuple[str, str]:
    """`stage_of` gives the site of a value, which tells like ops apart."""
    name = _BY_WEIGHT.get(op.name, op.name)
    match op:
        case ops.Embed():
            return "embedding" if op.name == "token_embd" else op.name, "Embedding"
        case ops.Linear():
            name = f"{stage_of[op.out][0]}_proj" if op.name == "attn_qkv" else name
            return name, "MatMulQ8_0" if op.weight.type.name == "Q8_0" else "MatMul"
        case ops.Norm(centered=True):
            return name.replace("rms", "layer"), "Other"
        case ops.Norm():
            return name or "attn_v_norm", "RmsNorm"
        case ops.Angles():
            return "rope_angles", "RoPE"
        case ops.Rope():
            return f"rope_{stage_of[op.out][0]}", "RoPE"
        case ops.Store():
            return "kv_cache_store", "Other"
        case ops.CacheRead():
            return "attention_mix" if isinstance(
                op, ops.Mix
            ) else "attention_score", "AttentionScore"
        case ops.Elementwise(formula="add") if stage_of.get(op.inputs[1]) in _RESIDUAL_ADDS:
            return _RESIDUAL_ADDS[stage_of[op.inputs[1]]], "ResidualAdd"
        case ops.Elementwise():
            return _FORMULAS.get(op.formula, (op.formula, "Other"))
    return type(op).__name__.lower(), "Other"


def estimated_flops(op: ops.Op, positions: NDArray[np.int32]) -> int:
    """A multiply-add counts as two, and exp as one."""
    if isinstance(op, ops.CacheRead):
        n_keys = np.minimum(positions + 1, op.window) if op.window else positions + 1
        width = max(op.out.width, op.inputs[0].width)
        return (4 if isinstance(op, Attend) else 2) * width * int(n_keys.sum())
    per_value = 0
    match op:
        case ops.Linear():
            per_value = 2 * op.inputs[0].width
        case ops.Norm():
            per_value = 4
        case ops.Rope():
            per_value = 3
        case ops.Elementwise():
            per_value = _FLOPS_PER_VALUE[op.formula]
    return per_value * len(positions) * op.out.width if isinstance(op, ops.Compute) else 0
