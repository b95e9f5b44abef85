"""How a result records the lens that it was read through."""

from dataclasses import dataclass
from pathlib import Path

from ember import EmberError, Site
from ember.formats import hub
from ember.formats.json_files import Json
from ember.formats.lenses.files import write_jacobian
from ember.formats.lenses.lens import Kind, LoadedLens
from ember.formats.recorded_paths import recorded_path


@dataclass(frozen=True)
class LensRecord:
    """A lens as a result records it. `path` is None until a result of a fitted lens is saved."""

    kind: Kind
    #: The sites that it has no matrix for.
    unread: list[Site]
    sha256: str
    path: str | None
    hub_name: str | None


class HeldLens(str):
    """The hash of a lens that is in memory. Like a recorded path, it is written as its text."""

    lens: LoadedLens


def describe_lens(lens: LoadedLens, unread: list[Site]) -> Json:
    if lens.path is None:
        held = HeldLens(lens.sha256)
        held.lens = lens
        return vars(LensRecord(lens.kind, unread, held, None, None))
    name, path = hub.origin_of(lens.path), recorded_path(lens.path)
    return vars(LensRecord(lens.kind, unread, lens.sha256, path, str(name) if name else None))


def keep_beside(described: Json, result: Path) -> None:
    """See that a lens has a file of its own. One that is only in memory goes beside the result."""
    if isinstance(held := described["sha256"], HeldLens):
        write_jacobian(path := result.with_name(f"lens-{held[:12]}.pt"), held.lens)
        described["path"] = recorded_path(path)
    elif described["path"] and described["path"].file.resolve() == result.resolve():
        raise EmberError(f"writing {result} would overwrite its own lens: choose another name")
