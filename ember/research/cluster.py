"""Runs a job's shards, here or on a Dask cluster. The results have the same bytes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ember.errors import EmberError
from ember.extras import require
from ember.model import Model, load
from ember.version import ARITHMETIC_VERSION

Shard = TypeVar("Shard")
Result = TypeVar("Result")
#: A scheduler's address, or a `distributed.Client`.
Scheduler = Any

_CONNECT_SECONDS = 10
_SHARDS_A_THREAD = 2  # sent ahead. This bounds what the scheduler and the client hold.


class _Reference(NamedTuple):
    """What a worker needs in order to open the same model, and to know that it did."""

    path: Path
    sha256: str
    precision: Any
    backend: Any
    arithmetic_version: int


@lru_cache(maxsize=4)
def _opened(reference: _Reference) -> Model:
    if reference.arithmetic_version != ARITHMETIC_VERSION:
        raise EmberError(
            f"a worker's ember has arithmetic version {ARITHMETIC_VERSION}, "
            f"not {reference.arithmetic_version}"
        )
    try:
        # A Dask worker runs one task for each of its threads.
        model = load(reference.path, 1, reference.precision, reference.backend)
    except EmberError as error:
        raise EmberError(f"a worker needs the model at the same path: {error}") from error
    if model.sha256 != reference.sha256:
        raise EmberError(
            f"a worker has another model at {reference.path}: its SHA-256 is {model.sha256}, "
            f"not {reference.sha256}"
        )
    return model


def _on_worker(
    work: Callable[[Model, Shard], Result], reference: _Reference, shard: Shard
) -> Result:
    return work(_opened(reference), shard)


def run_shards(
    model: Model,
    work: Callable[[Model, Shard], Result],
    shards: Iterable[Shard],
    scheduler: Scheduler | None,
) -> Iterator[tuple[Shard, Result]]:
    """Yields each shard with its result, as they finish. Dask reruns what a lost worker had."""
    if scheduler is None:
        yield from ((shard, work(model, shard)) for shard in shards)
        return
    distributed = require("distributed", "dask", "a scheduler")
    backend, waiting = model._backend, iter(shards)
    reference = _Reference(
        model._identity.path, model.sha256, backend.precision, backend.name, ARITHMETIC_VERSION
    )
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(client, distributed.Client):
            try:
                client = distributed.Client(
                    scheduler, timeout=_CONNECT_SECONDS, set_as_default=False
                )
            except (OSError, TypeError, ValueError) as error:
                raise EmberError(f"cannot reach the scheduler {scheduler!r}: {error}") from error
            stack.enter_context(client)
        running: dict[Any, Shard] = {}
        stack.callback(lambda: client.cancel(list(running)))
        while True:
            room = _SHARDS_A_THREAD * max(1, sum(client.nthreads().values())) - len(running)
            for shard in islice(waiting, max(room, 0)):
                running[client.submit(_on_worker, work, reference, shard, pure=False)] = shard
            if not running:
                return
            done = next(distributed.as_completed(list(running), loop=client.loop))
            try:
                result = done.result()
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                raise EmberError(f"the cluster could not finish a shard: {error}") from error
            yield running.pop(done), result
