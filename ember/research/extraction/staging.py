"""The folder beside the output in which a run is built, and from which a killed run resumes.

OUT.partial/.ember      marks the folder as ember's, and lists the run's arrays
OUT.partial/job.json    what the run is
OUT.partial/done/N      the shard that begins at row N is on disk, with its bytes' hashes
OUT.partial/pieces/     each shard's part of the sparse arrays, which are joined at the end
OUT.partial/run/        becomes OUT, by one rename
"""

import fcntl
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from ember.errors import EmberError
from ember.formats.json_files import Json, read_json, write_json
from ember.formats.mapped_file import hex_sha256
from ember.plan.values import Floats
from ember.research.extraction.sparse import ENTRY, Entries

T = TypeVar("T")

_MARK = ".ember"
# What ember writes besides the arrays. The last are the drafts that a kill can leave.
_OWN_FILES = (
    r"job\.json|done/\d+|(run|rows)/(samples|tokenization|positions|fields)\.jsonl"
    r"|run/(config\.toml|(manifest|report|checksums)\.json)|(\w+/)?\.ember-\w{16}\.part"
)


class Written(NamedTuple):
    """Bytes of an array's file."""

    name: str
    start: int
    size: int
    sha256: str


class StagingDir:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.run, self._done = folder / "run", folder / "done"
        self._pieces = folder / "pieces"
        #: Where this call's input rows are written, before it is known whether it resumes.
        self.rows = folder / "rows"
        #: The last error that came from the caller's own code, and so is no failure to write.
        self.callers_error: OSError | None = None

    @contextmanager
    def callers_code(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.callers_error = error
            raise

    def from_callers_code(self, items: Iterable[T]) -> Iterator[T]:
        with self.callers_code():
            yield from items

    def claim(self) -> None:
        """Mark the folder as ember's, which it can only become while it is empty."""
        mark = self.folder / _MARK
        if not mark.is_file() and any(self.folder.iterdir()):
            raise EmberError(
                f"{self.folder} is in the way, and is no unfinished run that this ember began: "
                "move or delete it, or choose another output"
            )
        mark.touch()

    def clear(self, name: str = "") -> None:
        """Delete ember's own files under `name`, or everywhere, and the folders left empty."""
        mark = self.folder / _MARK
        arrays = "|".join(map(re.escape, mark.read_text().split()))
        own = re.compile(rf"{_OWN_FILES}|run/({arrays})|pieces/({arrays})/\d+")
        for folder, _, files in os.walk(self.folder / name, topdown=False):
            for path in (Path(folder, file) for file in files):
                if own.fullmatch(str(path.relative_to(self.folder))):
                    path.unlink()
            with suppress(OSError):
                Path(folder).rmdir()
        if list(self.folder.iterdir()) == [mark] and not name:
            mark.unlink()
            self.folder.rmdir()

    def _shards(self) -> list[Path]:
        """The file of each finished shard."""
        return [path for path in self._done.glob("*") if path.name.isdecimal()]

    def has_shards(self) -> bool:
        return self.run.is_dir() and bool(self._shards())

    def begin(
        self, job: Json, arrays: list[str], shapes: dict[str, tuple[int, ...]], may_resume: bool
    ) -> None:
        """Resume the same job, or lay out a new one. `shapes` has those `arrays` that are dense."""
        if self.has_shards():
            earlier = read_json(self.folder / "job.json")
            if differing := [key for key in job | earlier if job.get(key) != earlier.get(key)]:
                raise EmberError(
                    f"{self.folder} holds part of another extraction, which differs in "
                    f"{', '.join(differing)}: finish that one, delete it, or choose another output"
                )
            if may_resume:
                self._lay_out(shapes)
                self._forget_damaged_shards()
                return
        needed = 4 * sum(map(math.prod, shapes.values()))
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise EmberError(
                f"the arrays need {needed / 1e9:.1f} GB, "
                f"but {self.folder.parent} has {free / 1e9:.1f} GB free"
            )
        for name in ("done", "pieces", "run"):
            self.clear(name)
        (self.folder / _MARK).write_text("\n".join(arrays))
        self.run.mkdir(exist_ok=True)
        self._lay_out(shapes)
        write_json(self.folder / "job.json", job)
        self._done.mkdir(exist_ok=True)

    def _lay_out(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Write everything but the arrays' rows. Any rows that are there stay."""
        for path in list(self.rows.glob("*.jsonl")):
            path.replace(self.run / path.name)
        for name, shape in shapes.items():
            (self.run / name).parent.mkdir(exist_ok=True)
            (self.run / name).touch()
            with (self.run / name).open("r+b") as file:
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.truncate(file.tell() + 4 * math.prod(shape))
        for path in self.run.glob("*.jsonl"):
            with path.open("r+b") as file:
                _sync(file)

    def _forget_damaged_shards(self) -> None:
        """Unmark each shard whose bytes lack their hashes."""
        for path in self._shards():
            with suppress(EmberError, FileNotFoundError, KeyError, TypeError):
                if all(self._is_intact(Written(*each)) for each in read_json(path)["written"]):
                    continue
            path.unlink()

    def _is_intact(self, written: Written) -> bool:
        with (self.run / written.name).open("rb") as file:
            file.seek(written.start)
            return hex_sha256(file.read(written.size)) == written.sha256

    def write(self, name: str, first_row: int, rows: Floats) -> Written:
        """Write rows in place. A mapping would grow the process, and make a full disk a crash."""
        with (self.run / name).open("r+b") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            start = file.seek(first_row * rows[0].nbytes, os.SEEK_CUR)
            file.write(data := np.ascontiguousarray(rows, "<f4").data)
            _sync(file)
        return Written(name, start, data.nbytes, hex_sha256(data))

    def write_piece(self, name: str, first_row: int, entries: Entries) -> Written:
        piece = self._pieces / name / str(first_row)
        piece.parent.mkdir(parents=True, exist_ok=True)
        with piece.open("wb") as file:
            file.write(data := entries.tobytes())
            _sync(file)
        relative = os.path.relpath(piece, self.run)
        return Written(relative, 0, len(data), hex_sha256(data))

    def join_pieces(self, name: str) -> None:
        """Write a sparse array from its pieces, once every shard is done."""
        first_rows = sorted(int(path.name) for path in self._shards())
        pieces = [self._pieces / name / str(row) for row in first_rows]
        count = sum(piece.stat().st_size for piece in pieces) // ENTRY.itemsize
        (self.run / name).parent.mkdir(exist_ok=True)
        with (self.run / name).open("wb") as file:
            header = {"descr": ENTRY.descr, "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(piece.read_bytes() for piece in pieces)
            _sync(file)

    def mark_done(self, first_row: int, notes: Json, written: list[Written]) -> None:
        write_json(self._done / str(first_row), notes | {"written": written})

    def is_done(self, first_row: int) -> bool:
        return (self._done / str(first_row)).exists()

    def notes(self) -> Iterator[Json]:
        """The notes of each finished shard."""
        return map(read_json, self._shards())


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def staging_for(out: Path) -> Iterator[StagingDir]:
    """The locked staging folder for `out`. It is removed at the end unless it has finished work."""
    staging = StagingDir(out.with_name(f"{out.name}.partial"))
    try:
        staging.folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(staging.folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EmberError(f"another process is already extracting to {out}") from None
            staging.claim()
            try:
                staging.rows.mkdir(exist_ok=True)
                yield staging
            finally:
                with suppress(OSError):
                    staging.clear("rows" if staging.has_shards() else "")
        finally:
            os.close(lock)
    except OSError as error:
        if error is staging.callers_error:
            raise
        kept = "; finished shards are kept, so run it again" if staging.has_shards() else ""
        raise EmberError(f"cannot write {out}: {error.strerror or error}{kept}") from error
