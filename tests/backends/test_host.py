"""OpenMP's variables, nested control groups, and results that owe nothing to the host."""

import decimal
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import ember
from ember import _cpu
from ember.backends import capacity
from ember.cli.host import describe_host
from ember.text.probabilities import Softmax, divergences

GB = 1 << 30
SLURM = "slurm/uid_7/job_9/step_0"


def python(script, *arguments, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    command = [sys.executable, "-Pc", script, *map(str, arguments)]
    return subprocess.check_output(command, env=kept | variables, text=True, timeout=60)


@pytest.mark.skipif(sys.platform != "linux" or not _cpu.OPENMP, reason="needs libgomp")
@pytest.mark.parametrize("bound_earlier", [False, True])
def test_binding_threads_leaves_every_core_in_use(model, bound_earlier):
    script = "import ctypes; ctypes.CDLL('libgomp.so.1')\n" * bound_earlier + (  # As torch does.
        "import ember, os, sys\n"
        "for _ in range(2):\n"
        "    manifest = ember.load(sys.argv[1]).run([1], record=True).manifest\n"
        "    print(manifest.data['runtime']['threads'])\n"
        "print(len(os.sched_getaffinity(0)))"
    )
    *threads, inherited = map(int, python(script, model.path, OMP_PROC_BIND="true").split())
    assert threads == [capacity.default_threads()] * 2
    assert bound_earlier or inherited == len(os.sched_getaffinity(0))


def test_omp_num_threads_sets_the_default(model, monkeypatch):
    for text, expected in (("3", 3), (" 5,2", 5), ("", capacity.default_threads())):
        monkeypatch.setenv("OMP_NUM_THREADS", text)
        assert describe_host(ember.load(model.path))["threads"] == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    assert describe_host(ember.load(model.path, threads=2))["threads"] == 2
    with pytest.warns(UserWarning, match="OMP_NUM_THREADS=many"):
        ember.load(model.path)


@pytest.mark.parametrize(
    ("memory", "cpu", "mounts"),
    [
        ("sys/fs/cgroup/memory/slurm/uid_7/job_9", f"sys/fs/cgroup/cpu,cpuacct/{SLURM}", ""),
        (f"sys/fs/cgroup/memory/{SLURM}", "sys/fs/cgroup/cpu/slurm", ""),
        (
            "cg/m/job_9",
            "cg/c/slurm",
            "30 25 0:26 /slurm/uid_7 /cg/m rw shared:9 - cgroup cgroup rw,memory\n"
            "31 25 0:27 / /cg/c rw - cgroup cgroup rw,cpu,cpuacct",
        ),
    ],
    ids=["job", "step", "mounted elsewhere"],
)
def test_nested_limits_of_version_1(tmp_path, monkeypatch, memory, cpu, mounts):
    files = {
        "proc/self/cgroup": f"9:cpuset:/other\n5:memory:/{SLURM}\n3:cpu,cpuacct:/{SLURM}\n0::/",
        "proc/self/mountinfo": mounts,
        "proc/meminfo": f"MemTotal: {64 << 20} kB",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096,
        "sys/fs/cgroup/memory/other/memory.limit_in_bytes": GB,
        f"{memory}/memory.limit_in_bytes": 2 * GB,
        f"{cpu}/cpu.cfs_quota_us": 300_000,
        f"{cpu}/cpu.cfs_period_us": 100_000,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    assert (capacity.spare_memory(tmp_path), capacity.default_threads(tmp_path)) == (2 * GB, 3)


def test_the_bare_name_of_the_cpu(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text("model\t\t: 17\nmodel name\t: Fast, v2\n")
    assert capacity.cpu_name(tmp_path, numbered=False) == "Fast, v2"


def test_a_cache_saved_again_has_the_same_bytes(model, tmp_path):
    context, saved = model.context(), set()
    context.decode([1, 2, 3])
    for _ in range(4):
        context.save(tmp_path / "cache")
        saved.add((tmp_path / "cache").read_bytes())
    assert len(saved) == 1
    assert safetensors.numpy.load(saved.pop())["tokens"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("spread", [1e-3, 3, 400])
def test_probabilities_against_exact_arithmetic(spread):
    rows = (np.random.default_rng(0).normal(size=(2, 300)) * spread).astype(np.float32)
    with decimal.localcontext(prec=40):
        exact = [[decimal.Decimal(float(x)) for x in row] for row in rows]
        totals = [sum(x.exp() for x in row).ln() for row in exact]
        p, q = ([x - total for x in row] for row, total in zip(exact, totals, strict=True))
        kl = float(sum(a.exp() * (a - b) for a, b in zip(p, q, strict=True)))
    [logs] = Softmax(rows[:1]).logs_of(np.arange(300)[None])
    np.testing.assert_allclose(logs, np.array(p, float), rtol=1e-15, atol=1e-15)
    assert divergences(rows[:1], rows[1:])[0] == pytest.approx(kl, rel=2e-15, abs=2e-15)


def test_a_token_that_is_ruled_out_adds_nothing_to_kl():
    half, even = np.float32([0, 0, -np.inf, -np.inf]), np.zeros(4, np.float32)
    first, *others = divergences([half, half, even, even * np.nan], [even, half, half, even])
    assert first == pytest.approx(math.log(2), rel=1e-15)
    np.testing.assert_array_equal(others, [0, math.inf, math.nan])


def test_probabilities_do_not_depend_on_the_instructions_that_libraries_choose(model):
    script = """if True:
        import ember, sys, numpy as np
        from ember.text.probabilities import Softmax, divergences
        rows = (np.random.default_rng(0).random((40, 20_000)) * 30).astype(np.float32)
        print(Softmax(rows, None, [0] * 40).logs.tolist(), divergences(rows, rows[::-1]).tolist())
        score = ember.load(sys.argv[1]).score(range(40))
        print(score.logprobs.tolist(), score.perplexity)
    """
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    plain = {"NPY_DISABLE_CPU_FEATURES": " ".join(found)}
    plain["GLIBC_TUNABLES"] = "glibc.cpu.hwcaps=-FMA,-AVX2"
    assert python(script, model.path) == python(script, model.path, **plain)
