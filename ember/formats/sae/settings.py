"""A configuration file's values, with their types checked."""

from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from ember.errors import EmberError
from ember.formats.json_files import Json, read_json
from ember.formats.output import as_input

Kind = TypeVar("Kind")


def _read_yaml(path: Path) -> Json:
    import yaml

    try:
        values = yaml.safe_load(as_input(path).read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise EmberError(f"cannot read {path}: {' '.join(str(error).split()):.300}") from error
    if not isinstance(values, dict):
        raise EmberError(f"{path} must hold names with values, as in model_kind: transcoder_set")
    return values


class StoredSettings:
    def __init__(self, path: Path, values: Json) -> None:
        self._path, self.values = path, values

    @classmethod
    def read(cls, path: Path) -> "StoredSettings":
        return cls(path, read_json(as_input(path)))

    @classmethod
    def read_if_there(cls, path: Path) -> "StoredSettings":
        """JSON or YAML. A file that is not there has no values."""
        if not path.exists():
            return cls(path, {})
        return cls.read(path) if path.suffix == ".json" else cls(path, _read_yaml(path))

    def error(self, problem: str) -> EmberError:
        return EmberError(f"{self._path}: {problem}")

    def get(self, kind: type[Kind], *names: str) -> Kind | None:
        """The value of the first of `names` that is there and is not null."""
        for name in names:
            if (value := self.values.get(name)) is not None:
                if type(value) is not kind:
                    raise self.error(f"{name} must be of type {kind.__name__}, not {value!r:.100}")
                return value
        return None

    def number(self, name: str) -> float | None:
        """A writer may have dropped the point of a whole number."""
        value = self.values.get(name)
        if value is not None and (type(value) not in (int, float) or not abs(value) < 1e30):
            raise self.error(f"{name} must be a finite number, not {value!r:.100}")
        return None if value is None else float(value)

    def one_of(self, name: str, known: Collection[str], default: str | None = None) -> str:
        if (value := self.get(str, name) or default) is None:
            raise self.error(f"it lacks {name}, which is one of {', '.join(known)}")
        if value not in known:
            raise self.error(
                f"the {name} {value!r:.100} is unknown: ember reads {', '.join(known)}"
            )
        return value

    def if_stated(self, name: str, known: Collection[str]) -> str | None:
        """A setting that must be one of those `known`, or None if it is left out."""
        return None if self.get(str, name) is None else self.one_of(name, known)

    def section(self, name: str) -> "StoredSettings":
        return StoredSettings(self._path, self.get(dict, name) or {})

    def k(self, n_features: int) -> int:
        k = self.get(int, "k")
        if k is None or not 1 <= k <= n_features:
            raise self.error(f"k must be from 1 to {n_features}, not {k}")
        return k

    def require_size(self, name: str, size: int) -> None:
        if (stated := self.get(int, name)) and stated != size:
            raise self.error(f"{name} is {stated}, but the weights have {size}")
