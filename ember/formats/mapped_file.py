"""A file's bytes, mapped, with a check that they are still the same."""

import mmap
import os
import stat
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ember._faults import Watch
from ember.errors import EmberError
from ember.formats.output import as_input

_HASHED_AT_ONCE = 1 << 26  # Ctrl-C is heard between pieces.


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class _Mapping(mmap.mmap):
    #: As an attribute, the watch lasts as long as the mapping, and goes before it is unmapped.
    watch: Watch


class MappedFile:
    """The mapping lives as long as any array that points into it."""

    def __init__(self, source: Path, is_gguf: bool = True, shown_as: Path | None = None) -> None:
        self.path = path = shown_as or source
        if not is_gguf:  # A GGUF file is guarded by its first bytes, whether it was read or not.
            as_input(source)
        try:
            # Without O_NONBLOCK, opening a named pipe waits for a writer.
            self._descriptor = os.open(source, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._descriptor).atexit = False
            if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
                raise EmberError(f"{path} is not a regular file, so it cannot be mapped")
            self.stamp = self._stamp_now()
            if is_gguf and not (start := os.read(self._descriptor, 64)).startswith(b"GGUF"):
                raise EmberError(f"{path} is not a GGUF file: {what_starts_with(start)}")
            # No huge pages: on Zen 4 they gain 4 to 6%, but only if ember is the first to read the
            # file, and that read then takes 1.6 to 3.3 times as long.
            self.data = _Mapping(self._descriptor, 0, access=mmap.ACCESS_READ)
            self.data.watch = Watch(self.data)
        except (OSError, ValueError) as error:
            raise EmberError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error

    def _stamp_now(self) -> Stamp:
        status = os.fstat(self._descriptor)
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)

    def release(self) -> None:
        """What was read no longer counts as this process's memory. It stays in the page cache."""
        self.data.madvise(mmap.MADV_DONTNEED)

    def require_unchanged(self) -> None:
        """Call before reading, and again before using what was read: missing pages read as zeros.

        A file that was deleted, or replaced by renaming another over it, has not changed.
        """
        if self._stamp_now() != self.stamp:
            raise EmberError(f"{self.path} was changed after it was opened: load it again")
        if self.data.watch.has_faulted():
            raise EmberError(f"{self.path} was cut short or could not be read: load it again")


def hex_sha256(data: bytes | memoryview) -> str:
    import hashlib  # It loads OpenSSL, which takes 3 ms, and a plain run hashes nothing.

    return hashlib.sha256(data).hexdigest()


def sha256_of(files: Iterable[MappedFile]) -> str:
    """The hash of these files' bytes, joined."""
    import hashlib

    running = hashlib.sha256()
    for file in files:
        for start in range(0, len(file.data), _HASHED_AT_ONCE):
            file.require_unchanged()
            running.update(memoryview(file.data)[start : start + _HASHED_AT_ONCE])
        file.require_unchanged()
    return running.hexdigest()


def sha256_at(path: Path) -> str:
    """The hash of a file that is not mapped."""
    import hashlib

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def what_starts_with(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
    if start.lstrip().startswith(b"<"):
        return "it is a web page; download the file itself"
    return f"it starts with {start[:8]!r}" if start else "it is empty"
