"""Opens a model's files on a backend, and tells another process how to open the same."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ember.audit.identity import ModelIdentity
from ember.errors import EmberError, one_of
from ember.formats.gguf_reader import GGUFFile, open_gguf
from ember.formats.mapped_file import Stamp
from ember.levels import choose_level
from ember.media.projector import Projector
from ember.models import build_plan
from ember.plan.ops import Plan
from ember.prompts import PromptReader
from ember.runtime import cpu
from ember.runtime.backend import PRECISIONS, Backend, Precision
from ember.runtime.native import NativeBackend
from ember.runtime.numa import NumaMode, place
from ember.runtime.reference import ReferenceBackend
from ember.version import ARITHMETIC_VERSION

BackendFor = Callable[[Plan], Backend]


class Engine(NamedTuple):
    """The arguments of `load` that choose a backend, as they were given."""

    threads: int | None
    precision: Precision
    backend: str
    numa: NumaMode | None
    packed: bool

    def backends(self) -> BackendFor:
        one_of("precision", self.precision, PRECISIONS)
        one_of("backend", self.backend, ("native", "reference"))
        level, placement = choose_level(), place(self.numa)
        threads = cpu.choose_threads(self.threads, frozenset().union(*placement.cpus))
        if self.backend == "native":
            settings = cpu.load_kernels(level), threads, placement, self.precision, self.packed
            return lambda plan: NativeBackend(plan, *settings)
        if self.precision == "fast":
            raise EmberError('the reference backend is float64, and has no precision "fast"')
        return ReferenceBackend


@dataclass(frozen=True)
class Opened:
    engine: Engine
    file: GGUFFile
    identity: ModelIdentity
    backend: Backend
    projector: Projector | None
    reader: PromptReader

    @property
    def identities(self) -> list[ModelIdentity]:
        return [self.identity, *([self.projector.identity] if self.projector else [])]

    def reference(self) -> Reference:
        files = (_File(each.path, each.stamps, each.sha256) for each in self.identities)
        return Reference(ARITHMETIC_VERSION, self.engine, tuple(files))


def open_model(path: Path, mmproj: Path | None, engine: Engine, backend_for: BackendFor) -> Opened:
    file, projector = open_gguf(path), None
    plan = build_plan(file)
    if mmproj is not None:
        projector = Projector(open_gguf(mmproj), plan.info, backend_for)
        plan = replace(plan, encoder_sites=projector.encoder.plan.sites)
    reader = PromptReader(file, plan.info, projector)
    return Opened(engine, file, ModelIdentity(file), backend_for(plan), projector, reader)


class _File(NamedTuple):
    path: Path
    stamps: tuple[Stamp, ...]
    sha256: str


class Reference(NamedTuple):
    """What another process needs to open the same model, and to know that it did."""

    arithmetic_version: int
    engine: Engine
    files: tuple[_File, ...]  # The model, and any projector.

    def open(self, who: str) -> Opened:
        if self.arithmetic_version != ARITHMETIC_VERSION:
            raise EmberError(
                f"{who} has an ember with arithmetic version {ARITHMETIC_VERSION}, "
                f"not {self.arithmetic_version}"
            )
        backend_for, (model, *projector) = self.engine.backends(), self.files
        try:
            mmproj = projector[0].path if projector else None
            opened = open_model(model.path, mmproj, self.engine, backend_for)
        except EmberError as error:
            raise EmberError(f"{who} needs the model at the same path: {error}") from error
        for expected, found in zip(self.files, opened.identities, strict=True):
            if found.stamps == expected.stamps:  # The very file, so it need not be read again.
                found.sha256 = expected.sha256
            if found.sha256 != expected.sha256:
                raise EmberError(
                    f"{who} has another model at {found.path}: its SHA-256 is {found.sha256}, "
                    f"not {expected.sha256}"
                )
        return opened
