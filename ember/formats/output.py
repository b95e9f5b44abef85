"""Output files that appear whole or not at all."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ember.errors import EmberError
from ember.formats.drafts import temporary


def _stream(path: Path) -> int | Path | None:
    """What to open for a descriptor, pipe or device: those are written to, never replaced."""
    name = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}.get(str(path), str(path))
    if match := re.fullmatch(r"/dev/fd/(\d{1,6})", name):
        return int(match[1])
    return path if path.is_fifo() or path.is_char_device() else None


def _check_replaceable(path: Path, is_model: bool) -> None:
    if path.is_dir():
        raise EmberError(f"cannot write {path}: it is a folder")
    # For writing, because renaming over it would ignore its permissions.
    with suppress(FileNotFoundError), path.open("r+b") as earlier:
        if earlier.read(4) == b"GGUF" and not is_model:
            raise EmberError(f"cannot write {path}: that would overwrite a model")


@contextmanager
def _draft_of(path: Path, is_model: bool) -> Iterator[Path]:
    try:
        folder = Path(tempfile.gettempdir())
        if _stream(path) is None:
            _check_replaceable(path, is_model)
            folder = Path(os.path.realpath(path)).parent
        draft = folder / f".ember-{secrets.token_hex(8)}.part"
        with temporary(draft):
            draft.touch(exist_ok=False)
            yield draft
    except OSError as error:
        raise EmberError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: Path, is_model: bool = False) -> None:
    """Fail now, and not after the work, if `whole_file` could not write here."""
    with _draft_of(path, is_model):
        pass


@contextmanager
def whole_file(path: Path, is_model: bool = False) -> Iterator[Path]:
    """Yield a file to write, which becomes `path` if the block ends without an exception.

    Only a model may replace a model.
    """
    with _draft_of(path, is_model) as draft:
        yield draft
        with draft.open("rb") as written:
            if (stream := _stream(path)) is not None:
                with open(stream, "wb", closefd=isinstance(stream, Path)) as target:
                    shutil.copyfileobj(written, target)
                return
            os.fsync(written.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(os.path.realpath(path))


def check_outputs(outputs: Sequence[Path | None], inputs: Iterable[Path | str | None] = ()) -> None:
    for path in filter(None, outputs):
        check_writable(path)
    check_apart(outputs, inputs)


def check_apart(outputs: Sequence[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """No output is an input or another output."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            raise EmberError(f"writing {path} would overwrite an input or another output")
        taken.add(os.path.realpath(path))
