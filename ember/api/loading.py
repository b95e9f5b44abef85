"""Opens a model's files on a backend, and tells another process how to open the same."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from ember.api.reader import Reader
from ember.backends.cpu import kernels as cpu
from ember.backends.cpu.backend import NativeBackend
from ember.backends.cpu.numa import NumaMode, place
from ember.backends.cpu.program import CpuSettings
from ember.backends.protocol import PRECISIONS, Backend, Precision
from ember.errors import EmberError, one_of, whole_number
from ember.extras import require
from ember.formats.gguf_reader import GGUFFile, open_gguf
from ember.formats.mapped_file import Stamp
from ember.levels import choose_level
from ember.models import build_plan
from ember.plan.plan import Plan
from ember.plan.values import HasFields
from ember.records.identity import ModelIdentity
from ember.version import ARITHMETIC_VERSION

if TYPE_CHECKING:
    from ember.api.adapters import AdapterHandle
    from ember.api.projector import Projector
    from ember.formats.lora.adapter import Adapter
    from ember.formats.ollama_store import OllamaChats
    from ember.formats.sae.sae import SAE, SAEHandle

BackendFor = Callable[[Plan], Backend]
GpuLayers = int | Literal["auto"]


class Backends(NamedTuple):
    """What makes the backend of the model, and of its encoders, which always stay on the CPU."""

    for_model: BackendFor
    for_encoders: BackendFor


class BackendOptions(NamedTuple):
    """The arguments of `load` that say how a file is run, as they were given."""

    threads: int | None
    precision: Precision
    backend: str
    numa: NumaMode | None
    packed: bool
    n_gpu_layers: GpuLayers | None = None
    device: str | int | None = None
    long_rope: bool = False

    def backends(self) -> Backends:
        """Check the options, and return the functions that make backends with them."""
        one_of("precision", self.precision, PRECISIONS)
        one_of("backend", self.backend, ("native", "reference"))
        offloading = self._is_offloading()
        level = choose_level()
        # Load the kernels before counting threads, since loading OpenMP may confine those.
        kernels = cpu.load_kernels(level) if self.backend == "native" else None
        placement = place(self.numa)
        threads = cpu.choose_threads(self.threads, frozenset().union(*placement.cpus))
        if kernels is not None:
            settings = CpuSettings(kernels, threads, placement, self.precision, self.packed)

            def on_cpu(plan: Plan) -> Backend:
                return NativeBackend(plan, settings)

            return Backends(self._on_device(settings) if offloading else on_cpu, on_cpu)
        if offloading:
            raise EmberError("the reference backend runs on the CPU, and takes no n_gpu_layers")
        if self.precision == "fast":
            raise EmberError('the reference backend is float64, and has no precision "fast"')
        from ember.backends.reference import ReferenceBackend

        return Backends(ReferenceBackend, ReferenceBackend)

    def _is_offloading(self) -> bool:
        layers, device = self.n_gpu_layers, self.device
        if isinstance(device, str) and not device.strip():
            raise EmberError("device must be part of a name or a number, and not empty")
        if not isinstance(device, str | None):
            whole_number("device, if it is no name,", device, 0)
        if layers is None and device is not None:
            raise EmberError('a device is named, but not n_gpu_layers: give a number, or "auto"')
        if layers is None or isinstance(layers, str):
            if layers not in (None, "auto"):
                raise EmberError(f'n_gpu_layers must be a whole number or "auto", not {layers!r}')
            return layers == "auto"
        return whole_number("n_gpu_layers", layers, -1) != 0

    def _on_device(self, settings: CpuSettings) -> BackendFor:
        require("pyopencl", "gpu", "n_gpu_layers")
        from ember.backends.opencl.device import open_device
        from ember.backends.opencl.offload import offload

        layers, device = self.n_gpu_layers, open_device(self.device)
        assert layers is not None
        return lambda plan: offload(plan, layers, device, settings)


class LoadedModel(HasFields):
    """Everything behind a `Model`: its file, its backend and its reader of prompts."""

    options: BackendOptions
    file: GGUFFile
    identity: ModelIdentity
    backend: Backend
    projector: Projector | None
    reader: Reader
    #: The SAEs that were spliced in, sorted by layer.
    saes: tuple[SAE, ...] = ()
    #: The backend without those SAEs, if there are any.
    plain_backend: Backend | None = None

    def with_saes(self, saes: Sequence[SAE]) -> LoadedModel:
        if not saes:
            return self
        from ember.formats.sae.transcoders import require_whole
        from ember.plan.transforms.splice import spliced

        require_whole(saes, self.backend.plan.info.n_layers)
        return replace(
            self,
            backend=self.backend.extended(spliced(self.backend.plan, saes)),
            reader=copy.copy(self.reader),
            saes=tuple(sorted((*self.saes, *saes), key=lambda each: each.layer)),
            plain_backend=self.plain_backend or self.backend,
        )

    def with_adapter(self, adapter: Adapter) -> LoadedModel:
        """Add an adapter. Any SAEs are spliced in again, so that they read the adapted model."""
        from ember.plan.transforms.adapt import adapted

        plain = self.without_saes()
        plain = replace(plain, backend=plain.backend.extended(adapted(plain.backend.plan, adapter)))
        return plain.with_saes(self.saes)

    def without_saes(self) -> LoadedModel:
        backend, reader = self.plain_backend or self.backend, copy.copy(self.reader)
        return replace(self, backend=backend, reader=reader, saes=(), plain_backend=None)

    @property
    def identities(self) -> list[ModelIdentity]:
        return [self.identity, *([self.projector.identity] if self.projector else [])]

    def handle(self) -> ModelHandle:
        from ember.api.adapters import AdapterHandle

        files = (_File(each.path, each.stamps, each.sha256) for each in self.identities)
        saes = tuple(sae.handle() for sae in self.saes)
        adapters = (
            AdapterHandle(each.path, each.strength, each.fingerprint)
            for each in self.backend.plan.adapters
        )
        chats = self.reader.ollama_chats
        return ModelHandle(
            ARITHMETIC_VERSION, self.options, tuple(files), saes, tuple(adapters), chats
        )


def open_model(
    path: Path,
    mmproj: Path | None,
    options: BackendOptions,
    backends: Backends,
    chats: OllamaChats | None = None,
) -> LoadedModel:
    file, projector = open_gguf(path), None
    plan = build_plan(file, options.long_rope)
    if mmproj is not None:
        from ember.api.projector import Projector

        projector = Projector(open_gguf(mmproj), plan.info, backends.for_encoders)
        plan = replace(plan, encoder_sites=projector.encoder.plan.sites)
    reader = Reader(file, plan.info, projector, chats)
    return LoadedModel(
        options, file, ModelIdentity(file), backends.for_model(plan), projector, reader
    )


class _File(NamedTuple):
    path: Path
    stamps: tuple[Stamp, ...]
    sha256: str


class ModelHandle(NamedTuple):
    """What another process needs to open the same model, and to know that it did."""

    arithmetic_version: int
    options: BackendOptions
    files: tuple[_File, ...]  # The model, and any projector.
    saes: tuple[SAEHandle, ...] = ()
    adapters: tuple[AdapterHandle, ...] = ()
    chats: OllamaChats | None = None

    def open(self, who: str) -> LoadedModel:
        """Open the model and check that it is the same. `who` names the process in errors."""
        if self.arithmetic_version != ARITHMETIC_VERSION:
            raise EmberError(
                f"{who} has an ember with arithmetic version {ARITHMETIC_VERSION}, "
                f"not {self.arithmetic_version}"
            )
        backends, (model, *projector) = self.options.backends(), self.files
        try:
            mmproj = projector[0].path if projector else None
            loaded = open_model(model.path, mmproj, self.options, backends, self.chats)
        except EmberError as error:
            raise EmberError(f"{who} needs the model at the same path: {error}") from error
        for expected, found in zip(self.files, loaded.identities, strict=True):
            if found.stamps == expected.stamps:  # The very file, so it need not be read again.
                found.sha256 = expected.sha256
            if found.sha256 != expected.sha256:
                raise EmberError(
                    f"{who} has another model at {found.path}: its SHA-256 is {found.sha256}, "
                    f"not {expected.sha256}"
                )
        for adapter in self.adapters:
            loaded = loaded.with_adapter(adapter.open(loaded.backend.plan, who))
        return loaded.with_saes([sae.open(who) for sae in self.saes])
