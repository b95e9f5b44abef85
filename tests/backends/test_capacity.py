import os
import subprocess
import sys

import pytest
from helpers import assert_same_bits, rewrite

import ember
from ember import research
from ember.backends import capacity, macos

GB = 1 << 30


def made_up(root, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    tree["proc/self/cgroup"] = "0::/a/b"
    tree["proc/meminfo"] = f"MemTotal: {8 << 20} kB\nSwapTotal: {2 << 20} kB"
    tree["proc/self/status"] = f"Name:\tpython\nRssAnon:\t{1 << 20} kB"
    for i in range(8):
        siblings = f"{i % 4},{i % 4 + 4}"
        tree[f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list"] = siblings
    for name, text in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({"cpu.max": "max 100000"}, 4),
        ({"cpu.max": "250000 100000"}, 2),
        ({"a/cpu.max": "50000 100000", "a/b/cpu.max": "300000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_default_threads(tmp_path, monkeypatch, files, expected):
    """Eight CPUs on four cores, of which this process may use six."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert capacity.default_threads(made_up(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([(8, "Performance"), (4, "Efficiency")], 8),
        ([(4, ""), (4, "")], 4),
        ([(6, "Super"), (12, "Performance")], 18),
        ([], 10),
    ],
)
def test_a_mac_uses_its_performance_cores(tmp_path, monkeypatch, levels, expected):
    said = {"hw.physicalcpu": 10, "hw.nperflevels": len(levels)}
    said |= {f"hw.perflevel{n}.physicalcpu": count for n, (count, _) in enumerate(levels)}
    said = {key: number.to_bytes(4, sys.byteorder) for key, number in said.items()}
    said |= {f"hw.perflevel{n}.name": f"{x}\0".encode() for n, (_, x) in enumerate(levels) if x}
    said["machdep.cpu.brand_string"] = b"Apple M2\0"
    monkeypatch.setattr(macos, "_sysctl", lambda name: said.get(name, b""))
    assert capacity.default_threads(tmp_path) == expected
    assert capacity.cpu_name(tmp_path) == "Apple M2"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "max"}, 9),
        ({"a/memory.max": str(3 * GB), "a/b/memory.max": str(5 * GB)}, 2),
        ({"memory/memory.limit_in_bytes": str(4 * GB)}, 3),
    ],
)
def test_spare_memory(tmp_path, files, expected):
    assert capacity.spare_memory(made_up(tmp_path, files)) == expected * GB


@pytest.fixture
def endless(tiny_file, tmp_path, monkeypatch):
    """A model of 512 bytes a position, on a machine with 100 MB to spare."""
    monkeypatch.setattr(capacity, "spare_memory", lambda: 100_000_000)
    return ember.load(rewrite(tiny_file(), tmp_path / "m.gguf", {"llama.context_length": 2**30}))


def test_a_context_too_large_for_memory_is_refused_when_it_is_asked_for(endless, cli):
    assert endless.context(n_ctx=195_000).n_ctx == 195_000
    with pytest.raises(ember.EmberError, match="context of 200000 tokens need 102 MB"):
        endless.context(n_ctx=200_000)
    code, out, err = cli("--max-seq-len", 200_000, "-p", "a", prefix=("-m", endless.path))
    assert (code, out) == (1, "")
    assert "not enough memory" in err


@pytest.mark.parametrize(
    ("n_tokens", "options"),
    [(200_000, {}), (60_000, {"logits": "all"}), (1500, {"capture": ["*:pattern"]})],
    ids=["cache", "logits", "captures"],
)
def test_a_prompt_too_large_for_memory_is_refused_before_any_work(endless, n_tokens, options):
    trace = ember.Trace()
    with pytest.raises(ember.EmberError, match=f"not enough memory: .* of {n_tokens} token"):
        endless.run([1] * n_tokens, trace=trace, **options)
    assert not trace.events


def test_a_refusal_leaves_the_context_as_it_was(endless, model):
    context = endless.context()
    context.decode([1])
    with pytest.raises(ember.EmberError, match="not enough memory"):
        context.decode([1] * 200_000)
    assert_same_bits(context.decode([2]), model.run([1, 2]).logits)


def test_each_short_sequence_counts_as_a_whole_page(endless):
    """A page is 64 positions, so 4,000 tokens in sequences of their own take 131 MB and not 2."""
    context, n = endless.context(), 4000
    with pytest.raises(ember.EmberError, match=f"not enough memory: .* of {n} token.* 131 MB"):
        context.decode(ember.Batch([1] * n, sequences=range(n), logits=[False] * n))
    assert not context.sequences


def test_a_lens_or_patterns_too_large_for_memory_are_refused(endless, monkeypatch):
    with pytest.raises(ember.EmberError, match="not enough memory"):
        research.attention_patterns(endless, [1] * 3000, [(0, 0), (1, 0)])
    monkeypatch.setattr(capacity, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(capacity, "spare_memory", lambda: 2_000_000)
    with pytest.raises(ember.EmberError, match="not enough memory: the values of one prompt"):
        research.logit_lens(endless, [1] * 1000, "all")


def test_freed_arrays_that_the_allocator_keeps_count_as_spare():
    script = """
import numpy as np
from ember.backends.capacity import spare_memory
before = spare_memory()
arrays = [np.ones(10_000) for _ in range(2500)]  # 200 MB, in blocks too small to be mapped.
held, last = before - spare_memory(), arrays.pop()
del arrays
print(held, before - spare_memory())
"""
    held, kept = map(int, subprocess.check_output([sys.executable, "-Pc", script]).split())
    assert held > 190e6
    assert kept < 20e6
