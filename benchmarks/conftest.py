import pytest

from ember.backends.capacity import cpu_name
from ember.backends.cpu import kernels as cpu
from ember.levels import choose_level

_LINES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption(
        "--llama-bench",
        action="append",
        default=[],
        metavar="COMMAND",
        help="a native llama-bench to alternate with, and any flags for it; may be repeated",
    )
    parser.addoption(
        "--torch-python", metavar="PATH", help="a Python with transformers and transformer_lens"
    )
    parser.addoption("--llama-mtmd-cli", metavar="PATH", help="a native one, for image encoding")
    parser.addoption("--threads", type=int, default=cpu.choose_threads(None))
    parser.addoption("--rounds", type=int, default=5)


@pytest.fixture
def report(request):
    """Adds a line to the summary."""
    return request.config.stash.setdefault(_LINES, []).append


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(
        f"{cpu_name()}, {choose_level()}, {config.getoption('threads')} threads"
    )
    for number, command in enumerate(config.getoption("llama_bench"), 1):
        terminalreporter.line(f"peer {number}: {command}")
    for line in config.stash.get(_LINES, []):
        terminalreporter.line(line)
