"""Notices when the user's code keeps something on a worker, where the caller cannot see it."""

import hashlib
import inspect
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, ModuleType

import numpy as np

from ember import EmberError, Experiment, ModelInfo
from ember.experiments.edits import Edit
from ember.experiments.function_hook import FunctionHook
from ember.research.measures import OfFunction

_CLASS_VARIABLES = (FunctionType, list, dict, set, np.ndarray, int, float)


def _is_users(kind: type) -> bool:
    return issubclass(kind, Experiment | Edit) and not kind.__module__.startswith("ember.")


class _Finder(pickle.Pickler):
    """Pickling visits every part of a job, however it is nested."""

    def __init__(self, job: object) -> None:
        super().__init__(io.BytesIO())
        self.found: dict[int, object] = {}
        self.dump(job)

    def persistent_id(self, part: object) -> int | None:
        if isinstance(part, FunctionHook | OfFunction) or _is_users(type(part)):
            self.found[id(part)] = part
            return 0
        return 0 if isinstance(part, FunctionType | type) else None


class _State(pickle.Pickler):
    """A function or class counts by its variables, since a plain pickle has only its name."""

    def __init__(self, code: object) -> None:
        super().__init__(written := io.BytesIO())
        self.fast = True  # Equal values then have equal bytes, whichever objects hold them.
        self._seen = {id(code)}
        with suppress(Exception):  # Such as for an open file. What came before it still counts.
            self.dump([type(code), vars(code)])
        self.digest = hashlib.sha256(written.getbuffer()).digest()

    def persistent_id(self, part: object) -> object:
        if id(part) in self._seen or isinstance(part, ModuleType | ModelInfo):
            return 0
        if not isinstance(part, FunctionType | type):
            return None
        self._seen.add(id(part))
        if isinstance(part, type):
            own = vars(part).values() if _is_users(part) else ()
            return [part.__bases__, *(each for each in own if isinstance(each, _CLASS_VARIABLES))]
        enclosed, named, *_ = inspect.getclosurevars(part)
        # A library's functions are left out, since its caches are not the user's findings.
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
            name = code.function if isinstance(code, OfFunction) else code
            raise EmberError(
                f"with scheduler=, {name!r} changes its own variables, and what it keeps there "
                "would stay on the workers: run the whole job in this process. If it only carries "
                "values from one site to the next, remove them once they are used, as with pop"
            )
