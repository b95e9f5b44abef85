import pytest
from installed import info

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
    parser.addoption("--tracer-python", metavar="PATH", help="a Python with circuit-tracer")
    parser.addoption("--peer-type", help="such as float32, in place of the one for each file type")
    parser.addoption("--llama-mtmd-cli", metavar="PATH", help="a native one, for image encoding")
    parser.addoption("--threads", type=int, default=int(info()["threads"]))
    parser.addoption("--rounds", type=int, default=5)


@pytest.fixture
def report(request):
    """Adds a line to the summary."""
    return request.config.stash.setdefault(_LINES, []).append


def pytest_terminal_summary(terminalreporter, config):
    facts = (info()[key] for key in ("CPU", "CPU level") if key in info())
    terminalreporter.section(f"{', '.join(facts)}, {config.getoption('threads')} threads")
    for number, command in enumerate(config.getoption("llama_bench"), 1):
        terminalreporter.line(f"peer {number}: {command}")
    for line in config.stash.get(_LINES, []):
        terminalreporter.line(line)
