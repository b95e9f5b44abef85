"""Checks ember's promises on one model file, this CPU and any device that has its layers."""

import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ember import _cpu
from ember.api.access import parts_of
from ember.api.model import Model
from ember.audit.comparison import compare
from ember.backends.cpu import kernels as cpu
from ember.backends.cpu.backend import NativeBackend, NativeSession
from ember.backends.cpu.program import CpuSettings
from ember.backends.protocol import Backend
from ember.backends.reference import ReferenceBackend
from ember.backends.schedule import Request
from ember.errors import EmberError
from ember.experiments.protocol import Event, Experiment
from ember.levels import choose_level
from ember.plan.plan import ModelInfo
from ember.plan.transforms.placement import on_host
from ember.plan.values import Floats
from ember.runtime.call import Call, lineup_for
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Span

_TEXT = "When John and Mary went to the shops in 1987, John gave the bag to Mary, and then"
_KL_LIMITS = {"high": 1e-5, "fast": 0.1}
_CALL_BYTES = 256  # A native call allocates this much for the tuple of its arguments.


class Check(NamedTuple):
    name: str
    passed: bool
    detail: str


class _Everywhere(Experiment):
    """Stops at every site. As an edit, it writes back what it found."""

    def __init__(self, model: Model, observation_only: bool) -> None:
        self._sites, self.observation_only = model.sites, observation_only

    def sites(self, model: ModelInfo) -> tuple[str, ...]:
        return self._sites

    def on_site(self, event: Event, values: Floats) -> None:
        if not self.observation_only:
            values *= 1


def _on(backend: Backend, model: Model) -> Model:
    return Model(replace(parts_of(model), backend=backend))


def _native(model: Model, kernels: cpu.Kernels, threads: int) -> Model:
    backend = parts_of(model).backend
    settings = CpuSettings(kernels, threads, precision=backend.precision)
    return _on(NativeBackend(on_host(backend.plan), settings), model)


def run_checks(model: Model) -> Iterator[Check]:
    """Yields each result as it is known: the reference backend can take minutes on large models."""
    try:
        ids = model.tokenize(_TEXT)
    except EmberError:  # The checks are of the arithmetic, which needs no vocabulary.
        ids = [(37 * i + 11) % model.info.vocab_size for i in range(20)]
    ids = ids[: min(24, model.info.context_length)]
    yield from _same_bits(model, ids)
    yield from _hooks_off(model, ids)
    reference = _on(ReferenceBackend(parts_of(model).backend.plan), model)
    result = compare(reference, model, ids, same_routing=True)
    broken = [site.site for site in result.sites if site.first_non_finite]
    yield Check(
        "values are finite", not broken, f"not from {broken[0]} on" if broken else "at every site"
    )
    limit = _KL_LIMITS[model.precision]
    worst = max(result.sites, key=lambda site: site.relative_error)
    yield Check(
        "native follows the reference",
        result.mean_kl < limit,
        f"mean KL {result.mean_kl:.1e} (limit {limit:.0e}); "
        f"worst site {worst.site}, {worst.relative_error:.1e}",
    )


def _same_bits(model: Model, ids: list[int]) -> Iterator[Check]:
    expected = model.run(ids, logits="all").logits
    kernels, threads = cpu.load_kernels(choose_level()), cpu.choose_threads(None)

    def whole(other: Model, **options: Any) -> Floats:
        return other.run(ids, logits="all", **options).logits

    def in_pieces(size: int) -> Floats:
        context = model.context()
        pieces = (ids[start : start + size] for start in range(0, len(ids), size))
        return np.concatenate([context.decode(piece, logits="all") for piece in pieces])

    ways: dict[str, Callable[[], Floats]] = {}
    if any(op.on_device for op in parts_of(model).backend.plan.ops):
        ways["on device and CPU"] = partial(whole, _native(model, kernels, threads))
    for n in (1, 2, 3):
        ways[f"on {n} thread(s)"] = partial(whole, _native(model, kernels, n))
    for level in _cpu.supported_levels():
        ways[f"at level {level}"] = partial(whole, _native(model, cpu.load_kernels(level), threads))
    ways |= {
        "in chunks of 7": lambda: in_pieces(7),
        "in decode": lambda: in_pieces(1),
        "in a batch": lambda: model.run_batch([ids[:3], ids, ids[::-1]], logits="all")[1].logits,
        "with captures": lambda: whole(model, capture=model.sites),
        "with an observer": lambda: whole(model, experiment=_Everywhere(model, True)),
        "with identity edits": lambda: whole(model, experiment=_Everywhere(model, False)),
    }
    for name, compute in ways.items():
        differing = np.count_nonzero(compute().view(np.uint32) != expected.view(np.uint32))
        yield Check(
            f"same bits {name}", not differing, f"{differing} of {expected.size} logits differ"
        )


def _hooks_off(model: Model, ids: list[int]) -> Iterator[Check]:
    """All the layers run inside native calls, so what those allocate is what layers allocate."""
    kernels = cpu.load_kernels(choose_level())
    allocated: list[int] = []

    class Watched(kernels.program):  # type: ignore[name-defined, misc]
        def run(self, *arguments: int) -> None:
            call = super().run
            tracemalloc.reset_peak()
            call(*arguments)
            held, peak = tracemalloc.get_traced_memory()
            allocated.append(peak - held)

    watched = _native(model, replace(kernels, program=Watched), cpu.choose_threads(None))
    backend = parts_of(watched).backend
    assert isinstance(backend, NativeBackend)
    segments = backend.program(backend.plan, Request(keep_state=True)).lowered.schedule.segments
    n_hooks = sum(len(taps) + bool(hook) for _, taps, hook in segments)
    sequences, call = Sequences(backend, 2), Call(backend.plan, lineup_for(backend.plan, None))
    sequences.append([Span(0, 0, ids[:1], [True])], call, "prefill")
    assert isinstance(sequences.session, NativeSession)
    workspace = sequences.session.workspace
    before = list(workspace.buffers)
    allocated.clear()
    tracemalloc.start()
    try:
        sequences.append([Span(0, 1, ids[:1], [True])], call, "decode")
    finally:
        tracemalloc.stop()
    yield Check(
        "no hook op when off",
        (n_hooks, len(allocated)) == (0, 1),
        f"{n_hooks} hook ops, {len(allocated)} native call(s) a pass",
    )
    n_new = sum(old is not new for old, new in zip_longest(before, workspace.buffers))
    yield Check(
        "no allocation in the layers",
        sum(allocated) <= _CALL_BYTES and not n_new,
        f"a warm decode step: {sum(allocated)} bytes for all layers, {n_new} new buffers",
    )
