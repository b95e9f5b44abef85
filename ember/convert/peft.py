"""Reads a PEFT folder for a GGUF model, with its names and rows changed as the model's were."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ember.convert.tensor_names import tensor_names
from ember.errors import EmberError
from ember.formats.lora.adapter import EMBEDDING, HEAD, Adapter, Update, ranked, stored_as
from ember.formats.lora.peft_config import CONFIG_NAME, WEIGHTS_NAME, PeftConfig
from ember.formats.sae.stored import StoredArrays, widened
from ember.formats.tensors import Tensor
from ember.plan.plan import Plan

_HALF = re.compile(r"(.*)\.lora_(?:[AB]\.weight|(embedding)_[AB])")
_WRAPPER = re.compile(r"^base_model\.model\.")
_OUTSIDE_THE_TEXT = re.compile(r"vision|visual|audio|connector|multi_modal_projector")

# By family, the matrices whose rows the converter moves: into RoPE's pairs, into the thirds
# q, k and v, or into another order of value heads. A family that is not listed here is refused.
_PAIRED = {"attn_q": "pairs", "attn_k": "pairs"}
_RECURRENT = dict.fromkeys(("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"), "value_heads")
_MOVED_ROWS: dict[str, dict[str, str]] = {
    **dict.fromkeys(("llama", "mistral3", "smollm3"), _PAIRED),
    "gptneox": {"attn_qkv": "thirds"},
    **{name: {} for name in ("gpt2", "qwen2", "qwen3", "olmo2", "phi3", "lfm2", "lfm2moe", "lfm3")},
    **{name: {} for name in ("gemma2", "gemma3", "gemma4", "qwen3moe", "olmoe", "gpt-oss")},
    **dict.fromkeys(("qwen35", "qwen35moe"), _RECURRENT),
}

# How far a row of a copy of the embedding may lie from the file's, as a share of its length.
_ROUNDING = {"F32": 0.01, "F16": 0.01, "BF16": 0.01, "Q8_0": 0.02}
_ROUNDING_OF_FEWER_BITS = 0.4
_ROWS_AT_ONCE = 1024


def read_peft_adapter(folder: Path, strength: float, plan: Plan) -> Adapter:
    config = PeftConfig(folder / CONFIG_NAME)
    if (pickled := folder / "adapter_model.bin").exists() and not (folder / WEIGHTS_NAME).exists():
        raise EmberError(
            f"{pickled} is a pickle, which ember does not open: save it as safetensors"
        )
    arrays = StoredArrays(folder / WEIGHTS_NAME)
    base, updates = _Base(plan, folder), dict[str, Update]()
    for module, down, up, is_for_table in _pairs(arrays):
        if _OUTSIDE_THE_TEXT.search(module) and not widened(up).any():
            continue  # Training on text alone leaves an encoder's matrices at zero.
        if "experts" in module.split("."):
            raise EmberError(f"{folder} adapts {module}, but ember adapts no expert's matrix")
        factor = config.factor(module, ranked(down, up, is_for_table, arrays.path))
        if (target := base.name_of(module)) in updates:
            raise arrays.error(f"it has two pairs of matrices for {target}")
        # This matrix reads the value heads: its columns move.
        if target.endswith(".ssm_out.weight"):
            down = _transposed(base.by_value_head(target, _transposed(down)))
        updates[target] = Update(down, base.arranged(target, up), strength * factor, is_for_table)
    for name in list(arrays):
        if name.endswith(".weight"):
            base.accept_copy(name, arrays)
    arrays.require_all_taken("plain LoRA, and ember applies nothing else")
    return Adapter(folder, strength, updates, arrays.files[0], config.sha256, config.base_name)


def _pairs(arrays: StoredArrays) -> Iterator[tuple[str, Tensor, Tensor, bool]]:
    """Each module's name and matrices, and whether it is a table.

    The matrices of GPT-2's Conv1D are stored as a Linear's are, though its own weight is not.
    """
    halves = filter(None, map(_HALF.fullmatch, list(arrays)))
    for stem, is_for_table in dict.fromkeys((half[1], bool(half[2])) for half in halves):
        form = ".lora_embedding_{}" if is_for_table else ".lora_{}.weight"
        down, up = (arrays.take(stem + form.format(half), None, None) for half in "AB")
        yield _WRAPPER.sub("", stem), _transposed(down) if is_for_table else down, up, is_for_table


def _transposed(matrix: Tensor) -> Tensor:
    values = matrix.data.view(f"u{matrix.type.block_bytes}").T.copy()
    return replace(matrix, shape=values.shape, data=values.view(np.uint8))


class _Base:
    """How the model's file names and orders what transformers has."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder, self._family = plan, folder, plan.info.architecture
        if self._family not in _MOVED_ROWS:
            raise EmberError(f"for {self._family}, ember reads an adapter only as a GGUF file")
        self._names = tensor_names(self._family, plan.info.n_layers)

    def _find(self, module: str) -> str | None:
        inner = re.sub(r"(language|text)_model\.", "", module).removeprefix("transformer.")
        if inner == "lm_head":  # gguf has no name for it in a family whose head is always tied.
            return HEAD
        # An adapter that was trained without the output head lacks the "model." before each name.
        name = self._names.get_name(inner) or self._names.get_name(f"model.{inner}")
        return name and f"{name}.weight"

    def name_of(self, module: str) -> str:
        if _OUTSIDE_THE_TEXT.search(module):
            raise EmberError(f"{self._folder} adapts {module}, but ember adapts no encoder")
        if (name := self._find(module)) is None:
            raise EmberError(
                f"{self._folder} is for another base model: this {self._family} of "
                f"{self._plan.info.n_layers} layers has no {module}"
            )
        return name

    def arranged(self, target: str, up: Tensor) -> Tensor:
        move = _MOVED_ROWS[self._family].get(target.split(".")[-2])
        if move is None:
            return up
        if move == "value_heads":
            return self.by_value_head(target, up)
        rows, head_dim = np.arange(up.shape[0]), self._plan.caches[0].head_dim
        if move == "pairs" and len(rows) % head_dim == 0:
            return replace(up, data=up.data[rows.reshape(-1, 2, head_dim // 2).mT.ravel()])
        if move == "thirds" and len(rows) % (3 * head_dim) == 0:
            return replace(up, data=up.data[rows.reshape(-1, 3, head_dim).swapaxes(0, 1).ravel()])
        return up  # Any wrong number of rows is refused with the other shapes.

    def by_value_head(self, target: str, matrix: Tensor) -> Tensor:
        """The last rows go from [key head, its value heads] to the transpose of that."""
        assert self._plan.file is not None
        keys = self._plan.file.metadata.under(f"{self._family}.ssm")
        n_keys, n_heads = keys.integer("group_count"), keys.integer("time_step_rank")
        is_a_number = target.endswith(("ssm_beta.weight", "ssm_alpha.weight"))
        size, rows = 1 if is_a_number else keys.integer("state_size"), np.arange(matrix.shape[0])
        if len(values := rows[-n_heads * size :]) == n_heads * size:
            values[:] = values.reshape(n_keys, -1, size).swapaxes(0, 1).flatten()
        return replace(matrix, data=matrix.data[rows])

    def accept_copy(self, name: str, arrays: StoredArrays) -> None:
        """Accept a saved copy of the embedding or head, if it is this model's own.

        PEFT saves the whole of either when it adapts it, and would load that copy in the model's
        place.
        """
        target = self._find(re.sub(r"(\.base_layer)?\.weight$", "", _WRAPPER.sub("", name)))
        assert self._plan.file is not None
        own = stored_as(target, self._plan.file.tensors) if target in (EMBEDDING, HEAD) else None
        if own is not None and not _is_rounding_of(own, arrays.take(name, None, None)):
            raise arrays.error(
                f"tensor {name!r} is not this model's {own.name}: the adapter is for another base "
                "model, or has embeddings of its own, which ember does not apply"
            )


def _is_rounding_of(own: Tensor, copy: Tensor) -> bool:
    """Whether the model's matrix `own` could be `copy`, rounded to its type."""
    if own.shape != copy.shape:
        return False
    limit = _ROUNDING.get(own.type.name, _ROUNDING_OF_FEWER_BITS)
    for first in range(0, own.shape[0], _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        exact = widened(copy, rows)
        sizes = np.linalg.norm(exact, axis=1)
        gaps = np.linalg.norm(own.dequantize(rows) - exact, axis=1)
        if not (gaps <= limit * np.maximum(sizes, sizes.mean())).all():
            return False
    return True
