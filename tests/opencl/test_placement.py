"""What goes to a device, what comes back, and what ember says of it."""

import gc
import json

import pytest
import tiny
from helpers import Probe

import ember
from ember.backends.opencl.device import Device, open_device

IDS, WIDTH = tiny.IDS, tiny.CONFIGS["llama"]["hidden_size"]


@pytest.fixture
def offloaded(model, device):
    return ember.load(model.path, n_gpu_layers=99, device=device)


@pytest.fixture
def traffic(offloaded, monkeypatch):
    """Calls a job, and returns its native calls and the sizes in floats of what came back."""
    calls, sizes, run, read = [], [], Device.run, Device.read

    def counted_read(self, transfers):
        sizes.extend(each.host.size for each in transfers if each.host.size)
        read(self, transfers)

    monkeypatch.setattr(Device, "run", lambda self, words: calls.append(run(self, words)))
    monkeypatch.setattr(Device, "read", counted_read)

    def of(job):
        calls.clear(), sizes.clear()
        job()
        return len(calls), sorted(sizes)

    return of


def test_a_pass_is_one_call_and_only_what_is_read_comes_back(offloaded, traffic):
    run, logits = offloaded.run, tiny.VOCAB_SIZE
    assert traffic(lambda: run(IDS)) == (1, [logits])
    assert traffic(lambda: offloaded.context().decode(IDS, logits="none")) == (1, [])
    assert traffic(lambda: run(IDS, ["1:mid_layer"])) == (1, [logits, 70 * WIDTH])
    assert traffic(lambda: run(IDS, ["after_logits"])) == (1, [logits])
    assert traffic(lambda: run(IDS, experiment=Probe(["0:heads"]))) == (2, [logits, 70 * WIDTH])


def test_weights_stay_quantized_and_closing_frees_the_device(model, offloaded, device):
    opened = open_device(device)
    gc.collect()
    before = opened.spare_bytes()
    with ember.load(model.path, n_gpu_layers=-1, device=device) as again:
        stored = sum(tensor.data.size for tensor in again._parts.file.tensors.values())
        assert 0.95 * stored < before - opened.spare_bytes() < 1.05 * stored
        again.complete(IDS, 3)
    gc.collect()
    assert opened.spare_bytes() == before


def test_memory_is_still_counted_after_the_cycle_collector_frees_a_context(offloaded, device):
    cycle = [offloaded.context()]
    cycle.append(cycle)
    cycle[0].decode(IDS)
    gc.collect()
    before = open_device(device).spare_bytes()
    del cycle
    gc.collect()
    assert open_device(device).spare_bytes() == before  # The model keeps it for its next call.


def test_repeated_runs_take_no_more_memory(offloaded, device):
    def job():
        offloaded.run_batch([IDS[:9], IDS[:3]])
        context = offloaded.context()
        context.decode(IDS[:5])
        context.decode(ember.Batch([1], sequences=[context.fork()]))

    job()
    gc.collect()
    before = open_device(device).spare_bytes()
    for _ in range(5):
        job()
    assert open_device(device).spare_bytes() == before


def test_info_lists_the_devices_and_the_placement(cli, tiny_file, device):
    code, out, _ = cli("info", tiny_file("gemma4"), "-ngl", 2, "--device", device, prefix=())
    facts = {key: value.strip() for key, value in (x.split(":", 1) for x in out.splitlines())}
    assert code == 0
    assert any(facts["device"] in facts[key] for key in facts if key.startswith("OpenCL device"))
    assert facts["on the device"] == "layers 4 to 5, the output head"
    assert facts["on the CPU"] == "the embeddings and positions, layers 0 to 3"
    assert facts["on both"].startswith("the caches of 2 layer(s)")


@pytest.mark.parametrize(
    ("typed", "layers"), [("1", 1), ("99", 2), ("-1", 2), ("All", 2), ("auto", 2)]
)
def test_the_flag(cli, device, typed, layers, tmp_path):
    flags = "-p", "a b", "-n", 3, "-t", 0
    code, out, _ = cli(*flags, "-ngl", typed, "--device", device, "--write-run-manifest", "m.json")
    assert (code, out) == cli(*flags)[:2]
    runtime = json.loads((tmp_path / "m.json").read_text())["runtime"]
    assert runtime["device"]["n_gpu_layers"] == layers


def test_other_commands_take_the_flag(cli, model, device, traffic):
    assert cli("-p", "a", "-n", 1, "--write-run-manifest", "m.json")[0] == 0
    for command in (
        ["replay", "m.json"],
        ["compare", model.path, "-p", "a b"],
        ["check", model.path],
        ["bench-decode", "-m", model.path, "-n", 1, "-r", 1],
        ["score", "-m", model.path, "-p", "a b"],
    ):

        def job(command=command):
            assert cli(*command, "--gpu-layers", 1, "--device", device, prefix=())[0] == 0

        n_calls, sizes = traffic(job)
        assert n_calls and any(size % tiny.VOCAB_SIZE == 0 for size in sizes), command


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [(["-ngl", "some"], 2, "all or auto"), (["--device", "x"], 1, "needs --gpu-layers")],
)
def test_bad_flags(cli, flags, code, message):
    found, _, err = cli("-p", "a", *flags)
    assert found == code
    assert message in err
