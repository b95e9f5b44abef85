"""Computes a job's batches, here or on a Dask cluster. The results have the same bytes."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice, takewhile
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ember import Model
from ember.errors import EmberError, warn
from ember.extras import require
from ember.research.runner.own_code import keeping_nothing

Shard = TypeVar("Shard")
Result = TypeVar("Result")
#: A scheduler's address, or a `distributed.Client`.
Scheduler = Any

_CONNECT_SECONDS = 10
_LOOK_SECONDS = 2.0  # After so long without a result, the workers are asked how they are.
_PAUSED_SECONDS = 10.0  # After so long with every worker paused and idle, the job gives up.
# For each of the cluster's threads: the batches that are being computed, and those that may be
# waiting for an earlier one. These bound what the scheduler and this process hold.
_RUNNING, _AHEAD = 2, 8
_CURE = (
    "Dask counts the mapped file as a worker's own memory. Start the workers with --memory-limit 0 "
    "(memory_limit=0) or a higher limit, or start fewer of them, with more threads"
)


@lru_cache(maxsize=4)
def _opened(opener: Callable[[], Model]) -> Model:
    return opener()


def _on_worker(
    work: Callable[[Model, Shard], Result], opener: Callable[[], Model], shard: Shard
) -> Result:
    with keeping_nothing((work, shard)):
        return work(_opened(opener), shard)


def _submit(client: Any, call: Callable[[], object]) -> Any:
    """Submit a call. Its future gives (None, the result), or (why it could not be loaded, None)."""

    def run(pickled: bytes) -> tuple[str | None, object]:
        # A nested function travels by value, so that neither it nor the scheduler needs ember.
        import pickle

        try:
            loaded = pickle.loads(pickled)
        except Exception as error:
            return f"{type(error).__name__}: {error}", None
        return None, loaded()

    try:
        pickled = require("cloudpickle", "dask", "a scheduler").dumps(call)
    except Exception as error:  # An object's own __reduce__ can raise anything.
        raise EmberError(
            f"the experiment or metric cannot be pickled for the workers: {error}"
        ) from error
    return client.submit(run, pickled, pure=False)


class _Watch:
    """Says why a job would not get on: it has no worker, or its workers have no room."""

    def __init__(self, client: Any, model_bytes: int) -> None:
        self._client, self._model_bytes = client, model_bytes
        self._known: set[str] = set()
        self._warned = self._said_empty = False
        self._paused_since: float | None = None

    def _states(self, workers: list[str] | None = None) -> list[tuple[bool, float, int]]:
        def state(dask_worker: Any) -> tuple[bool, float, int]:
            """Whether a worker is stuck, the memory at which it stops, and its use beside files."""
            import dask

            manager, used = dask_worker.memory_manager, dask_worker.monitor.proc.memory_info()
            ended_at = dask_worker.nanny and dask.config.get("distributed.worker.memory.terminate")
            share = manager.memory_pause_fraction or ended_at
            limit = (manager.memory_limit or 0) * (share or 0)
            stuck = dask_worker.status.name == "paused" and not dask_worker.state.executing
            return stuck, limit, used.rss - getattr(used, "shared", 0)

        return list(self._client.run(state, workers=workers, on_error="ignore").values())

    def threads(self) -> int:
        """The number of the cluster's threads. Workers are checked as they join."""
        threads: dict[str, int] = self._client.nthreads()
        if (new := threads.keys() - self._known) and not self._warned:
            states = self._states(list(new))
            if tight := [at for _, at, own in states if 0 < at < own + self._model_bytes]:
                self._warned = True
                warn(
                    f"{len(tight)} worker(s) stop at {min(tight) / 1e6:,.0f} MB, which is too "
                    f"little for a model of {self._model_bytes / 1e6:,.0f} MB. {_CURE}"
                )
        self._known = set(threads)
        return sum(threads.values())

    def note_waiting(self) -> None:
        if not self._known and not self._said_empty:
            print(
                "ember: the scheduler has no worker, so the job waits: "
                f"`dask worker {self._client.scheduler.address}` starts one",
                file=sys.stderr,
            )
        self._said_empty = not self._known

    def note_result(self) -> None:
        self._paused_since = None

    def note_silence(self) -> None:
        states = self._states()
        if not states or not all(stuck for stuck, _, _ in states):
            self._paused_since = None
        elif self._paused_since is None:
            self._paused_since = time.monotonic()
        elif time.monotonic() - self._paused_since > _PAUSED_SECONDS:
            raise EmberError(f"every worker is paused at its memory limit. {_CURE}")


@contextmanager
def connected(scheduler: Scheduler | None) -> Iterator[Any]:
    """The scheduler's client, or None if there is no scheduler."""
    if scheduler is None:
        yield None
        return
    distributed = require("distributed", "dask", "a scheduler")
    if isinstance(scheduler, distributed.Client):
        if scheduler.status != "running":
            raise EmberError(f"the scheduler's client is {scheduler.status}: make a new one")
        yield scheduler
        return
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise EmberError(f"cannot reach the scheduler {scheduler!r}: {error}") from error
    with client:
        yield client


def in_order(
    model: Model,
    work: Callable[[Model, Shard], Result],
    shards: Iterable[Shard],
    scheduler: Scheduler | None,
) -> Iterator[tuple[Shard, Result]]:
    """Yields each shard with its result, in their order. Dask reruns what a lost worker had."""
    if scheduler is None:
        for shard in shards:
            yield shard, work(model, shard)
        return
    # A Dask worker runs one task for each of its threads, and shards bring their media as rows.
    opener, waiting, sent = model.opener(threads=1), iter(shards), dict[Any, Shard]()
    with connected(scheduler) as client, ExitStack() as stack:
        watch = _Watch(client, model.describe()["model"]["file_size_bytes"])
        finished: SimpleQueue[Any] = SimpleQueue()
        stack.callback(_cancel, client, sent)
        while True:
            with _explained():
                threads = max(1, watch.threads())
            n_running = sum(not future.done() for future in sent)
            room = min(_RUNNING * threads - n_running, _AHEAD * threads - len(sent))
            for shard in islice(waiting, max(room, 0)):
                future = _submit(client, partial(_on_worker, work, opener, shard))
                sent[future] = shard
                future.add_done_callback(finished.put)
            if not sent:
                return
            watch.note_waiting()
            try:
                finished.get(timeout=_LOOK_SECONDS)
            except Empty:
                with _explained():
                    watch.note_silence()
                continue
            watch.note_result()
            for future in list(takewhile(lambda future: future.done(), sent)):
                yield sent.pop(future), _result_of(future)


def _result_of(future: Any) -> Any:
    distributed = require("distributed", "dask", "a scheduler")
    try:
        problem, result = future.result()
    except (distributed.KilledWorker, distributed.CancelledError) as error:
        raise EmberError(f"the cluster could not finish a shard: {error}") from error
    if problem:
        raise EmberError(
            f"a worker cannot load the job ({problem}). Every worker needs ember, and the "
            "experiment's or metric's module: install it, or use Client.upload_file"
        )
    return result


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EmberError(f"the connection to the scheduler was lost: {error}") from error


def _cancel(client: Any, running: dict[Any, Any]) -> None:
    if running and client.status == "running":
        with suppress(OSError):
            client.cancel(list(running))
