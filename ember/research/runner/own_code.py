"""Notices when the user's code keeps something on a worker, where the caller cannot see it."""

import hashlib
import inspect
import io
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, ModuleType

import numpy as np

from ember import EmberError, ModelInfo

_NOT_THE_USERS = {"ember", "numpy", *sys.stdlib_module_names}
_CLASS_VARIABLES = (FunctionType, list, dict, set, np.ndarray, int, float)


def _is_users(part: object) -> bool:
    if isinstance(part, partial):
        return _is_users(part.func)
    defined = part if isinstance(part, FunctionType | type) else type(part)
    return str(defined.__module__).partition(".")[0] not in _NOT_THE_USERS


class _Finder(pickle.Pickler):
    """Finds the user's code in a job. Pickling visits every part of it, however nested."""

    def __init__(self, job: object) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, object] = {}
        self.dump(job)

    def persistent_id(self, part: object) -> int | None:
        if _is_users(part):
            self.found[id(part)] = part
            return 0
        return 0 if isinstance(part, FunctionType | type) else None


class _State(pickle.Pickler):
    """Hashes a user's code by its variables, since a plain pickle has only a function's name."""

    def __init__(self, code: object) -> None:
        super().__init__(written := io.BytesIO())
        self.fast = True  # Equal values then have equal bytes, whichever objects hold them.
        self._seen: dict[int, object] = {}
        # An open file, say, cannot be pickled. What came before it still counts.
        with suppress(Exception):
            self.dump(code)
        self.digest = hashlib.sha256(written.getbuffer()).digest()

    def persistent_id(self, part: object) -> object:
        if id(part) in self._seen or isinstance(part, ModuleType | ModelInfo):
            return 0
        if is_users := _is_users(part):
            self._seen[id(part)] = part
        if not isinstance(part, FunctionType | type):
            return None
        if not is_users:
            return 0
        # A library's classes and functions are left out, since they only keep caches.
        if isinstance(part, type):
            # Pickling adds __slotnames__ to a class.
            shared = {**vars(part), "__slotnames__": None} if hasattr(part, "on_site") else {}
            kept = (each for each in shared.values() if isinstance(each, _CLASS_VARIABLES))
            return [part.__bases__, *kept]
        enclosed, named, *_ = inspect.getclosurevars(part)
        own = [
            each
            for each in named.values()
            if not isinstance(each, FunctionType) or each.__module__ == part.__module__
        ]
        return [*enclosed.values(), part.__defaults__, *own]


@contextmanager
def keeping_nothing(job: object) -> Iterator[None]:
    """Raise if a hook, class or metric of the user's in `job` is not left as it was found."""
    before = [(code, _State(code).digest) for code in _Finder(job).found.values()]
    yield
    for code, digest in before:
        if _State(code).digest != digest:
            raise EmberError(
                f"with scheduler=, {code!r:.100} changes its own variables, and what it keeps "
                "there would stay on the workers: run the whole job in this process. If it only "
                "carries values from one site to the next, remove them after use, as with pop"
            )
