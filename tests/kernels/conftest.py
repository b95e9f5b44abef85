"""Notes which kernels this folder's tests run, for test_coverage.py."""

import re
from pathlib import Path

import pytest

from ember.backends.cpu import program

HERE = Path(__file__).parent
_started, _addresses = set(), set()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path == HERE / "test_coverage.py")


def pytest_runtest_setup(item):
    _started.add((item.path, item.originalname))


@pytest.fixture(autouse=True)
def noting_kernels(monkeypatch):
    encode_task = program.encode_task

    def noting(*arguments):
        step = encode_task(*arguments)
        _addresses.add(step["run"])
        return step

    monkeypatch.setattr(program, "encode_task", noting)


@pytest.fixture
def kernels_run(request):
    """Their addresses. The test is skipped unless this process has run the whole folder."""
    written = {
        (path, name)
        for path in HERE.glob("test_*.py")
        for name in re.findall(r"^def (test_\w+)", path.read_text("utf-8"), re.MULTILINE)
    }
    is_shared_out = hasattr(request.config, "workerinput")  # By pytest-xdist.
    if written - _started or request.config.getoption("keyword") or is_shared_out:
        pytest.skip("only some of tests/kernels ran in this process")
    return _addresses
