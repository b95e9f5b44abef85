import struct

import gguf
import numpy as np
import pytest
import tiny
from helpers import assert_same_bits, rewrite

import ember
from ember.formats.gguf_reader import open_gguf
from ember.formats.tensors import TENSOR_TYPES


def test_the_type_table_is_that_of_the_gguf_package():
    for kind in TENSOR_TYPES.values():
        theirs = gguf.GGMLQuantizationType[kind.name]
        assert (kind.id, kind.block_values, kind.block_bytes) == (
            theirs,
            *gguf.GGML_QUANT_SIZES[theirs],
        )


def test_reads_what_the_gguf_package_reads(tiny_file):
    ours, theirs = open_gguf(tiny_file("gemma4")), gguf.GGUFReader(tiny_file("gemma4"))
    keys = {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert dict(ours.metadata) == keys
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert ours.tensors[tensor.name].shape == tuple(tensor.shape[::-1])
        assert ours.tensors[tensor.name].data.tobytes() == tensor.data.tobytes()


def test_every_value_type_and_another_alignment(tmp_path):
    writer, expected = gguf.GGUFWriter(tmp_path / "m.gguf", "test"), {}
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
        limits = np.iinfo(name)
        expected[name] = limits.min or limits.max
    for name, value in (
        expected := expected | {"float32": 0.5, "float64": 0.1, "bool": True}
    ).items():
        getattr(writer, f"add_{name}")(name, value)
    writer.add_custom_alignment(256)
    writer.add_tensor("t", np.arange(3, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    file = open_gguf(tmp_path / "m.gguf")
    assert {name: file.metadata[name] for name in expected} == expected
    assert file.tensors["t"].vector().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "it is empty"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"GGUF", "truncated"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims 1152921504606846976 tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**63), "bytes in a name"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "unknown value type 9"),
        (b"GGUF" + struct.pack("<IQQQcIIQQ", 3, 0, 1, 1, b"k", 9, 8, 2, 2**64 - 1), "truncated"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "general.architecture is missing"),
    ],
)
def test_files_that_are_not_models(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("rank", 5, "5 dimensions"),
        ("columns", 0, "cannot have shape"),
        ("columns", 33, "cannot have shape"),
        ("rows", 2**31, "truncated"),
        ("type", 35, "unsupported type TQ2_0"),
        ("type", 999, "unsupported type 999"),
        ("offset", 0, "overlap"),
        ("offset", 1, "not aligned"),
        ("offset", 2**31, "truncated"),
    ],
)
def test_bad_tensor_records(tiny_file, tmp_path, field, value, cause):
    data, name = bytearray(tiny_file().read_bytes()), b"blk.1.ffn_up.weight"
    at = {"rank": 0, "columns": 4, "rows": 12, "type": 20, "offset": 24}[field]
    struct.pack_into("<I", data, data.index(name) + len(name) + at, value)
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(tmp_path / "m.gguf")


def test_a_file_cut_anywhere_is_called_truncated(tiny_file, tmp_path):
    data = tiny_file().read_bytes()
    for size in np.geomspace(4, len(data) - 33, 150, dtype=int):
        (tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(ember.EmberError, match="truncated"):
            ember.load(tmp_path / f"{size}.gguf")


@pytest.fixture(params=[False, True], ids=["tensors-first", "keys-first"])
def parts(request, tiny_file, tmp_path):
    rewrite(tiny_file(), tmp_path / "m.gguf", split_max_tensors=7, small_first_shard=request.param)
    return sorted(tmp_path.glob("m-*.gguf"))


def test_a_split_file_opens_from_its_first_part(parts, model):
    assert len(parts) >= 3
    assert_same_bits(ember.load(parts[0]).run(tiny.IDS).logits, model.run(tiny.IDS).logits)


def test_broken_splits(parts):
    with pytest.raises(ember.EmberError, match="is part 2 of a split file"):
        ember.load(parts[1])
    parts[2].replace(parts[1])
    with pytest.raises(ember.EmberError, match="is not part 2"):
        ember.load(parts[0])
    parts[1].unlink()
    with pytest.raises(ember.EmberError, match=f"cannot read .*{parts[1].name}"):
        ember.load(parts[0])
    with pytest.raises(ember.EmberError, match="name must end in -00001-of-"):
        ember.load(parts[0].rename(parts[0].with_name("renamed.gguf")))
