"""ember inside real processes: forks, signals, other libraries, a shared cache and a full disk."""

import importlib.util
import os
import resource
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
from helpers import rewrite

import ember
from ember import _cpu

PRELUDE = """
import os, sys, signal, threading
def bits(model):
    return model.run(range(70), logits="all").logits.tobytes()
def in_a_fork(work):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if work() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


def start(script, *arguments, **variables):
    command = [sys.executable, "-Pc", PRELUDE + textwrap.dedent(script), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, env=os.environ | variables, **pipes)


def output(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def test_forks_while_other_threads_run_and_tokenize(tiny_file):
    script = """
        import ember
        model = ember.load(sys.argv[1], threads=2)
        expected = bits(model), model.tokenize("in the rain")
        def busy():
            while True:
                model.run(model.tokenize("in the rain " * 500)[:9])
        threading.Thread(target=busy, daemon=True).start()
        for _ in range(20):
            in_a_fork(lambda: (bits(model), model.tokenize("in the rain")) == expected)
        in_a_fork(lambda: bits(ember.load(sys.argv[1], threads=2)) == expected[0])
        print("same")
    """
    assert output(start(script, tiny_file())) == "same"


@pytest.mark.skipif(not _cpu.OPENMP or sys.platform != "linux", reason="is about libgomp")
def test_a_first_import_in_a_fork_of_another_user_of_openmp(tiny_file):
    script = """
        import ctypes
        nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
        ctypes.CDLL("libgomp.so.1").GOMP_parallel(nothing, None, 2, 0)
        in_a_fork(lambda: bits(__import__("ember").load(sys.argv[1], threads=2)))
        print("no hang")
    """
    assert output(start(script, tiny_file())) == "no hang"


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("fixed_rows", [False, True])
def test_a_fork_and_its_own_fork_work_on_all_their_threads(tiny_file, fixed_rows):
    """The count also shows that later passes start no more."""
    script = """
        import ember
        from ember.backends.cpu.numa import Placement
        expected = bits(ember.load(sys.argv[1], threads=1))
        ember.api.loading.place = lambda _: Placement(fixed_rows=sys.argv[2] == "True")
        model = ember.load(sys.argv[1], threads=3)
        assert bits(model) == expected
        def on_three_threads():
            same = all(bits(model) == expected for _ in range(20))
            return same and len(os.listdir("/proc/self/task")) == 3
        in_a_fork(lambda: on_three_threads() and not in_a_fork(on_three_threads))
        print("same")
    """
    assert output(start(script, tiny_file(), fixed_rows)) == "same"


def test_callers_in_a_fork_run_at_once_and_wake_their_sleeping_threads(tiny_file):
    """With fixed rows a pass ends only if every thread has done its part."""
    script = """
        import ember, time
        from concurrent.futures import ThreadPoolExecutor
        from ember.backends.cpu.numa import Placement
        models = [ember.load(sys.argv[1], threads=threads) for threads in (2, 5)]
        ember.api.loading.place = lambda _: Placement(fixed_rows=True)
        models += [ember.load(sys.argv[1], threads=threads) for threads in (2, 4)]
        expected = bits(models[0])
        def after_a_pause(i):
            time.sleep(i % 7 * 0.002)
            return bits(models[i % 4])
        in_a_fork(lambda: set(ThreadPoolExecutor(3).map(after_a_pause, range(60))) == {expected})
        print("same")
    """
    assert output(start(script, tiny_file())) == "same"


@pytest.mark.skipif(sys.platform != "linux", reason="reads its size in /proc")
@pytest.mark.parametrize("fixed_rows", [False, True])
def test_a_fork_that_can_start_few_threads_runs_on_those(tiny_file, fixed_rows):
    """There is no address space for 64 stacks."""
    script = """
        import ember, resource
        from ember.backends.cpu.numa import Placement
        expected = bits(ember.load(sys.argv[1], threads=1))
        ember.api.loading.place = lambda _: Placement(fixed_rows=sys.argv[2] == "True")
        model = ember.load(sys.argv[1], threads=64)
        def confined():
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + (50 << 20), resource.RLIM_INFINITY))
            return bits(model) == expected and len(os.listdir("/proc/self/task")) < 64
        in_a_fork(confined)
        print("same")
    """
    assert output(start(script, tiny_file(), fixed_rows)) == "same"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize("order", ["torch, ember", "ember, torch"])
def test_beside_torch(tiny_file, model, order):
    script = f"""
        import {order}
        model, square = ember.load(sys.argv[1], threads=2), torch.ones(500, 500)
        torch.set_num_threads(3)
        torch.set_flush_denormal(True)
        assert (square @ square).sum() == 500**3
        expected = bits(model)
        assert torch.get_num_threads() == 3 and (square @ square).sum() == 500**3
        options = {{"num_workers": 2, "collate_fn": lambda _: bits(model)}}
        assert list(torch.utils.data.DataLoader([0, 1], **options)) == [expected] * 2
        print(expected.hex())
    """
    expected = model.run(range(70), logits="all").logits.tobytes().hex()
    assert output(start(script, tiny_file())) == expected


@pytest.mark.parametrize(("threads", "forked"), [(1, False), (2, False), (2, True)])
def test_ctrl_c_ends_a_native_call_and_leaves_the_context_usable(
    tiny_file, tmp_path, threads, forked
):
    """With an experiment the prompt is one pass, whose attention would take many minutes."""
    script = """
        import ember
        from ember.experiments import ZeroLayerOutput
        model = ember.load(sys.argv[1], threads=int(sys.argv[2]))
        if sys.argv[3] == "True" and os.fork():
            sys.exit(os.wait()[1] != 0)
        context = model.context()
        context.decode([1, 2])
        def interrupt_native_code(_, frame):
            if frame.f_code.co_qualname == "NativePass.run":
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt_native_code)
        signal.setitimer(signal.ITIMER_REAL, 1, 0.2)
        try:
            context.decode([5] * 400_000, experiment=ZeroLayerOutput("1:layer"))
        except KeyboardInterrupt:
            print(context.tokens, (context.decode([3]) == model.run([1, 2, 3]).logits).all())
    """
    path = rewrite(tiny_file(), tmp_path / "m.gguf", {"llama.context_length": 10**6})
    assert output(start(script, path, threads, forked)) == "[1, 2] True"


def test_two_processes_fill_the_cache_at_once_and_a_third_works_offline(tiny_file, tmp_path):
    script = """
        import ember, huggingface_hub
        def download(*_, **__):
            print(flush=True)
            input()
            return sys.argv[1]
        huggingface_hub.snapshot_download = download
        huggingface_hub.hf_hub_download = lambda _, name: os.path.join(sys.argv[1], name)
        print(ember.load("owner/llama").sha256)
    """
    settings = {"EMBER_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    source = tiny.write_checkpoint("llama", tmp_path / "llama")
    both = [start(script, source, **settings) for _ in range(2)]
    assert [process.stdout.readline() for process in both] == ["\n", "\n"]  # Neither has a file.
    for process in both:
        print(file=process.stdin, flush=True)
    model = ember.load(tiny_file("llama", "f32"))
    assert list(map(output, both)) == [model.sha256] * 2
    cached = sorted(path.name for path in (tmp_path / "cache").glob("owner/llama/*/*"))
    assert cached == ["llama-F32.gguf", "llama-F32.gguf.json"]
    offline = start("import ember; print(ember.load('owner/llama').sha256)", **settings)
    assert output(offline) == model.sha256


@contextmanager
def size_limit(n_bytes):
    """Writing past it fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "command",
    [
        "convert CHECKPOINT --output out",
        "-m MODEL -p in --activation-stats out",
        "-m MODEL -p in --write-run-manifest out",
        "-m MODEL -p in --trace-out out",
        "-m MODEL -p in --dump-logits out",
        "lens -m MODEL -p inner --positions all --csv out",
        "steer -m MODEL --positive ab --negative ba --save-vector out",
    ],
)
def test_a_full_disk_keeps_the_earlier_file(cli, model, command):
    names = {"MODEL": model.path, "CHECKPOINT": model.path.parent / "llama"}
    Path("out").write_text("earlier")
    with size_limit(300):
        code, _, err = cli(*(names.get(word, word) for word in command.split()), prefix=())
    assert code == 1
    assert err.splitlines()[-1].startswith("ember: error: cannot write out")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out": "earlier"}


def test_a_full_disk_keeps_a_saved_cache(model, tmp_path):
    context = model.context()
    context.decode([1])
    context.save(tmp_path / "cache")
    context.decode([2])
    with size_limit(300), pytest.raises(ember.EmberError, match="cannot write"):
        context.save(tmp_path / "cache")
    context.load(tmp_path / "cache", 1)
    assert context.sequences[1] == [1]
