import fcntl
import io
import os
import sys
from functools import cache
from importlib import import_module

import gguf
import kernel_bench
import pytest
import samples
import tiny
from helpers import rewrite

import ember
from ember.api.loading import BackendOptions
from ember.cli.main import main
from ember.extras import require

MARKS = ["<image>", "<fake_token_around_image>", "<global-img>"]
MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
IMAGE_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}!{% endfor %}"
)


def pytest_addoption(parser):
    about = "offload this many layers in every test that does not say otherwise"
    parser.addoption("--gpu-layers", type=int, metavar="N", help=about)
    about = "the OpenCL device for that and for `-m opencl` (default: pocl)"
    parser.addoption("--device", default="pocl", metavar="NAME", help=about)


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # Idle threads would spin on another worker's core.
        os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("opencl")
    left_out = {name for name in ("opencl", "oclgrind") if name not in config.getoption("markexpr")}
    if config.getoption("gpu_layers"):
        left_out.add("cpu_only")
    items[:] = [item for item in items if not any(map(item.get_closest_marker, left_out))]


@pytest.fixture(scope="session")
def device(request):
    """A real driver's device, by name. Without one the test is skipped, except in CI."""
    name = request.config.getoption("device")
    try:
        require("pyopencl", "gpu", "this test")
        from ember.backends.opencl.driver import choose_device

        choose_device(name)
    except ember.EmberError as error:
        if os.environ.get("CI") or request.config.getoption("gpu_layers"):
            raise
        pytest.skip(str(error))
    return name


@pytest.fixture(scope="session", autouse=True)
def offloading(request):
    """With --gpu-layers, models and kernel_bench use the device too."""
    with pytest.MonkeyPatch.context() as patch:
        if layers := request.config.getoption("gpu_layers"):
            name = request.getfixturevalue("device")

            def engine(**options):
                asked = BackendOptions(**options)
                placed = (asked.n_gpu_layers, asked.device) != (None, None)
                settled = asked.backend != "native" or placed
                return asked if settled else asked._replace(n_gpu_layers=layers, device=name)

            patch.setattr(import_module("ember.api.load"), "BackendOptions", engine)
            patch.setattr(kernel_bench, "DEVICE", name)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads the user's conversions, or leaves notes among them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.getbasetemp() / "no-ollama"))
        yield


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    """The GGUF file that `ember convert` makes of a tiny model. Do not write to it."""
    folder = tmp_path_factory.mktemp("tiny")

    @cache
    def make(name="llama", kind="q8_0"):
        path = folder / f"{name}-{kind}.gguf"
        source = tiny.write_checkpoint(name, folder / name)
        assert main(["convert", str(source), "--type", kind, "--output", str(path)]) == 0
        return path

    return make


@pytest.fixture(scope="session")
def model(tiny_file):
    return ember.load(tiny_file())


@pytest.fixture(scope="session")
def chat_model(tiny_file, tmp_path_factory):
    path, keys = (
        tmp_path_factory.mktemp("chat") / "m.gguf",
        {"tokenizer.chat_template": tiny.TEMPLATE},
    )
    return ember.load(rewrite(tiny_file("gemma4"), path, keys))


@pytest.fixture(scope="session")
def seeing_files(tiny_file, tmp_path_factory):
    """The tiny llama with SmolVLM's marks as its last tokens, and a projector for it."""
    folder, fields = tmp_path_factory.mktemp("vision"), gguf.GGUFReader(tiny_file()).fields
    keys = {"tokenizer.chat_template": IMAGE_TEMPLATE}
    for key, ending in (("tokens", MARKS), ("token_type", [3] * len(MARKS))):
        keys[f"tokenizer.ggml.{key}"] = (
            fields[f"tokenizer.ggml.{key}"].contents()[: -len(MARKS)] + ending
        )
    return rewrite(tiny_file(), folder / "m.gguf", keys), samples.tiny_vision(
        folder / "mmproj.gguf"
    )


@pytest.fixture(scope="session")
def seeing(seeing_files):
    return ember.load(seeing_files[0], mmproj=seeing_files[1])


@pytest.fixture(scope="session")
def hearing(chat_model, tmp_path_factory):
    path = samples.tiny_audio(tmp_path_factory.mktemp("audio") / "mmproj.gguf")
    return ember.load(chat_model.path, mmproj=path)


@pytest.fixture(scope="session")
def real_file(tmp_path_factory, request):
    """A hub model, converted afresh. Without a network the test is skipped, except in CI."""
    from ember.convert.checkpoint import find_checkpoint
    from ember.convert.projector import convert_projector, has_projector
    from ember.convert.writer import convert

    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):  # The workers of pytest-xdist share their files.
        folder = folder.parent

    @cache
    def make(repo, kind="q8_0"):
        try:
            checkpoint = find_checkpoint(repo)
        except ember.EmberError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))
        path = folder / f"{checkpoint.name}-{checkpoint.resolve(kind)}.gguf"
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                if has_projector(checkpoint):
                    convert_projector(checkpoint, folder / f"mmproj-{path.name}", kind)
                convert(checkpoint, path, kind)
        return path

    return make


@pytest.fixture
def cli(model, capsys, tmp_path, monkeypatch):
    """Runs a command line, on the tiny model by default. Returns (code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, prefix=("-m", model.path), stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in (*prefix, *arguments)])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call
