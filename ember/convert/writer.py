"""Writes a checkpoint as GGUF, one tensor at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from tqdm import tqdm

from ember.convert.checkpoint import Checkpoint, StoredTensor
from ember.convert.experts import expert_tensors, is_expert
from ember.convert.families import family_of
from ember.convert.family import Family
from ember.convert.inkling import Inkling2Loop
from ember.convert.inkling_tensors import inkling_tensors
from ember.convert.row_blocks import RowBlocks
from ember.convert.tensor_names import tensor_names
from ember.convert.vocabulary import write_vocabulary
from ember.errors import EmberError
from ember.formats.gguf_writer import write_gguf
from ember.formats.tensors import widen

_TYPES = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_HALVES = {"float16": Type.F16, "uint16": Type.BF16}
# A checkpoint gives these taps a middle axis of 1.
_TAPS = "conv1d.weight", "shortconv.conv.weight"
_INKLINGS_F32 = "conv", "clip", "query", "rel_bias", "ctrl_down", "ctrl_gain", "ctrl_forget"
_KEPT_AS_F32 = (
    *("position_embd.weight", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", *_TAPS),
    *(f"_{end}.weight" for end in _INKLINGS_F32),
)
_VALUES_AT_ONCE = 1 << 22
# Phi-3 and Phi-4-mini still name the code with which they were first published.
_NOW_IN_TRANSFORMERS = "modeling_phi3.Phi3ForCausalLM"

_Source = StoredTensor | RowBlocks


def convert(checkpoint: Checkpoint, output: Path, type_name: str) -> None:
    """Write the model without any extras. `output` appears whole or not at all."""
    family, type_name = family_of(checkpoint.config), checkpoint.resolve(type_name)
    tensors, _ = _by_gguf_name(checkpoint, family, type_name == "auto")
    vocab_size = tensors["token_embd.weight"].shape[0]

    writer = gguf.GGUFWriter(None, family.architecture)
    writer.add_name(checkpoint.name)
    write_keys(writer, family, type_name, vocab_size)
    n_tokens = family.keys.get("vocab_size_unpadded", vocab_size)
    assert isinstance(n_tokens, int)
    write_vocabulary(writer, checkpoint.folder, family.config, n_tokens)
    write_tensors(writer, checkpoint, family, tensors, output, type_name)


def refuse_extras(checkpoint: Checkpoint) -> None:
    """Refuse an adapter, custom code or spare tensors: each makes a model unlike config.json's."""
    folder, auto_map = checkpoint.folder, checkpoint.config.get("auto_map")
    without = "`ember convert --ignore-extras`"
    if (folder / "adapter_config.json").exists():
        raise EmberError(
            f"{folder} holds both a model and an adapter. Write the model alone with `ember "
            f"convert {folder} --ignore-extras -o base.gguf`, and load base.gguf. To add the "
            f"adapter to it, use with_adapter({str(folder)!r}) or --lora {folder}"
        )
    code = auto_map.get("AutoModelForCausalLM") if isinstance(auto_map, dict) else None
    if code and not str(code).endswith(_NOW_IN_TRANSFORMERS):
        raise EmberError(
            f"config.json's auto_map names the code {code!r:.200}, which ember cannot run. "
            f"{without} writes the model that transformers loads without trust_remote_code"
        )
    _, unused = _by_gguf_name(checkpoint, family_of(checkpoint.config))
    for tensor in unused:
        if tensor.data.any():
            raise EmberError(
                f"config.json's model has no place for the stored tensor {tensor.name!r}. "
                f"{without} leaves it out, as transformers does. To keep it, change config.json's "
                "attention_bias, mlp_bias or attention_k_eq_v"
            )


def write_keys(
    writer: gguf.GGUFWriter, family: Family, type_name: str, vocab_size: int = 0
) -> None:
    if type_name != "auto":  # GGUF has no name for a mixture of float types.
        writer.add_file_type(_TYPES[type_name][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if vocab_size:
        writer.add_vocab_size(vocab_size)
    kinds = gguf.GGUFValueType
    for key, value in family.keys.items():
        key = f"{family.architecture}.{key}"
        if isinstance(value, np.ndarray):  # An array holds numbers that need 64 bits.
            writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
        else:
            kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
            writer.add_key_value(key, value, kind)


def write_tensors(
    writer: gguf.GGUFWriter,
    checkpoint: Checkpoint,
    family: Family,
    tensors: Mapping[str, _Source],
    output: Path,
    type_name: str,
) -> None:
    sources = {name: _in_blocks(name, tensor, family) for name, tensor in tensors.items()}
    types = {name: _type_for(name, source, type_name) for name, source in sources.items()}
    for name, source in sources.items():
        byte_shape = gguf.quant_shape_to_byte_shape(source.shape, types[name])
        writer.add_tensor_info(
            name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), types[name]
        )

    def in_turn(names: Iterable[str]) -> Iterator[Iterable[NDArray[Any]]]:
        for name in names:
            yield _encoded(name, sources[name], family, types[name])
        for file in checkpoint.files:  # A training run may have saved over them meanwhile.
            file.require_unchanged()

    with tqdm(tensors, f"writing {output.name}", unit="tensor", mininterval=0.5) as names:
        write_gguf(output, writer, in_turn(names), replaces_gguf=True)


def _by_gguf_name(
    checkpoint: Checkpoint, family: Family, as_published: bool = True
) -> tuple[dict[str, _Source], list[StoredTensor]]:
    """The model's tensors, and those that its config.json switches off."""
    stored, n_layers = checkpoint.tensors(), family.keys["block_count"]
    if not isinstance(n_layers, int) or n_layers > len(stored):
        raise EmberError(f"{checkpoint.folder} has too few tensors for {n_layers} layers")
    if isinstance(family, Inkling2Loop):
        return {**inkling_tensors(family, stored, as_published)}, []
    names = tensor_names(family.architecture, n_layers)
    tensors = {
        name: StoredTensor(name, "F32", values.shape, values.view(np.uint8))
        for name, values in family.extra_tensors.items()
    }
    for tensor in stored:
        source = family.source_name(tensor.name)
        if source is not None and not (is_expert(family, tensor.name) or family.assembles(source)):
            name = names.get_name(source, try_suffixes=(".weight", ".bias", ".scale"))
            if name is None or len(tensor.shape) not in ((3,) if name.endswith(_TAPS) else (1, 2)):
                raise EmberError(
                    f"tensor {tensor.name!r} has no place in a {family.architecture} model"
                )
            if name in tensors:
                raise EmberError(
                    f"{checkpoint.folder} has two tensors for {name}: "
                    f"{tensors[name].name!r} and {tensor.name!r}"
                )
            tensors[name] = tensor
    unused = [tensors.pop(name) for name in list(tensors) if not family.has_weight(name)]
    only_the_head = "token_embd.weight" not in tensors and "output.weight" in tensors
    if only_the_head and family.config["tie_word_embeddings"]:
        tensors["token_embd.weight"] = tensors.pop("output.weight")
    every: dict[str, _Source] = {**tensors, **expert_tensors(family, stored)}
    every |= _assembled(family, stored)
    mixed = family.expert_layers
    in_each = (f"blk.{i}.{'ffn_gate_inp' if i in mixed else 'ffn_down'}" for i in range(n_layers))
    for name in ["token_embd", family.last_norm, *in_each, *family.required_weights()]:
        if (name := name if name.endswith(".bias") else f"{name}.weight") not in every:
            raise EmberError(f"{checkpoint.folder} has no tensor for {name}")
    return every, unused


def _assembled(family: Family, stored: list[StoredTensor]) -> dict[str, RowBlocks]:
    """The tensors that the family makes of parts of stored ones. This may add to its `keys`."""
    arrays = {
        source: tensor.data.view("<i8") if tensor.dtype == "I64" else tensor.array()
        for tensor in stored
        if (source := family.source_name(tensor.name)) and family.assembles(source)
    }
    return {
        name: RowBlocks.of_views(name, (sum(map(len, parts)), *parts[0].shape[1:]), parts)
        for name, parts in family.assemble(arrays).items()
    }


def _in_blocks(name: str, tensor: _Source, family: Family) -> RowBlocks:
    """A stored tensor is one block. Arranging it may copy it, so that copy is not kept."""
    if isinstance(tensor, RowBlocks):
        return tensor
    stored = tensor.array()
    shape, dtypes = family.arrange(name, stored).shape, {stored.dtype.name}
    return RowBlocks(tensor.name, shape, dtypes, lambda: [family.arrange(name, stored)])


def _type_for(name: str, tensor: RowBlocks, type_name: str) -> Type:
    """The type to store a tensor in, as llama.cpp's converter chooses and its runtime expects."""
    if tensor.packed_as:
        return tensor.packed_as
    is_matrix = len(tensor.shape) == (3 if "_exps." in name else 2)
    if not is_matrix or name.endswith(_KEPT_AS_F32):
        return Type.F32
    if type_name == "auto":
        published = {_HALVES.get(dtype, Type.F32) for dtype in tensor.dtypes}
        return published.pop() if len(published) == 1 else Type.F32
    return Type.F16 if type_name == "q8_0" and tensor.shape[-1] % 32 else _TYPES[type_name][0]


def _encoded(name: str, tensor: RowBlocks, family: Family, kind: Type) -> Iterator[NDArray[Any]]:
    """The bytes of each of the tensor's blocks, in the type `kind`."""
    if tensor.packed_as:
        yield from tensor.blocks()
        return
    for block in tensor.blocks():
        rows = block.reshape(-1, block.shape[-1])
        encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
        step = max(1, _VALUES_AT_ONCE // rows.shape[1])
        for start in range(0, len(rows), step):
            values = family.adjust(name, widen(rows[start : start + step]))
            if kind == Type.F16 and np.abs(values).max() >= 65520:
                raise EmberError(
                    f"tensor {tensor.name!r} has values too large for f16: use bf16 or f32"
                )
            with np.errstate(all="ignore"):
                encoded[start : start + step] = gguf.quants.quantize(values, kind).view(np.uint8)
        yield encoded
