"""Finds OpenCL's devices, turns the driver's errors into ember's, and keeps forks away from it."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import pyopencl as cl

from ember.errors import EmberError

T = TypeVar("T")

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
# These make CPUs and GPUs. Whoever names one means the GPU, and must not be given the CPU.
_MAKERS_OF_BOTH = ("amd", "intel")
_STATUS_NAMES = {code: name for name, code in vars(cl.status_code).items() if name.isupper()}

_process: int | None = None  # The id of the process that started the driver.
_owners = weakref.WeakSet[object]()


class DeviceMemoryError(EmberError):
    """The device has no room for something."""


def require_own_process() -> None:
    global _process
    if (_process := _process or os.getpid()) != os.getpid():
        raise EmberError(
            "this process is a fork of one that used OpenCL, whose drivers do not survive a fork: "
            'start workers with multiprocessing\'s "spawn", or load the model here without a GPU'
        )


def spared_by_forks(owner: T) -> T:
    """A forked child never frees what `owner` holds, since even that calls the driver."""
    _owners.add(owner)
    return owner


def _spare_all() -> None:
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


os.register_at_fork(after_in_child=_spare_all)


def failure(
    who: str, doing: str, status: int, details: str = "", allocating: bool = False
) -> EmberError:
    # Anywhere else, OUT_OF_RESOURCES may be a kernel's fault.
    if status in _OUT_OF_MEMORY or (allocating and status == cl.status_code.OUT_OF_RESOURCES):
        return DeviceMemoryError(f"not enough memory on {who} while {doing}: lower n_gpu_layers")
    cause = " ".join(details.split()) or f"OpenCL's error {status}, {_STATUS_NAMES.get(status)}"
    return EmberError(f"{who} failed while {doing}: {cause:.600}")


@contextmanager
def calling(who: str, doing: str, allocating: bool = False) -> Iterator[None]:
    """Turn the driver's errors into ember's. Every use of the driver happens in this context."""
    require_own_process()
    try:
        yield
    except cl.Error as error:
        raise failure(who, doing, error.code, str(error), allocating) from error


def all_devices() -> list[cl.Device]:
    """The devices, in the order of their numbers. A platform without a device is passed over."""
    with calling("OpenCL", "listing its devices"):
        try:
            platforms = cl.get_platforms()
        except cl.Error as error:
            if error.code != cl.status_code.PLATFORM_NOT_FOUND_KHR:
                raise
            return []
        return [device for platform in platforms for device in platform.get_devices()]


def is_cpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU)


def summary(device: cl.Device) -> str:
    kind, size = "CPU" if is_cpu(device) else "GPU", device.global_mem_size / 1e9
    return f"{device.name.strip()} ({device.platform.name.strip()}; {kind}, {size:.1f} GB)"


def choose_device(wanted: str | int | None) -> cl.Device:
    """Find a device by its number or part of a name. A GPU with its own memory is preferred."""
    if not (devices := all_devices()):
        raise EmberError(
            "no OpenCL driver with a device is installed: install the GPU maker's, "
            "and see that `ember info` lists the device"
        )

    def is_wanted(number: int, device: cl.Device) -> bool:
        if isinstance(wanted, str):
            if is_cpu(device) and wanted.strip().casefold() in _MAKERS_OF_BOTH:
                return False
            names = device.name, device.platform.name, device.platform.vendor
            return any(wanted.casefold() in name.casefold() for name in names)
        return not is_cpu(device) if wanted is None else number == wanted

    if not (found := [each for number, each in enumerate(devices) if is_wanted(number, each)]):
        listed = "; ".join(f"{number}: {summary(each)}" for number, each in enumerate(devices))
        problem = f"there is no OpenCL device {wanted!r}"
        if wanted is None:
            problem = "OpenCL has no GPU here, and a CPU device is used only when it is named"
        raise EmberError(f"{problem}. The devices are {listed}")
    return min(found, key=lambda d: (is_cpu(d), d.host_unified_memory, -d.global_mem_size))
