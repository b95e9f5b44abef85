"""Output files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ember.errors import EmberError


def _is_stream(path: Path) -> bool:
    """A pipe or device such as /dev/stdout, which must be written to and never replaced."""
    return path.is_fifo() or path.is_char_device()


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    draft = Path(os.path.realpath(path)).parent / f".ember-{secrets.token_hex(8)}.part"
    try:
        if path.is_dir():
            raise EmberError(f"cannot write {path}: it is a folder")
        if _is_stream(path):
            yield path
            return
        draft.touch(exist_ok=False)
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise EmberError(f"cannot write {path}: {error.strerror or error}") from error


def check_writable(path: Path) -> None:
    """Fail now, and not after the work, if `whole_file` could not write here."""
    with _draft_of(path):
        pass


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yield a file to write, which replaces `path` if the block ends without an exception."""
    with _draft_of(path) as draft:
        yield draft
        if draft != path:
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(path.resolve())
