import os
from pathlib import Path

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


def test_a_descriptor_is_written_to_where_it_stands(tmp_path):
    with (tmp_path / "log").open("w") as log:
        print("earlier", file=log, flush=True)
        with whole_file(Path(f"/dev/fd/{log.fileno()}")) as draft:
            draft.write_text("new")
    assert (tmp_path / "log").read_text() == "earlier\nnew"


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (tmp_path / "private").touch(0o600)
    with whole_file(tmp_path / "private") as draft:
        draft.write_text("new")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


def test_only_a_model_replaces_a_model(model, tmp_path):
    (tmp_path / "part-2").write_bytes(b"GGUF...")
    context = model.context()
    context.decode([1])
    with pytest.raises(ember.EmberError, match="overwrite a model"):
        context.save(tmp_path / "part-2")
    assert (tmp_path / "part-2").read_bytes() == b"GGUF..."
    with whole_file(tmp_path / "part-2", is_model=True) as draft:
        draft.write_bytes(b"GGUF")
    assert (tmp_path / "part-2").read_bytes() == b"GGUF"
