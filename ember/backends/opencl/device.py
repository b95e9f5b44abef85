"""One OpenCL device: its queue, its memory, and the kernels compiled for it."""

import ctypes
import os
import re
import sqlite3
import threading
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ember._launch import launch_all
from ember.backends.opencl import driver
from ember.errors import EmberError

PAGE = 64  # The positions in a page of the cache.
TILE = 16  # The rows of a matrix that are packed together.

_NEEDED = {
    "subnormal numbers": cl.device_fp_config.DENORM,
    "infinities and NaN": cl.device_fp_config.INF_NAN,
    "rounding to nearest": cl.device_fp_config.ROUND_TO_NEAREST,
    "correctly rounded division": cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT,
}


class Memory:
    """A buffer on a device. It counts as used until nothing refers to it."""

    def __init__(self, buffer: cl.Buffer, sizes: dict[int, int]) -> None:
        self.buffer, self.handle, self.size = buffer, buffer.int_ptr, buffer.size
        self._sizes = sizes
        sizes[self.handle] = self.size

    def __del__(self) -> None:
        self._sizes.pop(self.handle, None)


class DeviceKernel(NamedTuple):
    handle: int
    items: int  # in a work group


class Transfer(NamedTuple):
    """`host` and as many bytes of `memory`, from `offset` on."""

    host: NDArray[Any]
    memory: Memory
    offset: int = 0


class Device:
    """An open device. Everything runs in order on its one queue, which threads may share."""

    def __init__(self, raw: cl.Device) -> None:
        self.name, self.is_cpu = raw.name.strip(), driver.is_cpu(raw)
        self.description = {
            "name": self.name,
            "platform": raw.platform.name.strip(),
            "driver": raw.driver_version.strip(),
        }
        for what, flag in _NEEDED.items():
            if not raw.single_fp_config & flag:
                raise EmberError(f"{self.name} cannot give the CPU's bits: it lacks {what}")
        self.max_items: int = raw.max_work_group_size
        self.largest_buffer: int = raw.max_mem_alloc_size
        self._capacity: int = raw.global_mem_size
        #: NVIDIA's compute capability, such as 90, which says what inline PTX may use. Or 0.
        self.ptx = 0
        extensions = "" if os.environ.get("EMBER_PLAIN_KERNELS") == "1" else raw.extensions
        if "cl_nv_device_attribute_query" in extensions:
            self.ptx = 10 * raw.compute_capability_major_nv + raw.compute_capability_minor_nv
        self._options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"]
        if "cl_khr_integer_dot_product" in extensions and raw.version.startswith("OpenCL 3"):
            self._options.append("-cl-std=CL3.0")  # Without it, the extension stays hidden.
        self._context = cl.Context([raw])
        self._queue = cl.CommandQueue(self._context)
        self._sizes: dict[int, int] = {}
        self._programs: dict[str, cl.Program] = {}
        self._kernels: dict[tuple[str, str], cl.Kernel] = {}
        self._lock = threading.Lock()  # A kernel holds its arguments until it is enqueued.
        loader = ctypes.CDLL(cl._cl.__file__)
        self._set_argument, self._enqueue = (
            ctypes.cast(function, ctypes.c_void_p).value or 0
            for function in (loader.clSetKernelArg, loader.clEnqueueNDRangeKernel)
        )

    def calling(self, doing: str) -> AbstractContextManager[None]:
        return driver.calling(self.name, doing)

    def spare_bytes(self) -> int:
        """The device's free memory. OpenCL does not say what other processes use."""
        return self._capacity - sum(self._sizes.copy().values())

    def require_memory(self, n_bytes: int, what: str) -> None:
        if n_bytes > (spare := self.spare_bytes()):
            raise driver.DeviceMemoryError(
                f"not enough memory on {self.name}: {what} need {n_bytes / 1e6:,.0f} MB, "
                f"and it has {spare / 1e6:,.0f} MB more"
            )

    def allocate(self, n_bytes: int, what: str) -> Memory:
        self.require_memory(n_bytes, what)
        if n_bytes > self.largest_buffer:
            raise driver.DeviceMemoryError(
                f"not enough memory on {self.name}: {what} need {n_bytes / 1e6:,.0f} MB in one "
                f"piece, and its driver allows {self.largest_buffer / 1e6:,.0f} MB"
            )
        with driver.calling(self.name, f"making room for {what}", allocating=True):
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(n_bytes, 16))
            # Drivers find the memory only at the first use, so make that now.
            cl.enqueue_fill_buffer(self._queue, buffer, np.zeros(1, np.uint32), 0, 4).wait()
        return driver.spared_by_forks(Memory(buffer, self._sizes))

    def has_room(self, n_bytes: int) -> bool:
        """Try to allocate so much. Nothing else shows what the display and other processes use."""
        held = []
        try:
            self.require_memory(n_bytes, "a trial")
            for start in range(0, n_bytes, self.largest_buffer):
                held.append(self.allocate(min(self.largest_buffer, n_bytes - start), "a trial"))
        except driver.DeviceMemoryError:
            return False
        return True

    def at_least(self, n_bytes: int, old: Memory | None, what: str) -> Memory:
        """`old` if it has `n_bytes`, and otherwise new memory, without the old contents."""
        return old if old and old.size >= n_bytes else self.allocate(n_bytes, what)

    def write(self, transfers: Iterable[Transfer]) -> None:
        with self.calling("receiving values"):
            _wait(
                cl.enqueue_copy(self._queue, memory.buffer, host, dst_offset=at, is_blocking=False)
                for host, memory, at in transfers
                if host.size
            )

    def read(self, transfers: Iterable[Transfer]) -> None:
        with self.calling("sending values back"):
            _wait(
                cl.enqueue_copy(self._queue, host, memory.buffer, src_offset=at, is_blocking=False)
                for host, memory, at in transfers
                if host.size
            )

    def copy(self, target: Memory, source: Memory) -> None:
        """Copy all of `source` to the start of `target`."""
        with self.calling("copying memory"):
            cl.enqueue_copy(
                self._queue, target.buffer, source.buffer, byte_count=source.size
            ).wait()

    def kernel(self, name: str, items: int, sources: list[str], **macros: int) -> DeviceKernel:
        """A kernel, compiled on first use. `sources` name files of kernels/ or headers of simd/."""
        common = {"PAGE": PAGE, "TILE": TILE, "PTX": self.ptx, "ON_CPU": self.is_cpu, "FAST": 0}
        source = _definitions(common | macros) + _text(tuple(sources))
        if (source, name) not in self._kernels:
            if items > self.max_items:
                raise EmberError(
                    f"{self.name} allows work groups of {self.max_items}, and ember needs {items}"
                )
            with self.calling(f"compiling {name}"), self._lock:
                try:
                    if source not in self._programs:
                        self._programs[source] = self._compiled(source)
                    self._kernels.setdefault(
                        (source, name), cl.Kernel(self._programs[source], name)
                    )
                except (OSError, sqlite3.Error) as error:
                    raise EmberError(
                        f"pyopencl cannot use its cache ({error}): set XDG_CACHE_HOME to a folder "
                        "that you can write to, or PYOPENCL_NO_CACHE to 1"
                    ) from error
        return DeviceKernel(self._kernels[source, name].int_ptr, items)

    def _compiled(self, source: str) -> cl.Program:
        program = cl.Program(self._context, source)
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build(self._options)
        return program

    def run(self, words: NDArray[np.int64]) -> None:
        """Run launches, in the form that _launch.pyx reads, and wait until they have ended."""
        with self.calling("running kernels"):
            with self._lock:
                status = launch_all(self._set_argument, self._enqueue, self._queue.int_ptr, words)
            self._queue.finish()
        if status:
            raise driver.failure(self.name, "starting a kernel", status)


def _wait(events: Iterable[cl.Event]) -> None:
    for event in list(events)[::-1]:  # The last ends last.
        event.wait()


def _definitions(macros: Mapping[str, int]) -> str:
    return "".join(f"#define {name} {value:d}\n" for name, value in macros.items())


@cache
def _text(sources: tuple[str, ...]) -> str:
    """The sources as one text, since a driver's cache would miss a change to an included file."""
    names = "prelude", "formulas.h", *sources
    paths = (f"simd/{n}" if n.endswith(".h") else f"backends/opencl/kernels/{n}.cl" for n in names)
    text = "\n".join(files("ember").joinpath(path).read_text("utf-8") for path in paths)
    return re.sub(r"^#(include .*|pragma once)$", "", text, flags=re.MULTILINE)


@cache
def _opened(raw: cl.Device) -> Device:
    with driver.calling(raw.name.strip(), "starting"):
        return driver.spared_by_forks(Device(raw))


def open_device(wanted: str | int | None) -> Device:
    """Open a device once, so that the models on it share its queue and its kernels."""
    return _opened(driver.choose_device(wanted))
