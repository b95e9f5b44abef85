"""Whatever goes wrong with a device is a clear error, which leaves a context as it was."""

import gc
import os
import subprocess
import sys

import pytest
import tiny
from helpers import assert_same_bits

import ember
from ember.backends.opencl import device as device_module
from ember.backends.opencl import driver
from ember.backends.opencl.device import Device, open_device
from ember.backends.opencl.selftest import require_same_bits
from ember.plan.transforms.placement import offloaded as offloaded_plan

IDS = tiny.IDS


def ember_command(*arguments, **environment):
    command = [sys.executable, "-Pm", "ember", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture
def offloaded(model, device):
    return ember.load(model.path, n_gpu_layers=-1, device=device)


@pytest.fixture
def leave_room(device, monkeypatch):
    """Lets ember believe that the device has only so many more bytes."""
    opened = open_device(device)

    def limit(n_bytes):
        gc.collect()
        used = opened._capacity - opened.spare_bytes()
        monkeypatch.setattr(opened, "_capacity", used + n_bytes)

    return limit


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_gpu_layers": -2}, "at least -1"),
        ({"n_gpu_layers": 1.5}, "whole number"),
        ({"n_gpu_layers": True}, "whole number"),
        ({"n_gpu_layers": "many"}, 'or "auto"'),
        ({"device": "nvidia"}, "not n_gpu_layers"),
        ({"n_gpu_layers": 1, "device": " "}, "not empty"),
        ({"n_gpu_layers": 1, "device": 0.5}, "device, if it is no name"),
        ({"n_gpu_layers": 1, "backend": "reference"}, "runs on the CPU"),
        ({"n_gpu_layers": 1, "device": "abacus"}, "no OpenCL device 'abacus'. The devices are 0: "),
        ({"n_gpu_layers": 1, "device": 99}, "no OpenCL device 99"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_looked_for(options, message, device):
    with pytest.raises(ember.EmberError, match=message):
        ember.load("no such file.gguf", **options)


def test_a_cpu_device_is_used_only_when_it_is_named(model, device):
    if not all(map(driver.is_cpu, driver.all_devices())):
        assert not driver.is_cpu(driver.choose_device(None))
        return
    with pytest.raises(ember.EmberError, match="only when it is named"):
        ember.load(model.path, n_gpu_layers="auto")
    for maker in ("AMD", "intel"):
        with pytest.raises(ember.EmberError, match="no OpenCL device"):
            driver.choose_device(maker)
    assert driver.choose_device(device.upper()) == driver.choose_device(device)


def test_without_a_driver(model, tmp_path):
    nothing = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    done = ember_command("-m", model.path, "-p", "a", "-ngl", 1, **nothing)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no OpenCL driver" in done.stderr
    assert "none: no driver" in ember_command("info", **nothing).stdout


def test_without_pyopencl(model, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(ember.EmberError, match="`gpu` extra"):
        ember.load(model.path, n_gpu_layers=1)
    code, out, _ = cli("info", prefix=())
    assert code == 0
    assert "`gpu` extra" in out


@pytest.mark.parametrize(
    ("option", "difference"),
    [("-cl-denorms-are-zero", "a subnormal number"), ("-cl-fast-relaxed-math", "values differ")],
)
def test_a_device_with_other_bits_is_refused(model, device, option, difference):
    if "pocl" not in device:
        pytest.skip("a driver is free to ignore these options")
    arguments = "-m", model.path, "-p", "a", "-ngl", 1, "--device", device
    done = ember_command(*arguments, PYOPENCL_BUILD_OPTIONS=option)
    assert (done.returncode, done.stdout) == (1, "")
    assert "does not give the CPU's bits" in done.stderr
    assert difference in done.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "where"),
    [
        (
            "[i / 4], four)",
            "[i / 4], four * (ITEM_QUERIES == 1 ? 1.01f : 1))",
            "attention's output",
        ),
        ("pair.y * extent.n_units + i]", "pair.y * extent.n_units]", "attention's scores"),
        ("which == 1 ? w1 : w2", "w1", "matmul of 3 rows by 2"),
    ],
)
def test_the_self_test_finds_a_fault_in_a_rare_path(
    model, device, monkeypatch, right, wrong, where
):
    text, opened = device_module._text, Device(driver.choose_device(device))
    monkeypatch.setattr(device_module, "_text", lambda names: text(names).replace(right, wrong))
    with pytest.raises(ember.EmberError, match=where):
        require_same_bits(opened, offloaded_plan(model._parts.backend.plan, 1), "high")


def test_weights_that_do_not_fit(offloaded, device, leave_room):
    leave_room(100_000)
    with pytest.raises(ember.EmberError, match=r"not enough memory on .*n_gpu_layers"):
        ember.load(offloaded.path, n_gpu_layers=2, device=device)
    with pytest.raises(ember.EmberError, match=r"found no room .* one layer"):
        ember.load(offloaded.path, n_gpu_layers="auto", device=device)


def test_auto_takes_more_layers_as_there_is_more_room(tiny_file, device, leave_room):
    path, counts = tiny_file("gemma3", "f16"), []
    ember.load(path, n_gpu_layers=1, device=device)  # The self-test needs room too.
    for n_bytes in range(6_000_000, 7_000_000, 50_000):
        leave_room(n_bytes)
        try:
            model = ember.load(path, n_gpu_layers="auto", device=device)
        except ember.EmberError:
            counts.append(0)
            continue
        count = model._parts.backend.describe()["device"]["n_gpu_layers"]
        if count not in counts:
            assert len(model.context(700).decode(IDS * 10, logits="all")) == 700
        counts.append(count)
        model.close()
    assert counts == sorted(counts)
    assert len({*counts} - {0, 6}) > 1


def test_auto_allows_for_what_other_processes_use(tiny_file, device, monkeypatch):
    path, allocate = tiny_file("gemma3", "f16"), Device.allocate
    full = ember.load(path, n_gpu_layers="auto", device=device)._parts.backend.describe()["device"]

    def with_a_neighbour(self, n_bytes, what):
        if n_bytes > 5_900_000:
            raise driver.failure(self.name, "allocating", -4)
        return allocate(self, n_bytes, what)

    monkeypatch.setattr(Device, "allocate", with_a_neighbour)
    shared = ember.load(path, n_gpu_layers="auto", device=device)._parts.backend.describe()[
        "device"
    ]
    assert 0 < shared["n_gpu_layers"] < full["n_gpu_layers"] == 6


def test_a_cache_that_does_not_fit(model, offloaded, leave_room):
    context = offloaded.context()
    context.decode(IDS[:60])
    leave_room(100_000)
    with pytest.raises(ember.EmberError, match="a context of 700 tokens need"):
        offloaded.context(700)
    with pytest.raises(ember.EmberError, match="not enough memory on"):
        context.decode(IDS * 9)
    assert context.tokens == IDS[:60]
    assert_same_bits(context.decode(IDS[60:62]), model.run(IDS[:62]).logits)


def test_the_cache_uses_what_other_processes_leave(offloaded, device, monkeypatch):
    opened, allocate, page = open_device(device), Device.allocate, 2 * 2 * 64 * 32 * 4
    context = offloaded.context()
    context.decode(IDS[:1])
    gc.collect()
    floor = opened.spare_bytes() - 10 * page  # It has 4 pages, and one layer is copied at a time.

    def with_a_neighbour(self, n_bytes, what):
        if self.spare_bytes() - n_bytes < floor:
            raise driver.failure(self.name, "allocating", -5, allocating=True)
        return allocate(self, n_bytes, what)

    monkeypatch.setattr(Device, "allocate", with_a_neighbour)
    with pytest.raises(ember.EmberError, match="not enough memory"):
        for _ in range(20):
            context.decode(ember.Batch([5], sequences=[len(context.sequences)]))
    assert len(context.sequences) == 9  # 9 pages, and 8 of one of the two layers, are 13.


def test_a_context_that_overflowed_does_not_cripple_its_model(offloaded, leave_room):
    leave_room(2_000_000)
    context = offloaded.context()
    with pytest.raises(ember.EmberError, match="not enough memory"):
        for sequence in range(100):
            context.decode(ember.Batch([5], sequences=[sequence]))
    del context
    gc.collect()
    assert len(offloaded.run(IDS * 2, logits="all").logits) == 140


def test_a_cache_folder_that_cannot_be_used(model, device, tmp_path):
    (tmp_path / "file").touch()
    folders = {"XDG_CACHE_HOME": str(tmp_path / "file"), "POCL_CACHE_DIR": str(tmp_path)}
    done = ember_command("-m", model.path, "-p", "a", "-ngl", 1, "--device", device, **folders)
    assert done.returncode == 1
    assert "set XDG_CACHE_HOME" in done.stderr


def test_a_launch_that_the_driver_refuses_in_mid_pass(model, offloaded, monkeypatch):
    context, run = offloaded.context(), Device.run
    context.decode(IDS[:5])

    def with_a_bad_work_group(self, words):
        at = 0
        for _ in range(12):  # Past the first layer's write to the cache.
            at += 7 + words[at + 5] + words[at + 6]
        words[at + 1] += 1
        run(self, words)

    with monkeypatch.context() as patch:
        patch.setattr(Device, "run", with_a_bad_work_group)
        with pytest.raises(ember.EmberError, match=r"failed while starting a kernel.*INVALID_WORK"):
            context.decode([9, 9, 9])
    assert context.tokens == IDS[:5]
    assert_same_bits(context.decode(IDS[5:7]), model.run(IDS[:7]).logits)


_FORK = """
import gc, os, sys, ember
path, device = sys.argv[1:]
model = ember.load(path, n_gpu_layers=1, device=device)
context = model.context()
before = context.decode([5, 6])
if not os.fork():
    attempts = [lambda: context.decode([7]), lambda: model.run([7]), lambda: context.save("cache")]
    for attempt in [*attempts, lambda: ember.load(path, n_gpu_layers=1, device=device)]:
        try:
            attempt()
        except ember.EmberError as error:
            print(error)
    del model, context
    gc.collect()
    sys.exit(ember.load(path).run([5, 6]).logits.tobytes() != before.tobytes())
assert os.wait()[1] == 0
assert context.decode([7]).tobytes() == ember.load(path).run([5, 6, 7]).logits.tobytes()
"""


def test_a_forked_child(model, device, tmp_path):
    command = [sys.executable, "-Pc", _FORK, model.path, device]
    lines = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120).splitlines()
    assert ["do not survive a fork" in line for line in lines] == [True] * 4
