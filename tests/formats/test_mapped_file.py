"""A file that is cut short while it is read gives an error, and other faults still end a process.

Each case runs in a fork of a fresh process, since a failure ends it.
"""

import shutil
import signal
import subprocess
import sys
import textwrap

import lora_cases
import pytest
import sae_cases

PRELUDE = """
import faulthandler, mmap, os, resource, signal, sys
from pathlib import Path
import ember, ember.api.access
from ember.formats.mapped_file import MappedFile

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
# The file is then cut, as it were, just after each look at its size, and is whole by the next.
MappedFile._stamp_now = lambda self: (0, 0, 0)

def ending(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def is_refused(path, use):
    whole = Path(path).read_bytes()
    def work():
        os.truncate(path, 0)
        for _ in range(2):
            try:
                use()
            except ember.EmberError as error:
                assert "cut short" in str(error) and Path(path).name in str(error), error
            else:
                os._exit(2)
            Path(path).write_bytes(whole)
    return ending(work) == 0
"""


def run(script, folder):
    command = [sys.executable, "-Pc", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def folder(tiny_file, tmp_path):
    shutil.copy(tiny_file("llama", "f32"), tmp_path / "m.gguf")
    return tmp_path


def test_every_reader_of_a_file_that_is_cut_short(folder, seeing_files):
    for path, name in zip(seeing_files, ("seeing.gguf", "mmproj.gguf"), strict=True):
        shutil.copy(path, folder / name)
    lora_cases.write_case("llama", folder / "lora")
    sae_cases.write_sae(folder / "sae", sae_cases.random_tensors(96), "blocks.1.hook_mlp_out")
    script = """
        import numpy as np
        from ember.research import SAE
        model, x = ember.load("m.gguf", threads=3), np.ones((1, 96), "f")
        slow = ember.load("m.gguf", backend="reference")
        piece = model.piece("0:mlp_input", "0:after_mlp")
        path = model.direct_path("0:heads", "0:after_attention")
        heads = model.run([1], ["0:heads"])["0:heads"]
        tuned, seeing = model.with_adapter("lora"), ember.load("seeing.gguf", mmproj="mmproj.gguf")
        sae = SAE.load("sae")
        spliced, picture = model.splice(sae), ember.Image(np.zeros((4, 5, 3), np.uint8))
        uses = {
            "m.gguf": [
                lambda: model.run(range(70)),
                lambda: slow.run([1]),
                lambda: model.complete([1], 2),
                lambda: model.unembed(x),
                lambda: piece(x, [0]),
                lambda: path.pull_back(x, heads),
                lambda: model.weights["output_norm.weight"],
                lambda: model.weights.rows("token_embd.weight", [3]),
                lambda: model.sha256,
                lambda: ember.api.access.parts_of(model).file.metadata["tokenizer.ggml.tokens"],
            ],
            "lora/adapter_model.safetensors": [
                lambda: tuned.run([1]), lambda: list(tuned.weights.values())
            ],
            "sae/sae_weights.safetensors": [
                lambda: spliced.run([1], ["1:features"]), lambda: sae.directions(0)
            ],
            "mmproj.gguf": [lambda: seeing.run([picture, "a"])],
        }
        for file, each in uses.items():
            for number, use in enumerate(each):
                assert is_refused(file, use), (file, number)
    """
    run(script, folder)


@pytest.mark.parametrize("order", ["enable, load", "load, enable", "enable, load, disable"])
def test_beside_faulthandler_only_others_faults_are_fatal(folder, order):
    script = f"""
        enable, disable, models = faulthandler.enable, faulthandler.disable, []
        load = lambda: models.append(ember.load("m.gguf", threads=2))
        for step in ({order}):
            step()
        assert is_refused("m.gguf", lambda: models[0].run(range(70)))
        models[0].run([1])
        assert ending(lambda: signal.raise_signal(signal.SIGBUS)) == -signal.SIGBUS
        def read_own_mapping():
            models.clear()  # This frees addresses of just the size that the next mapping needs.
            with open("m.gguf", "r+b") as file:
                own = mmap.mmap(file.fileno(), 0)
                file.truncate(0)
                own[0]
        print(ending(read_own_mapping))
    """
    done = run(script, folder)
    assert int(done.stdout) == -signal.SIGBUS
    assert done.stderr.count("Fatal Python error: Bus error") == (0 if "disable" in order else 2)


def test_a_handler_of_the_program_still_hears_a_signal_that_is_sent(folder):
    script = """
        signal.signal(signal.SIGBUS, lambda *_: print("heard"))
        model = ember.load("m.gguf")
        signal.raise_signal(signal.SIGBUS)
    """
    assert run(script, folder).stdout == "heard\n"
