"""`ember check --speed`. Nothing here depends on how long anything takes."""

import itertools
import re

import numpy as np
import pytest
from helpers import LEVELS
from kernel_bench import against_a_guard_page

import ember
from ember.audit import speed
from ember.backends.capacity import cpu_name
from ember.backends.cpu import kernels as cpu
from ember.backends.cpu.program import NativePass


@pytest.mark.parametrize("precision", ["high", "fast"])
def test_it_prints_each_job_against_its_limit(cli, model, monkeypatch, precision):
    monkeypatch.setattr(speed, "_LIMIT_SECONDS", 0)
    flags = "--speed", "--threads", 3, "--precision", precision
    code, out, _ = cli("check", model.path, *flags, prefix=())
    _, machine, decode, *prefills, two, three = out.splitlines()
    assert (code, len(prefills)) == (0, 2)
    assert machine.endswith("; 3 thread(s)")
    assert re.fullmatch(r"decode +[\d.]+ tokens/s +\d+% of read bandwidth \(.* G bytes/s\)", decode)
    assert all(re.match(r"prefill \d+ .* of the \w+ multiply-add peak", line) for line in prefills)
    for count, line in ((2, two), (3, three)):
        ratios = r"prefill [\d.]+, decode [\d.]+, sweep [\d.]+"
        assert re.fullmatch(rf" +{count} threads against one: {ratios}", line)


@pytest.mark.cpu_only
def test_scaling_is_the_time_on_one_thread_over_that_on_more(tiny_file, monkeypatch):
    """By this clock, a pass takes a second for each thread that it does not have."""
    clock, run = [0], NativePass.run

    def timed(self, first, last):
        clock[0] += 8 - self._arguments.threads
        run(self, first, last)

    monkeypatch.setattr(NativePass, "run", timed)
    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[0])
    found = speed.measure_scaling(ember.load(tiny_file(), 6))
    jobs = "prefill", "decode", "sweep"
    assert found == {n: dict.fromkeys(jobs, pytest.approx(7 / (8 - n))) for n in (1, 2, 4, 6)}


@pytest.mark.parametrize(("kind", "peak"), [("q8_0", "integer"), ("f32", "float")])
def test_the_shares_follow_from_the_files_matrices(tiny_file, monkeypatch, kind, peak):
    """Every job takes a second by this clock. Of the last layer, only keys and values are needed
    for every token."""
    model = ember.load(tiny_file("llama", kind))
    monkeypatch.setattr(speed.time, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(speed.CpuLimits, "bytes_a_second", lambda _: 1e9)
    monkeypatch.setattr(
        speed.CpuLimits, "products_a_second", lambda _, whole: 2e10 if whole else 1e10
    )
    tensors = {n: t for n, t in model._parts.file.tensors.items() if len(t.shape) == 2}
    if "output.weight" in tensors:
        del tensors["token_embd.weight"]
    last = model.info.n_layers - 1
    once = re.compile(rf"output|token_embd|blk\.{last}\.(?!attn_[kv])")
    products = sum(np.prod(t.shape) * (1 if once.match(n) else 16) for n, t in tensors.items())
    decode, prefill, _ = speed.measure_speeds(model)
    assert (decode.tokens_a_second, prefill.tokens_a_second) == (8, 16)
    assert decode.share == 8 * sum(t.data.size for t in tensors.values()) / 1e9
    assert prefill.share == products / {"integer": 2e10, "float": 1e10}[peak]
    assert prefill.limit_name == f"the {peak} multiply-add peak"


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("size", [1, 511, 512, 1024, 1535, 100_001])
def test_reading_stays_inside_its_memory(level, size):
    data = against_a_guard_page(np.ones(size, np.uint8))
    assert 0 <= size - cpu.load_kernels(level).read_memory(data.ctypes.data, size) < 1024


def test_the_reference_backend_is_refused(model):
    with pytest.raises(ember.EmberError, match="only on the native CPU backend"):
        next(speed.measure_speeds(ember.load(model.path, backend="reference")))


def test_a_cpu_is_named_with_its_numbers(tmp_path):
    (tmp_path / "proc").mkdir()
    text = "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\n"
    (tmp_path / "proc/cpuinfo").write_text(text * 2)
    assert cpu_name(tmp_path) == "AMD EPYC, family 25, model 17"
