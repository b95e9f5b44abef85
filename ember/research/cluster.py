"""Runs a job's shards, here or on a Dask cluster. The results have the same bytes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

from ember.errors import EmberError
from ember.extras import require
from ember.api.model import Model
from ember.api.loading import Reference

Shard = TypeVar("Shard")
Result = TypeVar("Result")
#: A scheduler's address, or a `distributed.Client`.
Scheduler = Any

_CONNECT_SECONDS = 10
_SHARDS_A_THREAD = 2  # sent ahead. This bounds what the scheduler and the client hold.


@lru_cache(maxsize=4)
def _opened(reference: Reference) -> Model:
    return Model(reference.open("a worker"))


def _on_worker(
    work: Callable[[Model, Shard], Result], reference: Reference, shard: Shard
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
    # A Dask worker runs one task for each of its threads, and shards bring their media as rows.
    engine = model._parts.engine._replace(threads=1, numa=None)
    reference = replace(model._parts, engine=engine, projector=None).reference()
    waiting = iter(shards)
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
