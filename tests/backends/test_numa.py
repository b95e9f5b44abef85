"""Thread placement, on made-up topologies."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import tiny
from helpers import assert_same_bits

import ember
from ember.backends.cpu import numa

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")


def machine(root, cpulists, current=0):
    for node, cpus in cpulists.items():
        (folder := root / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
    (root / "proc/thread-self").mkdir(parents=True)
    (root / "proc/thread-self/stat").write_text("7 (a) b) R" + " 0" * 35 + f" {current} 0 0")
    return root


@pytest.mark.parametrize(
    ("mode", "allowed", "cpus", "fixed_rows"),
    [
        ("distribute", range(12), [{0, 1, 6, 7}, {2, 3, 8}, {4, 5}], True),
        ("distribute", [1, 5], [{1}, {5}], True),
        ("isolate", range(12), [{2, 3, 8}], False),
        ("numactl", range(12), [], True),
        *[(mode, [0, 7], [], False) for mode in numa.MODES],
    ],
)
def test_placement(tmp_path, monkeypatch, mode, allowed, cpus, fixed_rows):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    root = machine(tmp_path, {0: "0-1,6-7", 1: "", 2: "2-3,8", 10: "4-5"}, current=8)
    assert numa.place(mode, root) == (tuple(cpus), fixed_rows)


def test_threads_take_the_nodes_in_turn():
    masks = numa.Placement((frozenset({0, 9}), frozenset({1}))).masks(3)
    assert [int.from_bytes(mask, "little") for mask in masks] == [0b1000000001, 0b10, 0b1000000001]


@pytest.mark.parametrize("mode", numa.MODES)
def test_harmless_on_this_machine(model, mode):
    before = os.sched_getaffinity(0)
    assert_same_bits(
        ember.load(model.path, numa=mode).run(tiny.IDS).logits, model.run(tiny.IDS).logits
    )
    assert os.sched_getaffinity(0) == before


def affinities():
    masks = set()
    for task in Path("/proc/self/task").iterdir():
        try:
            masks.add(frozenset(os.sched_getaffinity(int(task.name))))
        except ProcessLookupError:
            continue
    return masks


def test_threads_are_confined_inside_a_pass_and_only_there(model, tmp_path, monkeypatch):
    """The watching is done from Python, so this also shows that a pass releases the GIL."""
    before, cpus = affinities(), sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    monkeypatch.setattr(
        ember.api.loading,
        "place",
        partial(numa.place, root=machine(tmp_path, dict(enumerate(cpus)))),
    )
    placed, ids = ember.load(model.path, threads=2, numa="distribute"), tiny.IDS * 9
    wanted, seen = {frozenset({cpu}) for cpu in cpus}, set()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(500):
            running = pool.submit(placed.run, ids)
            while not running.done():
                seen |= affinities()
            if wanted <= seen:
                break
        assert wanted <= seen
        assert affinities() == before
    assert_same_bits(running.result().logits, model.run(ids).logits)
