"""What macOS says of its CPU. It has no /proc or /sys, so these come from sysctl."""

import ctypes
import sys


def _sysctl(name: str) -> bytes:
    """The value of a sysctl name. It is empty if the name is unknown, or outside macOS."""
    if sys.platform != "darwin":
        return b""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    ask = ctypes.CDLL(None).sysctlbyname
    failed = ask(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _text(name: str) -> str:
    return _sysctl(name).rstrip(b"\0").decode(errors="replace")


def performance_cores() -> int:
    """The physical cores, less any efficiency cores. On another system the count is 0."""
    # Level 0 is the fastest. Early systems name no levels, and Intel's Macs may have none.
    later = range(1, _number("hw.nperflevels"))
    fast = [0, *(n for n in later if _text(f"hw.perflevel{n}.name") not in ("", "Efficiency"))]
    return sum(_number(f"hw.perflevel{n}.physicalcpu") for n in fast) or _number("hw.physicalcpu")


def cpu_brand() -> str:
    """The CPU's name, such as "Apple M2 Pro". It is empty on another system."""
    return _text("machdep.cpu.brand_string")
