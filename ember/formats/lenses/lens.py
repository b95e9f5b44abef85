"""A lens's matrices, wherever they came from, and what is known of the model that they are for."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ember.errors import EmberError
from ember.formats.mapped_file import MappedFile
from ember.formats.tensors import Floats
from ember.formats.torch_file import TorchTensor

Kind = Literal["jacobian", "tuned"]


@dataclass(frozen=True)
class Marks:
    """A few of a model's weights, by which the model is known again at any quantization."""

    #: By the name of each norm, the start of its gains, which no quantization changes.
    gains: dict[str, list[float]]
    #: By the names of some matrices, the start of a row.
    rows: dict[str, list[float]]
    #: The hash and the strength of each adapter.
    adapters: list[str]


class Fitting(NamedTuple):
    """What a lens's file says of its model and its fit. None is not known."""

    width: int
    n_layers: int | None = None
    name: str | None = None
    marks: Marks | None = None
    n_prompts: int | None = None


class Translator(NamedTuple):
    """The matrix is [out, in], and is stored as `n_summed` times itself."""

    matrix: TorchTensor
    bias: TorchTensor | None = None
    n_summed: int = 1


@dataclass(frozen=True, eq=False, repr=False)
class LoadedLens:
    """A Jacobian or tuned lens, for `logit_lens`. `load_lens` makes it.

    Attributes:
        kind: "jacobian", which turns a stream h into J h, or "tuned", which gives h + A h + b.
        path: The file that it was read from.
    """

    kind: Kind
    path: Path | None
    fitting: Fitting
    #: The translators, by how many layers have run before the stream that each one reads.
    translators: Mapping[int, Translator]
    _file: MappedFile | None = None
    #: Reads `path` again, in another process.
    _reader: Callable[[Path], "LoadedLens"] | None = None

    def __repr__(self) -> str:
        source = f", from {self.path}" if self.path else ""
        return f"<{self.kind} lens of {len(self.sites)} site(s), {self.fitting.width} wide{source}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._reader is None:
            return super().__reduce_ex__(protocol)
        return _read_again, (self._reader, self.path, self.sha256)

    @property
    def sites(self) -> list[str]:
        """The sites that it has a matrix for, such as "8:after_layer"."""
        return [f"{n - 1}:after_layer" if n else "0:before_layer" for n in sorted(self.translators)]

    @property
    def n_prompts(self) -> int | None:
        """How many prompts it was fitted on, if its file says."""
        return self.fitting.n_prompts

    def arrays(self, site: str) -> tuple[Floats, Floats | None]:
        """The matrix for one of `sites`, float32 [out, in], and a tuned lens's bias."""
        if site not in self.sites:
            raise EmberError(f"this lens has no matrix for {site!r}, only for {self.sites}")
        stored, bias, count = self.translators[sorted(self.translators)[self.sites.index(site)]]
        matrix = stored.floats() if count == 1 else stored.floats() / np.float32(count)
        found = matrix, None if bias is None else bias.floats()
        self.require_unchanged()
        return found

    def require_unchanged(self) -> None:
        if self._file:
            self._file.require_unchanged()

    @cached_property
    def sha256(self) -> str:
        """A hash of the kind, the sites and the float32 values, the same in any form of file."""
        running = hashlib.sha256(" ".join([self.kind, *self.sites]).encode())
        for site in self.sites:
            for array in (each for each in self.arrays(site) if each is not None):
                if not np.isfinite(array).all():
                    raise EmberError(f"the lens's values for {site} are not finite in float32")
                running.update(array.data)
        self.require_unchanged()
        return running.hexdigest()


def _read_again(reader: Callable[[Path], LoadedLens], path: Path, sha256: str) -> LoadedLens:
    if (lens := reader(path)).sha256 != sha256:
        raise EmberError(f"{path} has been replaced by another lens")
    return lens
