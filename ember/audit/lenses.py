"""`load_lens`, and how a replay finds the lens of a result again."""

import os

from ember import EmberError
from ember.audit.loading import as_result
from ember.formats import hub
from ember.formats.hub_names import parse_any_name
from ember.formats.json_files import Json, start_of
from ember.formats.lenses.files import read_lens
from ember.formats.lenses.finding import find_lens
from ember.formats.lenses.lens import LoadedLens
from ember.records.documents import ALTERED
from ember.research.jobs.fit_lens import FittedLens, as_loaded
from ember.research.lenses.record import HeldLens


def load_lens(source: str | os.PathLike[str]) -> LoadedLens | FittedLens:
    """Read a Jacobian or tuned lens, for `logit_lens`. It needs no torch, and runs no pickle.

    Args:
        source: A Jacobian lens's `.pt` file, a tuned lens's folder, or the `.json` file that a
            fitted lens's `save` wrote. Or one of those on the hub, as "owner/repo:path", or
            "spaces/owner/repo:path" in a Space.

    Returns:
        A `LoadedLens`, or for a `.json` file the `FittedLens` that was saved.
    """
    if not start_of(path := find_lens(source)).startswith(b"{"):
        return read_lens(path)
    if not isinstance(result := as_result(path), FittedLens):
        raise EmberError(
            f"{path} is a result of {result.origin.job}, and a lens is one of fit_lens"
        )
    if result.origin.is_altered:
        raise EmberError(f"{path}: {ALTERED}")
    return result


def recorded_lens(described: Json) -> LoadedLens:
    """Finds a result's lens. It looks only on this machine, and downloads nothing."""
    if isinstance(sha256 := described["sha256"], HeldLens):
        return sha256.lens
    name, path = parse_any_name(described["hub_name"] or ""), described["path"]
    places = name and hub.cached(name), path and path.file
    if not (found := next((each for each in places if each and os.path.isfile(each)), None)):  # noqa: PTH113
        fetch = f", or fetch it with load_lens({str(name)!r})" if name else ""
        raise EmberError(f"the lens {path} is not on this machine: put it beside the result{fetch}")
    if (lens := as_loaded(load_lens(found))).sha256 != sha256:
        raise EmberError(
            f"{found} is not the result's lens: its hash is {lens.sha256}, not {sha256}"
        )
    return lens
