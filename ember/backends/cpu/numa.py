"""Decides which CPUs each thread may use on a machine with several memory nodes."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.backends.openmp import usable_cpus
from ember.errors import EmberError, one_of

NumaMode = Literal["distribute", "isolate", "numactl"]
MODES = ("distribute", "isolate", "numactl")

_MASK_BITS = 1024  # The C library's cpu_set_t.


class Placement(NamedTuple):
    """Thread i may use `cpus[i % len(cpus)]`, or with no entries whatever it inherited.

    With `fixed_rows`, a thread always gets the same weight rows, so the first run puts each page
    of the file on the node that goes on reading it.
    """

    cpus: tuple[frozenset[int], ...] = ()
    fixed_rows: bool = False

    def masks(self, threads: int) -> NDArray[np.uint8] | None:
        if not self.cpus:
            return None
        bits = np.zeros((threads, _MASK_BITS), bool)
        for thread in range(threads):
            bits[thread, list(self.cpus[thread % len(self.cpus)])] = True
        return np.packbits(bits, axis=1, bitorder="little")


ANYWHERE = Placement()


def _nodes(root: Path) -> list[frozenset[int]]:
    """The CPUs of each node. Linux writes them as "0-3,8-11"."""
    files = root.glob("sys/devices/system/node/node[0-9]*/cpulist")
    return [
        frozenset(
            cpu
            for first, last in re.findall(r"(\d+)(?:-(\d+))?", file.read_text())
            for cpu in range(int(first), int(last or first) + 1)
        )
        for file in sorted(files, key=lambda file: int(file.parent.name[4:]))
    ]


def place(mode: NumaMode | None, root: Path = Path("/")) -> Placement:
    """Where threads go in this mode. With one usable node, or outside Linux, none is placed."""
    if mode is None:
        return ANYWHERE
    one_of("numa", mode, MODES)
    allowed = usable_cpus()
    nodes = [usable for node in _nodes(root) if (usable := node & allowed)]
    if len(nodes) < 2:
        return ANYWHERE
    if mode == "numactl":
        return Placement(fixed_rows=True)
    if max(map(max, nodes)) >= _MASK_BITS:
        raise EmberError(f"numa={mode} handles up to {_MASK_BITS} CPUs: use numactl")
    if mode == "distribute":
        return Placement(tuple(nodes), fixed_rows=True)
    current = int((root / "proc/thread-self/stat").read_text().rpartition(")")[2].split()[36])
    return Placement((next((node for node in nodes if current in node), nodes[0]),))
