"""How a file has a score or a batch, which a model's own methods make, and how it is replayed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from ember import Completion, ResultList, Run, SamplerChain, Score, Site
from ember.experiments import AnyExperiment, PerPrompt
from ember.formats.json_files import Json
from ember.records.fields import Axes, Count, DamagedResult, RandomSeed, Stored, reading
from ember.research.runner.declaration import Prompt, Prompts, replays
from ember.research.runner.items import Item, Work, cache_bytes
from ember.research.runner.runner import Runner, Stage
from ember.runtime.spans import Logits
from ember.text.roles import in_place_of
from ember.text.sampling import rebuild_chain, with_seeds

T = TypeVar("T", Run, Completion, Score)

_BATCH_ROWS = 4096

#: The steps of a sampler chain, in order. None is greedy.
Sampling = list[Json] | None
#: The seed that each item used.
Seeds = Annotated[list[RandomSeed | None], Axes("item")]
#: For each prompt, how many of its ids come before the continuation. All, if there is none.
_Lengths = Annotated[list[Count], Axes("item")]


def chain_of(steps: Sampling, seed: Any) -> SamplerChain | None:
    with reading("settings.sampler"):
        return None if steps is None else rebuild_chain(steps, seed)


def _listed(
    run: Runner, compute: Callable[[Work], Sequence[T]], data: Sequence[Any]
) -> ResultList[T]:
    """Compute the wanted items of a batch. Each has the bits that it has among all the others."""
    prompts, cache = run.recorded["prompts"], cache_bytes(run.model)
    items = [Item(number, ids, cache(len(ids)), data[number]) for number, ids in enumerate(prompts)]
    found: list[Any] = [None] * len(prompts)
    stage = Stage(compute, "replaying", rows=_BATCH_ROWS)
    for item, value in run.each(stage, run.among_wanted(items), {}):
        found[item.number] = value
    return ResultList(found)


@replays("run_batch", "item")
def _runs(
    run: Runner,
    prompts: Prompts,
    capture: list[Site],
    logits: Logits,
    positions: Annotated[list[list[int]], Axes("item")] | None,
    experiment: AnyExperiment,
) -> ResultList[Run]:
    def compute(work: Work) -> Sequence[Run]:
        own = PerPrompt(work.data) if positions else None
        return work.model.run_batch(work.prompts, capture, logits, work.experiment, positions=own)

    run.begin(run.recorded["prompts"])
    return _listed(run, compute, positions or run.recorded["prompts"])


@replays("complete_batch", "item")
def _completions(
    run: Runner,
    prompts: Prompts,
    max_tokens: int,
    stop: list[str],
    logprobs: int | None,
    capture: list[Site],
    sampler: Sampling,
    seeds: Seeds,
    experiment: AnyExperiment,
    samples: Annotated[Count, Stored(Count, optional=True)] = 1,
) -> ResultList[Completion]:
    def compute(work: Work) -> Sequence[Completion]:
        chain = chain_of(sampler, work.data[0])
        settings = max_tokens, chain and with_seeds(chain, work.data), stop, logprobs
        return work.model.complete_batch(work.prompts, *settings, work.experiment, capture=capture)

    if len(seeds) % samples:
        raise DamagedResult("settings.samples", f"it does not divide the {len(seeds)} items")
    run.begin(run.recorded["prompts"], None, max(max_tokens, 1), samples)
    return _listed(run, compute, seeds)


@replays("score_batch", "item")
def _scores(
    run: Runner,
    prompts: Prompts,
    capture: list[Site],
    prompt_lengths: _Lengths,
    experiment: AnyExperiment,
) -> ResultList[Score]:
    def compute(work: Work) -> Sequence[Score]:
        starts, ends = zip(*work.data, strict=True)
        after = ends if any(ends) else None
        return work.model.score_batch(starts, work.experiment, continuations=after, capture=capture)

    each = zip(run.recorded["prompts"], prompt_lengths, strict=True)
    texts = [(in_place_of(ids, ids[:n]), ids[n:]) for ids, n in each]
    run.begin([start for start, _ in texts], [end for _, end in texts], 0)
    return _listed(run, compute, texts)


@replays("score")
def _score(
    run: Runner,
    prompt: Prompt,
    window: Count | None,
    stride: Count | None,
    capture: list[Site],
    prompt_lengths: _Lengths,
    experiment: AnyExperiment,
) -> Score:
    [ids], [n] = run.recorded["prompt"], prompt_lengths
    options: Json = {"window": window, "stride": stride, "capture": capture}
    start = in_place_of(ids, ids[:n])
    return run.model.score(start, experiment, continuation=ids[n:] or None, **options)
