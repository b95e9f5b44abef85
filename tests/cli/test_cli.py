import json
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from helpers import SMOLLM2, assert_same_bits

import ember
from ember.backends.cpu import packing
from ember.backends.cpu.backend import NativeSession
from ember.cli import generate
from ember.cli.flags import generation

EMBER = Path(sysconfig.get_path("scripts"), "ember")


@pytest.mark.real
def test_the_readmes_job_from_the_installed_command(real_file, tmp_path):
    command = [EMBER, "--arch", "llama", "--model", real_file(SMOLLM2), "--prompt"]
    command += ["The capital of France is", "--max-tokens", "4", "--temperature", "0"]
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "check": True}
    observed = subprocess.run([*command, "--activation-stats", "stats.json"], **options)
    assert observed.stdout == " Paris. Paris is\n"
    assert len(json.loads((tmp_path / "stats.json").read_text())["records"]) == 4 * (30 * 4 + 2)
    zeroed = subprocess.run([*command, "--zero-layer-output", "4:attention"], **options)
    first, last = zeroed.stderr.splitlines()
    assert "zero-layer-output" in first
    assert "4:attention" in first
    assert last.endswith("4 intervention(s)")


@pytest.mark.parametrize(
    "extra", [[], ["--threads", 3], ["--backend", "reference"], ["--arch", "Llama"]]
)
def test_stdout_is_the_continuation_alone(cli, model, extra):
    assert cli("-t", 0, *extra) == (0, model.complete("The", 20).text + "\n", "")


@pytest.mark.cpu_only
def test_packed_reads_a_copy_and_gives_the_same_text(cli, monkeypatch):
    expected = cli("-t", 0)
    assert cli("-t", 0, "--packed") == expected
    monkeypatch.setattr(packing, "_pack", lambda matrix: np.zeros_like(matrix.data))
    assert cli("-t", 0, "--packed") != expected


def test_sampling_flags_apply_as_temperature_then_k_then_p(cli, model):
    chain = ember.SamplerChain(7).temperature(0.8).top_k(9).top_p(0.6)
    expected = model.complete("in", 30, chain).text + "\n"
    assert cli("-p", "in", "-n", 30, "--top-p", 0.6, "--top-k", 9, "--seed", 7) == (0, expected, "")


def test_a_drawn_seed_is_printed_and_repeats_the_run(cli):
    _, text, err = cli()
    assert cli("--seed", re.search(r"--seed (\d+)", err)[1])[1] == text


def test_the_default_model_is_announced(cli, model, monkeypatch):
    monkeypatch.setattr(ember, "load", lambda source, *_, **__: {SMOLLM2: model}[source])
    code, _, err = cli("-t", 0, prefix=())
    assert (code, err) == (0, f"ember: no --model given, so using {SMOLLM2}:Q8_0\n")


def test_text_is_streamed(cli, monkeypatch):
    sizes = []
    monkeypatch.setattr(generate.time, "sleep", lambda _: sizes.append(sys.stdout.buffer.tell()))
    cli("-t", 0, "--delay-ms", 1)
    assert len(set(sizes)) > 5


def test_dump_logits_replaces_generation(cli, model):
    code, out, _ = cli("-p", "in the", "--dump-logits", "logits.bin")
    assert (code, out) == (0, "")
    assert_same_bits(np.load("logits.bin"), model.run("in the").logits)
    assert "1 intervention(s)" in cli("--dump-logits", "z.npy", "--zero-layer-output", "1:layer")[2]
    assert not np.load("z.npy").any()


def test_demo_and_benchmark(cli, model):
    _, out, err = cli("--demo", "-n", 3, "--benchmark")
    assert out.startswith(model.complete("The capital of France is", 3).text + "\n")
    assert err.count("tokens/s); decode") == 3


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["-m", "missing.gguf"], 1, "missing.gguf: No such file"),
        (["-m", __file__], 1, "not a GGUF file"),
        (["--arch", "gpt2"], 1, "--arch is gpt2, but .* is llama"),
        (["--arch", "mamba"], 2, "mamba"),
        (["--tokenizer", "missing.json"], 1, "missing.json"),
        (["--zero-layer-output", "2:mlp"], 1, "layers 0 to 1"),
        (["--zero-layer-output", "1:heads"], 2, "attention, mlp, layer"),
        (["--zero-layer-output", "mlp"], 2, "LAYER:attention"),
        (["--edit", "zero 0:heads", "--zero-layer-output", "2:mlp"], 1, "layers 0 to 1"),
        (["--activation-stats", "s", "--activation-stats", "s"], 1, "would overwrite"),
        (["--activation-stats", "missing/s.json"], 1, "cannot write missing/s.json"),
        (["--activation-stats", "s", "--dump-logits", "s"], 1, "would overwrite"),
        (["--activation-stats", "s", "--demo"], 2, "one prompt"),
        (["--dump-logits", "x.npy", "--trace-out", "x_metadata.json"], 1, "would overwrite"),
        *(([flag, "missing/x"], 1, "cannot write") for flag in generation._OUTPUTS),
        (["--dump-logits", "."], 1, "it is a folder"),
        (["--dump-logits", "x", "-i"], 2, "not allowed with"),
        (["-p", "1" * 701], 1, "701 prompt tokens .* context of 700"),
        (["-p", "123", "-n", 6, "--max-seq-len", 8], 1, "plus 6 to generate do not fit"),
        (["-p", ""], 1, "empty"),
        (["-n", "many"], 2, "whole number"),
        (["-t", "nan"], 2, "temperature"),
        (["--top-k", 0], 2, "at least 1"),
        (["--top-p", 2], 2, "top-p"),
        (["--min-p", 2], 2, "min-p"),
        (["--repeat-penalty", 0], 2, "repeat penalty"),
        (["--logit-bias", "5"], 2, "ID=BIAS"),
        (["--logit-bias", "307=1"], 1, "outside the vocabulary"),
        (["--stop", ""], 1, "stop string"),
        (["--logprobs", 1], 2, "needs --json"),
        (["--prompt-file", "missing.txt"], 1, "cannot read missing.txt"),
        (["--prompt-file", "-"], 1, "empty"),
        (["--chat"], 1, "chat_template is missing"),
        (["-i", "-p", "a"], 2, "own prompts"),
        (["--threads", 0], 2, "at least 1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_are_one_line_and_come_before_any_work(cli, monkeypatch, arguments, code, cause):
    monkeypatch.delattr(NativeSession, "begin")
    actual, out, err = cli(*arguments)
    assert (actual, out) == (code, "")
    assert re.fullmatch(f"ember: error: .*{cause}.*\n", err)
    assert not list(Path().iterdir())


def test_an_output_never_replaces_an_input(cli, model):
    Path("m.bin").write_bytes(model.path.read_bytes())
    assert cli("-m", "m.bin", "--dump-logits", "./m.bin")[0] == 1
    assert Path("m.bin").read_bytes() == model.path.read_bytes()


def test_info_and_version(cli, model, monkeypatch):
    monkeypatch.setenv("EMBER_ISA", "portable")
    code, out, _ = cli("info", model.path, prefix=())
    facts = dict(re.split(r":\s+", line, maxsplit=1) for line in out.splitlines())
    assert code == 0
    listed = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    brand = re.search(r"^model name\s*: (.*)", listed, re.MULTILINE)
    assert facts["CPU"].startswith(brand[1] if brand else platform.machine())
    assert (facts["CPU level"], facts["layers"], facts["tensors"]) == (
        "portable",
        "2",
        "15 Q8_0, 5 F32",
    )
    assert cli("-V")[:2] == (0, f"ember {ember.__version__}\n")


def test_a_closed_pipe_ends_quietly(model):
    command = [EMBER, "-m", model.path, "-t", "0", "-p", "The"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_behind_stdout_is_one_line(model):
    with Path("/dev/full").open("w") as full:
        command = [EMBER, "-m", model.path, "-t", "0", "-p", "The"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (
        1,
        "ember: error: [Errno 28] No space left on device\n",
    )
