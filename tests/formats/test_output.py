import os

import pytest

import ember
from ember.formats.output import check_writable, whole_file


def test_an_interrupted_write_keeps_the_earlier_file(tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), whole_file(tmp_path / "out") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "earlier"}


def test_checking_writes_nothing(tmp_path):
    check_writable(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "missing/out", "x" * 300], ids=["folder", "parent", "long"])
def test_unwritable_paths(tmp_path, name):
    with pytest.raises(ember.EmberError, match="cannot write"):
        check_writable(tmp_path / name)


def test_links_and_pipes_are_written_through_and_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("target")
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        with whole_file(tmp_path / name) as draft:
            draft.write_text("new")
    assert (tmp_path / "target").read_bytes() == os.read(reader, 9) == b"new"
    os.close(reader)
