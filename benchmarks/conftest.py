import pytest

from ember.levels import choose_level
from ember.runtime import cpu

_LINES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--llama-bench", metavar="PATH", help="a native llama-bench to alternate with")
    parser.addoption(
        "--torch-python", metavar="PATH", help="a Python with transformers and transformer_lens"
    )
    parser.addoption("--threads", type=int, default=cpu.default_threads())
    parser.addoption("--rounds", type=int, default=5)


@pytest.fixture
def report(request):
    """Adds a line to the summary."""
    return request.config.stash.setdefault(_LINES, []).append


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"{choose_level()}, {config.getoption('threads')} threads")
    for line in config.stash.get(_LINES, []):
        terminalreporter.line(line)
