"""Finds Inkling-2-Mini's tensors, by their publisher's names or by those of transformers' model."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.convert.checkpoint import StoredTensor
from ember.convert.inkling import Inkling2Loop
from ember.convert.inkling_experts import Published, experts_of
from ember.convert.row_blocks import RowBlocks
from ember.errors import EmberError
from ember.formats.tensors import widen

_PREFIX = re.compile(r"^model\.((llm|language_model)\.)?")
_NOT_FOR_TEXT = re.compile(r"visual\.|vision_tower\.|mtp\.|markov_head|nextn_predict")
_CONTROLS = {"q": "attn", "k": "k", "v": "v", "ffn": "mlp"}

# By GGUF name: the publisher's name, and that in transformers' model.
_OUTSIDE = {
    "token_embd": ("embed.weight", "embed_tokens.weight"),
    "token_embd_norm": ("embed_norm.weight", "embed_tokens.embed_norm.weight"),
    "output_res_query": ("attn_res.output_query", "final_input.query"),
    "output_norm": ("norm.weight",),
    "output": ("unembed.weight", "lm_head.weight"),
}
_IN_ATTENTION = {
    "attn_q": ("wq_du.weight", "q_proj.linear.weight"),
    "attn_k": ("wk_dv.weight", "k_proj.linear.weight"),
    "attn_v": ("wv_dv.weight", "v_proj.linear.weight"),
    "attn_output": ("wo_ud.weight", "o_proj.linear.weight"),
    "attn_gate": ("gate_attn.weight", "o_proj.gate_proj.weight"),
    "attn_sink_proj": ("attn_sink_proj.weight", "sink_proj.weight"),
    "attn_q_clip": ("q_l2_clip.scale", "q_proj.norm.scale"),
    "attn_rel": ("wr_du.weight", "relative_position_bias.linear.weight"),
    "attn_rel_clip": ("rel_l2_clip.scale", "relative_position_bias.norm.scale"),
    "attn_rel_bias": ("rel_logits_proj.proj", "relative_position_bias.proj"),
}
_IN_A_LAYER = {
    "attn_post_conv": ("attn_sconv.weight", "post_attention_convolution.conv1d.weight"),
    "ffn_norm": ("mlp_norm.weight", "post_attention_layernorm.weight"),
    "ffn_gate_inp": ("mlp.gate.weight",),
    "exp_probs_b.bias": ("mlp.gate.bias", "mlp.gate.e_score_correction_bias"),
    "ffn_post_conv": ("mlp_sconv.weight", "post_mlp_convolution.conv1d.weight"),
}
_BESIDE_EXPERTS = "scale", "amax", "outer_scale_denominator"

Names = dict[str, tuple[str, ...]]


def _names_in(family: Inkling2Loop, layer: int, sliding: bool) -> Names:
    attention, names = dict(_IN_ATTENTION), dict[str, tuple[str, ...]](_IN_A_LAYER)
    if sliding:
        names["attn_norm"] = "attn_norm.weight", "input_layernorm.weight"
    for x in "" if sliding else "qkv":
        names[f"attn_{x}_inp_norm"] = f"{x}_input_norm.weight", f"{x}_input_layernorm.weight"
    for x in "kv":
        first, second = f"{x}_sconv.", f"{x}_proj.sconv."
        if sliding:
            attention[f"attn_{x}_conv"] = f"{first}weight", f"{second}conv1d.weight"
        else:
            attention[f"attn_{x}_conv"] = f"{first}static_w", f"{second}static_weight"
            attention[f"attn_{x}_conv_proj"] = f"{first}weight_proj", f"{second}weight_proj.weight"
    names |= {name: (f"attn.{a}", f"self_attn.{b}") for name, (a, b) in attention.items()}
    parts = {"down": "down", "gain": "message_gate", "forget": "forget_gate"}
    for (x, control), part in product(_CONTROLS.items(), parts if layer in family.loop else ()):
        names[f"loop_{x}_ctrl_{part}"] = (
            f"controllers.{control}.{part}_weight",
            f"{x.replace('ffn', 'mlp')}_message_gate.{parts[part]}_proj.weight",
        )
    own = f"layers.{layer}."
    names = {name: tuple(own + each for each in sources) for name, sources in names.items()}
    names["ffn_res_query"] = f"attn_res.mlp_queries.{layer}", f"{own}mlp_input.query"
    if layer:
        query = f"attn_res.attn_queries.{layer - 1}", f"{own}attention_input.query"
        names["attn_res_query"] = query
    return {f"blk.{layer}.{name}": sources for name, sources in names.items()}


def _with_values(tensor: StoredTensor, values: NDArray[Any]) -> StoredTensor:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return replace(tensor, shape=values.shape, data=data)


def _arranged(name: str, tensor: StoredTensor, n_token_rows: int) -> StoredTensor:
    values = tensor.array()
    if name.endswith("_conv") and values.ndim == 3 and values.shape[1] == 1:
        return _with_values(tensor, values[:, 0])
    if values.ndim not in (1, 2):
        raise EmberError(f"tensor {tensor.name!r} has the shape {tensor.shape}, of no matrix")
    if ".static_w" in tensor.name:  # It is stored as [taps, width], the newest tap first.
        return _with_values(tensor, values[::-1].T)
    if name.endswith("attn_rel_bias"):
        return _with_values(tensor, values.T)
    if name == "output" and values.ndim == 2 and len(values) < n_token_rows:
        return _with_values(tensor, np.pad(values, ((0, n_token_rows - len(values)), (0, 0))))
    return tensor


class _Untaken(dict[str, StoredTensor]):
    """The tensors that have not been taken yet."""

    def take(self, *names: str) -> StoredTensor:
        if not (found := [name for name in names if name in self]):
            raise EmberError(f"the checkpoint has no tensor {' or '.join(map(repr, names))}")
        return self.pop(found[0])


def _message_queries(family: Inkling2Loop, stored: _Untaken) -> Iterator[StoredTensor]:
    """For each layer of the loop, the message queries of q, k, v and the MLP."""

    def shaped(name: str, *shape: int) -> NDArray[np.float32]:
        tensor, shape = stored.take(name), (*shape, family.size("hidden_size"))
        tensor.require_shape(shape)
        return widen(tensor.array()).reshape(len(family.loop), -1, shape[-1])

    if (name := "message_input.query") in stored:
        queries = shaped(name, len(family.loop), 4)
    else:
        names = (f"middle_cycle_cross_pass_{kind}queries" for kind in ("", "kv_"))
        outer, inner = (shaped(each, 2 * len(family.loop)) for each in names)
        queries = np.hstack([outer[:, :1], inner, outer[:, 1:]])
    return (StoredTensor(name, "F32", each.shape, each.ravel().view(np.uint8)) for each in queries)


def _experts(
    family: Inkling2Loop, stored: _Untaken, layer: int, keeps_nvfp4: bool
) -> dict[str, StoredTensor | RowBlocks]:
    def take(published: str, other: str) -> Published:
        own = f"layers.{layer}.mlp.experts."
        beside = (stored.pop(f"{own}{published}_{each}", None) for each in _BESIDE_EXPERTS)
        return Published(stored.take(own + published, own + other), *beside)

    both, down = take("w13_weight", "gate_up_proj"), take("w2_weight", "down_proj")
    width, size = family.size("hidden_size"), family.expert_size
    rows = np.arange(2 * size)
    if both.weights.name.endswith("w13_weight"):  # Rows of the gate and of up alternate.
        rows = rows.reshape(-1, 2).T.ravel()
    parts = {"gate_up": rows}
    if keeps_nvfp4 and (both.amax or down.amax):
        # llama.cpp would run this family without NVFP4's scales. It refuses gate and up apart.
        parts = {"gate": rows[:size], "up": rows[size:]}
    stacks = {part: (both, (2 * size, width), own) for part, own in parts.items()}
    stacks["down"] = down, (width, size), np.arange(width)
    return {
        f"blk.{layer}.ffn_{part}_exps.{suffix}": tensor
        for part, (source, shape, own) in stacks.items()
        for suffix, tensor in experts_of(
            source, (family.n_experts, *shape), own, keeps_nvfp4
        ).items()
    }


def inkling_tensors(
    family: Inkling2Loop, tensors: list[StoredTensor], keeps_nvfp4: bool
) -> dict[str, StoredTensor | RowBlocks]:
    """The tensors by GGUF name. Every tensor of the text model must be there, and no other."""
    for_text = [each for each in tensors if not _NOT_FOR_TEXT.search(each.name)]
    stored = _Untaken({_PREFIX.sub("", each.name): each for each in for_text})
    if len(stored) < len(for_text):
        twice = next(each for each in for_text if stored[_PREFIX.sub("", each.name)] is not each)
        raise EmberError(f"the checkpoint has the tensor {twice.name!r} twice")
    names: Names = dict(_OUTSIDE)
    for layer, sliding in enumerate(family.sliding):
        names |= _names_in(family, layer, sliding)
    plain = {name: stored.take(*sources) for name, sources in names.items()}
    n_token_rows = len(np.atleast_1d(plain["token_embd"].array()))
    if not family.size("unpadded_vocab_size") <= min(n_token_rows, *plain["output"].shape[:1]):
        raise EmberError("config.json's unpadded_vocab_size is more than the embeddings' rows")
    found: dict[str, StoredTensor | RowBlocks] = {
        name if name.endswith(".bias") else f"{name}.weight": _arranged(name, each, n_token_rows)
        for name, each in plain.items()
    }
    for layer, queries in zip(family.loop, _message_queries(family, stored), strict=True):
        found[f"blk.{layer}.loop_msg_query.weight"] = queries
    for layer in range(len(family.sliding)):
        found |= _experts(family, stored, layer, keeps_nvfp4)
    for tensor in stored.values():
        raise EmberError(f"tensor {tensor.name!r} has no place in a {family.architecture} model")
    return found
