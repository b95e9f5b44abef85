"""Finds the control groups whose limits hold for this process, of version 1 or 2."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MOUNT = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)


def read_system_file(path: Path) -> str:
    """The file's text, which is empty where a system has no such file."""
    try:
        with path.open("rb", buffering=0) as file:  # A text file would take twice as long.
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""


def folders(root: Path, controller: str) -> list[Path]:
    """This process's groups and all those above them, since any may set the tightest limit."""
    own = {"": "/", controller: "/"}  # Version 2 has one tree, and names no controller.
    places = {("", "/", "sys/fs/cgroup"), (controller, "/", f"sys/fs/cgroup/{controller}")}
    for names, group in re.findall(r"\d+:(.*?):(.*)", read_system_file(root / "proc/self/cgroup")):
        if controller in names.split(","):
            own[controller] = group
            places.add((controller, "/", f"sys/fs/cgroup/{names}"))
        elif not names:
            own[""] = group
    for top, point, kind, options in _MOUNT.findall(read_system_file(root / "proc/self/mountinfo")):
        if kind == "cgroup2" or controller in options.split(","):
            places.add(("" if kind == "cgroup2" else controller, top, point.lstrip("/")))
    return [root / point / each for tree, top, point in places for each in _upward(own[tree], top)]


def _upward(group: str, top: str) -> Iterator[PurePosixPath]:
    """A group and its parents, relative to `top`. A container's mount shows no more than that."""
    if (path := PurePosixPath(group)).is_relative_to(top):
        yield path.relative_to(top)
        yield from path.relative_to(top).parents
