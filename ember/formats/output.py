"""Output files that appear whole or not at all, and never in the place of an input."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ember.errors import EmberError

_Identity = tuple[int, int, int]

#: The files that this process has read, and for each the kind of output that may replace it.
_inputs: dict[_Identity, str | None] = {}
_written: set[_Identity] = set()


def _identity(path: Path | str | int) -> _Identity | None:
    """What identifies a regular file under any name. The time tells apart an inode's users."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):  # noqa: PTH116 (or a descriptor)
            return status.st_dev, status.st_ino, status.st_mtime_ns
    return None


def as_input(path: Path, kind: str | None = None) -> Path:
    """Return `path`, which from now on no output may replace, unless it is of this `kind`.

    What this process wrote itself stays replaceable, so that a notebook's cell can run again.
    """
    if (identity := _identity(path)) and identity not in _written:
        _inputs[identity] = kind
    return path


def _refuse_input(path: Path, kind: str | None = None) -> None:
    if (identity := _identity(path)) in _inputs and (kind is None or _inputs[identity] != kind):
        raise EmberError(f"writing {path} would overwrite an input: choose another name")


def _stream(path: Path) -> int | Path | None:
    """What to open for a descriptor, pipe or device: those are written to, never replaced."""
    name = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}.get(str(path), str(path))
    if match := re.fullmatch(r"/dev/fd/(\d{1,6})", name):
        return int(match[1])
    return path if path.is_fifo() or path.is_char_device() else None


def _check_replaceable(path: Path, is_model: bool) -> None:
    if path.is_dir():
        raise EmberError(f"cannot write {path}: it is a folder")
    # The file is opened for writing, because renaming over it would ignore its permissions.
    with suppress(FileNotFoundError), path.open("r+b") as earlier:
        if earlier.read(4) == b"GGUF" and not is_model:
            raise EmberError(f"cannot write {path}: that would overwrite a model")


@contextmanager
def _draft_of(path: Path, is_model: bool, kind: str | None = None) -> Iterator[Path]:
    import tempfile

    from ember.formats.drafts import temporary

    _refuse_input(path, kind)
    try:
        folder = Path(tempfile.gettempdir())
        if _stream(path) is None:
            _check_replaceable(path, is_model)
            folder = Path(os.path.realpath(path)).parent
        draft = folder / f".ember-{os.urandom(8).hex()}.part"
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
def whole_file(path: Path, is_model: bool = False, kind: str | None = None) -> Iterator[Path]:
    """Yield a file to write, which becomes `path` if the block ends without an exception.

    Only a model may replace a model, and only its own `kind` a file that was read `as_input`.
    """
    import shutil

    with _draft_of(path, is_model, kind) as draft:
        yield draft
        with draft.open("rb") as written:
            if (stream := _stream(path)) is not None:
                with open(stream, "wb", closefd=isinstance(stream, Path)) as target:
                    shutil.copyfileobj(written, target)
                return
            os.fsync(written.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        _written.update(filter(None, [_identity(draft)]))
        draft.replace(os.path.realpath(path))


def check_outputs(outputs: Sequence[Path | None], inputs: Iterable[Path | str | None] = ()) -> None:
    for path in filter(None, outputs):
        check_writable(path)
    check_apart(outputs, inputs)


def check_apart(outputs: Sequence[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """No output is another output or an input: one of these, one that was read, or stdin."""
    taken = {_identity(path) or os.path.realpath(path) for path in inputs if path} | {_identity(0)}
    for path in filter(None, outputs):
        _refuse_input(path)
        if (own := _identity(path) or os.path.realpath(path)) in taken:
            raise EmberError(f"writing {path} would overwrite an input or another output")
        taken.add(own)
