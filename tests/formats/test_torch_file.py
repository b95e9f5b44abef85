"""Files that torch wrote, from frozen/regenerate_lenses.py, and damaged or hostile ones."""

import collections
import os
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
from lens_cases import FOLDER, values

from ember import EmberError
from ember.formats import pickled_data
from ember.formats.torch_file import TorchFile, TorchTensor
from ember.formats.torch_writer import write_torch

GRID = values(3, 4)
KINDS = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64"}
KINDS |= {"int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"}


def assert_holds(tensor, expected):
    np.testing.assert_array_equal(tensor.floats(), np.float32(expected), strict=True)
    assert tensor.floats().flags.c_contiguous


@pytest.mark.parametrize("name", ["tensors.pt", "protocol-4.pt"])
def test_what_torch_saved_is_read(name):
    saved = (file := TorchFile(FOLDER / name)).value
    assert {name: tensor.kind for name, tensor in saved["types"].items()} == KINDS
    for name, tensor in saved["types"].items():
        assert_holds(tensor, (4 * GRID + 5).astype(bool if name == "bool" else int))
    views = [GRID, GRID.T, GRID[1:, ::2], GRID[2, 1], [GRID[0], GRID[0]], GRID[:0]]
    for tensor, expected in zip(saved["views"], views, strict=True):
        assert_holds(tensor, expected)
    assert_holds(saved["transposed_bfloat16"], GRID.T)
    assert_holds(saved["parameter"], GRID)
    assert list(saved["state"]) == ["weight", "bias"]
    assert_holds(saved["state"]["bias"], GRID[:, 0])
    assert saved["plain"] == {7: None, -(2**40): (True, 1.5, "é"), "nested": {"list": [1, [2]]}}

    whole, transposed = saved["views"][:2]
    assert np.shares_memory(whole.floats(), np.frombuffer(file.file.data, np.uint8))
    assert np.shares_memory(whole.array, transposed.array)
    assert not whole.array.flags.writeable


def test_torch_may_leave_out_the_checksums():
    assert_holds(TorchFile(FOLDER / "no-checksums.pt").value, GRID)


def test_a_written_file_is_read_back_in_place(tmp_path):
    plain = {"name": "é", 3: [None, 1.5, -(2**40)]}
    write_torch(path := tmp_path / "a.pt", {"arrays": [GRID, GRID.T, GRID[0]], "plain": plain})
    saved = TorchFile(path).value
    assert saved["plain"] == plain
    for tensor, expected in zip(saved["arrays"], [GRID, GRID.T, GRID[0]], strict=True):
        assert_holds(tensor, expected)
        assert tensor.array.ctypes.data % 64 == 0


def literal(value):
    return pickle.dumps(value, 2)[2:-1]


def storage(kind=b"Float", key="0", count=12):
    fields = literal("storage"), b"ctorch\n%bStorage\n" % kind, *map(literal, (key, "cpu", count))
    return b"(%btQ" % b"".join(fields)


def tensor(shape=(3, 4), strides=(4, 1), offset=0, of=None):
    fields = b"".join(map(literal, (offset, shape, strides, False, {})))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(%b%btR" % (of or storage(), fields)


def archive(path, program, compression=zipfile.ZIP_STORED, **members):
    members = {"data.pkl": b"\x80\x02%b." % program, "data/0": GRID.tobytes()} | members
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, data in members.items():
            file.writestr(f"a/{name}", data)
    return path


def test_the_hostile_files_differ_from_a_good_one_only_in_their_fault(tmp_path):
    assert_holds(TorchFile(archive(tmp_path / "a.pt", tensor())).value, GRID)
    assert_holds(TorchFile(archive(tmp_path / "b.pt", tensor((1, 4), (2**63, 1)))).value, GRID[:1])


HOSTILE = {
    "a class": (literal(collections.Counter()), "names 'collections.Counter'"),
    "an instance": (b"(ibuiltins\nprint\n", "names 'builtins.print'"),
    "an instance of a known name": (b"(icollections\nOrderedDict\n", "the step INST"),
    "an extension": (b"\x82\x01", "the step EXT1"),
    "a new object": (b"ccollections\nOrderedDict\n)\x81", "the step NEWOBJ"),
    "a name of numbers": (b"K\x01K\x02\x93", "a name is not a text"),
    "a called number": (b"K\x01)R", "calls a int, which is no function"),
    "a called storage": (b"ctorch\nFloatStorage\n)R", "calls torch.FloatStorage"),
    "a called tensor": (tensor() + b")R", "which is no function"),
    "arguments": (b"ccollections\nOrderedDict\nK\x01R", "are no tuple"),
    "a filled OrderedDict": (b"ccollections\nOrderedDict\n]\x85R", "OrderedDict has arguments"),
    "a built tensor": (tensor() + b"}b", "needs a dict"),
    "a bare name": (b"ctorch\nFloatStorage\n", "a bare name"),
    "a bare storage": (storage(), "a bare storage"),
    "a memo bomb": (b"]q\x00" + b"h\x00\x86q\x00" * 60, "repeats values"),
    "a bomb as a key": (b"})q\x00" + b"h\x00\x86q\x00" * 60 + b"Ns", "a tuple as a key"),
    "a cycle": (b"]q\x00h\x00a", "hold themselves"),
    "deep nesting": (b")" + b"\x85" * 20_000, "nest more than 64 deep"),
    "an unknown memo": (b"j\xff\xff\xff\xff", "has not stored"),
    "an empty stack": (b"a", "more values than there are"),
    "no mark": (b"t", "looks for a mark"),
    "an odd dict": (b"}(Nu", "a key without a value"),
    "a long number": (literal(10**5000), "more than 64 bits"),
    "an endless text": (b"\x8d" + struct.pack("<Q", 2**62), "pickle is damaged"),
    "a huge shape": (tensor((2**31, 2**31), (0, 0)), "far larger than its storage"),
    "a huge empty shape": (tensor((0, 2**62, 2**62), (1, 1, 1)), "far larger than its storage"),
    "many axes": (tensor((1,) * 99, (1,) * 99), "more than 32 axes"),
    "too many rows": (tensor((4, 4)), "reaches outside its storage of 12"),
    "an offset": (tensor(offset=1), "reaches outside its storage"),
    "a scalar's offset": (tensor((), (), 12), "reaches outside its storage"),
    "a negative stride": (tensor(strides=(-4, 1), offset=8), "negative"),
    "a missing stride": (tensor(strides=(4,)), "not whole numbers that agree"),
    "a shape of floats": (tensor((3.0, 4)), "not whole numbers"),
    "no storage": (tensor(of=b"N"), "not made of a storage"),
    "a long storage": (tensor(of=storage(count=13)), "of 13 F32 has 48 bytes"),
    "a missing storage": (tensor(of=storage(key="../1")), "'data/../1' is missing"),
    "a complex storage": (tensor(of=storage(b"ComplexFloat")), "torch.ComplexFloatStorage"),
    "another reference": (b"NQ", "no storage"),
    "an empty Parameter": (b"ctorch._utils\n_rebuild_parameter\n)R", "not made of a tensor"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_pickle_is_refused_by_its_cause(case, tmp_path):
    program, cause = HOSTILE[case]
    with pytest.raises(EmberError, match=f"cannot read .*a.pt: .*{cause}"):
        TorchFile(archive(tmp_path / "a.pt", program))


def test_an_endless_pickle_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pickled_data, "_MOST_STEPS", 100)
    with pytest.raises(EmberError, match="more than 100 steps"):
        TorchFile(archive(tmp_path / "a.pt", b"N" * 200))


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_is_run(protocol, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    program = pickle.dumps({"J": Trap()}, protocol)
    with pytest.raises(EmberError, match=r"names 'posix\.mkdir', which ember does not run"):
        TorchFile(archive(tmp_path / "a.pt", b"", **{"data.pkl": program}))
    assert not (tmp_path / "sprung").exists()
    pickle.loads(program)
    assert (tmp_path / "sprung").exists()


def test_a_damaged_or_foreign_file_is_refused_by_its_cause(tmp_path):
    def holding(data):
        (path := tmp_path / f"{len(data)}.pt").write_bytes(data)
        return path

    good = (FOLDER / "tensors.pt").read_bytes()
    np.savez(tmp_path / "arrays.npz", GRID)
    causes = {
        FOLDER / "old.pt": "torch before 1.6",
        FOLDER / "module.pt": "names 'torch.nn.modules.linear.Linear'.* save a state_dict",
        FOLDER / "negated.pt": "negated view",
        archive(tmp_path / "z.pt", tensor(), zipfile.ZIP_DEFLATED): "compressed",
        archive(tmp_path / "b.pt", tensor(), byteorder=b"big"): "big-endian",
        holding(good[:-30]): "cut short",
        holding(good[:2000]): "cut short",
        holding(good.replace(GRID.tobytes(), GRID[::-1].tobytes())): "not have its checksum",
        holding(good.replace(b"data/11", b"data/10") + b" "): "two members have one name",
        holding(b"version https://git-lfs.github.com/spec/v1"): "Git LFS pointer",
        holding(b""): "empty",
        tmp_path / "arrays.npz": "has no data.pkl",
        tmp_path / "absent.pt": "No such file",
    }
    for path, cause in causes.items():
        with pytest.raises(EmberError, match=cause):
            TorchFile(path)


def read_all(value):
    if isinstance(value, TorchTensor):
        assert value.floats().shape == value.array.shape
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            read_all(each)


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other, size = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 8)
        changes = [bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1), b"\xff" * size]
        new = rng.choice([*changes, bytes(size), data[other : other + size]])
        data[at : at + (len(new) if rng.random() < 0.8 else rng.randrange(4))] = new
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("part", ["zip", "pickle"])
def test_a_fuzzed_file_is_read_or_refused(part, tmp_path):
    """The pickle is zipped after its damage, so that no checksum stands in the way.

    EMBER_FUZZ_CASES asks for more cases.
    """
    source, outcomes = FOLDER / "tensors.pt", collections.Counter()
    with zipfile.ZipFile(source) as file:
        members = {name.partition("/")[2]: file.read(name) for name in file.namelist()}
    for seed in range(int(os.environ.get("EMBER_FUZZ_CASES", 600))):
        rng, path = random.Random(seed), tmp_path / f"case-{seed}.pt"
        if part == "zip":
            path.write_bytes(damaged(source.read_bytes(), rng))
        else:
            archive(path, b"", **members | {"data.pkl": damaged(members["data.pkl"], rng)})
        try:
            read_all(TorchFile(path).value)
            outcomes["read"] += 1
        except EmberError:
            outcomes["refused"] += 1
        path.unlink()
    assert min(outcomes["read"], outcomes["refused"]) > 10
