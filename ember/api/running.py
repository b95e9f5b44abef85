"""Reads whole prompts once: plainly, or in many variants."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ember.api.batches import ResultList, result_list
from ember.api.calls import InUse
from ember.api.origins import single_origin
from ember.api.prompts import Positions, Prompt, fitting
from ember.api.results import Run, VariantRun, captures_of
from ember.backends.protocol import Backend
from ember.errors import EmberError, check_ids, one_of, whole_number
from ember.experiments.lineup import AnyExperiment
from ember.experiments.protocol import Outcome
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.records.result import with_origin
from ember.runtime.call import Call, lineup_for
from ember.runtime.spans import LOGITS, Logits, Span, chosen_rows, prompt_span
from ember.text.encoded import Encoded
from ember.text.roles import in_place_of

if TYPE_CHECKING:
    from ember.records.trace import Trace


def run(
    model: InUse,
    owner: weakref.ref[Any],
    prompt: Prompt,
    capture: Iterable[str],
    logits: Logits,
    experiment: AnyExperiment,
    record: bool,
    trace: Trace | None,
) -> Run:
    read, call = model.parts.reader.one(prompt), model.call(experiment, capture, record, trace)
    recording = model.recording(call, prompt, read.ids, logits)
    [result] = _runs(model.parts.backend, owner, call, [read], logits, None)
    if recording is not None:
        result = replace(result, manifest=recording.finish([], None, None))
    return with_origin(result, single_origin("run", model.record, read.ids, experiment))


def run_batch(
    model: InUse,
    owner: weakref.ref[Any],
    prompts: Iterable[Prompt],
    capture: Iterable[str],
    logits: Logits,
    experiment: AnyExperiment,
    positions: Positions,
) -> ResultList[Run]:
    each = model.parts.reader.many(prompts)
    ids, call = [read.ids for read in each], model.call(experiment, capture)
    captured = None if positions is None else model.parts.reader.positions(positions, ids)
    runs = list(_runs(model.parts.backend, owner, call, each, logits, captured))
    settings = {"capture": call.captures.sites, "logits": logits, "positions": captured}
    return result_list(runs, model.origin("run_batch", ids, settings, experiment))


def _runs(
    backend: Backend,
    owner: weakref.ref[Any],
    call: Call,
    each: list[Encoded],
    logits: Logits,
    positions: list[list[int]] | None,
) -> Iterator[Run]:
    """A run for each prompt. `owner` is the `Model` that the runs refer to.

    With `positions`, only those rows are captured. If no logits are wanted either, the last layer
    runs for those rows alone.
    """
    one_of("logits", logits, LOGITS)
    at, prompts = call.plan.at, [read.ids for read in each]
    after_layers = [site for site in call.captures.sites if site in at and at[site].chosen_only]
    if after_layers and logits == "none" and positions is None:
        raise EmberError(f'cannot capture {after_layers[0]} with logits="none": no row reaches it')
    spans = [prompt_span(number, tokens, logits) for number, tokens in enumerate(prompts)]
    computes_logits = logits != "none" or bool(after_layers)
    for span, own in zip(spans, positions or (), strict=False):
        span.captured = own
        if after_layers or not computes_logits:  # Then the last layer runs for these rows alone.
            for position in own:
                span.chosen[position] = True
        if not call.lineup and logits == "none":  # Later tokens cannot change these rows.
            span.tokens, span.chosen = span.tokens[: max(own) + 1], span.chosen[: max(own) + 1]
    call.lineup.begin(prompts)
    only_captures = positions is not None and not computes_logits
    results = call.step(
        backend.session(), spans, "prefill", keep_state=False, logits=not only_captures
    )
    call.lineup.finish(Outcome(sum(map(len, prompts)), 0, 0))
    for span, read, rows in zip(spans, each, results, strict=True):
        captured = call.captures.take(span.sequence, len(read.ids))
        if span.captured is not None:
            rows = rows[len(rows) - sum(chosen_rows(len(read.ids), logits)) :]
            rows = rows.copy() if after_layers else rows
            captured = _as_listed(captured, span.captured)
        yield Run(
            tokens=read.ids,
            logits=rows,
            captures=captures_of(captured, call.plan.info.n_layers),
            chunks=[chunk.positions for chunk in read.chunks],
            captured_positions=positions[span.sequence] if positions else None,
            _model=owner,
        )


def _as_listed(captured: dict[Site, Floats], positions: Sequence[int]) -> dict[Site, Floats]:
    """Put the captured rows, which come in rising order, in the order of `positions`."""
    if (rising := sorted(positions)) == positions:
        return captured
    order = [rising.index(position) for position in positions]
    return {site: rows if site.encoder else rows[order] for site, rows in captured.items()}


def run_variants(
    backend: Backend,
    prompts: list[list[int]],
    variants: Iterable[object],
    experiment: object,
    continuations: Iterable[Iterable[int]] | None,
    logits: Logits | int,
    tokens: Iterable[int] | None,
    capture: Iterable[str],
    output: Site | None,
) -> Iterator[VariantRun]:
    """`Model.run_variants`. It checks everything now, and works as the result is read."""
    from ember.runtime.variants import VariantRunner

    plan, info = backend.plan, backend.plan.info
    if isinstance(logits, str):
        one_of("logits", logits, ("last", "all"))
        logits = 1 if logits == "last" else info.context_length
    n_last = whole_number("logits", logits, 1)
    if not isinstance(variants, Iterable):
        raise EmberError(f"variants must be a list of experiments, not {variants!r:.100}")
    after = [[]] * len(prompts) if continuations is None else list(continuations)
    if len(after) != len(prompts):
        raise EmberError(f"there are {len(prompts)} prompt(s), but {len(after)} continuations")
    spans = []
    for number, (prompt, given) in enumerate(zip(prompts, after, strict=True)):
        ids = in_place_of(prompt, fitting(prompt + check_ids(given, info.vocab_size), info))
        chosen = [position >= len(prompt) - n_last for position in range(len(ids))]
        spans.append(Span(number, 0, ids, chosen, len(prompt), is_last=True))
    if output and plan.at[output].out.by_key:
        raise EmberError(f"the output cannot be {output}, whose rows have an axis of keys")
    if output and any(span.prompt_length != span.end for span in spans):
        # A hook could carry a value from a later site into the next token's step.
        raise EmberError("output does not go with continuations: add those ids to the prompts")
    width = plan.at[output].out.width if output else info.vocab_size
    ids_wanted = None if tokens is None else tuple(check_ids(tokens, width))
    if ids_wanted == ():
        raise EmberError("tokens must list at least one id")
    lineups = [lineup_for(plan, variant) for variant in variants]
    background = lineup_for(plan, experiment)
    engine = VariantRunner(backend, spans, lineups, background, ids_wanted, capture, output)
    return (
        VariantRun(prompt, variant, rows, engine.captures(prompt) if variant is None else {})
        for prompt, variant, rows in engine.run()
    )
