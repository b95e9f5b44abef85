"""With no experiment there is nothing to pay for. Counted, not timed."""

import gc
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import pytest
import tiny
from helpers import Probe

import ember
from ember import _cpu
from ember.backends.cpu import kernels as cpu
from ember.backends.lowering import lower
from ember.backends.schedule import Request
from ember.levels import choose_level


@pytest.fixture
def native_calls(monkeypatch):
    """Every call into the executor by models loaded from here on."""
    calls, kernels = [], cpu.load_kernels(choose_level())

    class Counted(kernels.program):
        def run(self, *arguments):
            calls.append(arguments)
            super().run(*arguments)

    monkeypatch.setattr(cpu, "load_kernels", lambda _: replace(kernels, program=Counted))
    return calls


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_pass_is_one_native_call_with_no_hook_op(tiny_file, native_calls, name):
    model = ember.load(tiny_file(name))
    context = model.context()
    context.decode(tiny.IDS)
    context.decode([1])
    model.run_batch([[1, 2], [3], [4, 5, 6]])
    assert len(native_calls) == 3

    [(_, taps, stop)] = lower(model._parts.backend.plan, Request()).schedule.segments
    assert (taps, stop) == ((), None)


def test_a_pass_is_cut_at_active_sites_only_and_nothing_stays_attached(tiny_file, native_calls):
    context = ember.load(tiny_file()).context()
    context.decode([1, 2], experiment=Probe(["0:heads", "1:after_mlp"]))
    assert len(native_calls) == 3
    context.decode([3])
    assert len(native_calls) == 4


def test_captures_and_recording_cut_nothing(tiny_file, native_calls):
    model = ember.load(tiny_file())
    model.run([1, 2], capture=model.sites, record=True)
    assert len(native_calls) == 1


def warmed(path):
    context = ember.load(path).context()
    for ids in ([1, 2, 3], [4], [5]):
        context.decode(ids)
    return context


def python_calls_and_peak_bytes(context):
    events = []
    gc.collect()  # Or a finalizer of some other test's might be counted.
    sys.setprofile(lambda *event: events.append(event[1]))
    context.decode([6])
    sys.setprofile(None)
    peaks = []
    for _ in range(9):  # The least of several: Python's free lists add noise to any one.
        tracemalloc.start()
        context.decode([7])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return len(events), min(peaks)


def test_a_warmed_decode_step_does_nothing_in_python_for_each_layer(tiny_file):
    two_layers, six_layers = warmed(tiny_file("gemma3_scaled")), warmed(tiny_file("gemma3"))
    workspace = six_layers._sequences.session.workspace.table.tolist()
    (few_calls, low_peak), (calls, peak) = map(
        python_calls_and_peak_bytes, (two_layers, six_layers)
    )
    assert calls == few_calls
    assert peak <= low_peak + 4 * 168  # Less than one row for each of the four more layers.
    assert six_layers._sequences.session.workspace.table.tolist() == workspace


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
@pytest.mark.parametrize("module", ["kernels", "q8", "rows", "attention", "backward"])
def test_native_code_cannot_allocate_behind_tracemallocs_back(module):
    level = _cpu.supported_levels()[-1]
    cpu.load_kernels(level)
    path = sys.modules[f"ember._{module}_{level}"].__file__
    symbols = subprocess.check_output(["nm", "-Du", "--format=just-symbols", path], text=True)
    imported = {symbol.partition("@")[0] for symbol in symbols.split()}
    assert "PyModuleDef_Init" in imported
    assert not imported & {"malloc", "calloc", "realloc", "aligned_alloc", "posix_memalign", "mmap"}
