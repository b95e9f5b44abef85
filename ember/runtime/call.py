"""One call of the model: who listens to it, and the passes of each of its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ember._copies import copy_arrays
from ember.backends.capacity import claim_memory, how_many, memory_budget
from ember.backends.protocol import PASS_ROWS, SPARE_BYTES, Session
from ember.backends.schedule import Extent, Request
from ember.experiments.lineup import Lineup
from ember.experiments.protocol import Phase
from ember.plan.plan import Plan
from ember.plan.sites import Site, resolve_sites
from ember.plan.values import Floats
from ember.runtime.driver import Listener, forward
from ember.runtime.encoder import EmbeddingRows
from ember.runtime.listeners import Capturer, Experiments, Hashing, Tracing
from ember.runtime.passes import PassRows, hand_on, pack
from ember.runtime.spans import Branch, RowKeys, Span, alone, extremes_of, in_steps, share_prefixes

if TYPE_CHECKING:
    from ember.records.trace import Trace

# Taps that wait cost memory. Those that are read at once cost a native call each, and are too small
# for several threads to copy.
_FEW_TAPPED_BYTES = 32 << 20


def expand_sites(plan: Plan, names: Iterable[str]) -> list[Site]:
    return resolve_sites(names, plan.encoder_sites + plan.sites, plan.info.n_layers, plan.lacking)


def lineup_for(plan: Plan, experiment: object) -> Lineup:
    return Lineup(experiment, plan, partial(expand_sites, plan))


def whole_rows(spans: Iterable[Span]) -> PassRows:
    return PassRows(list(map(alone, spans)), "prefill")


def count_edits(lineup: Lineup, plan: Plan, rows: PassRows, sites: Iterable[Site]) -> None:
    """Count the edits of some `whole_rows`, as if those had come in one event for each site."""
    for site in sites:
        lineup.count(rows.event(site, not plan.at[site].chosen_only))


class Call:
    """One call of the model, with its listeners. A bad site name fails here, before any work."""

    def __init__(
        self,
        plan: Plan,
        lineup: Lineup,
        capture: Iterable[str] = (),
        *,
        record: bool = False,
        trace: Trace | None = None,
        whole_prompts: bool = False,
    ) -> None:
        """With `whole_prompts`, no prompt is cut between passes or shares rows with another."""
        self.plan, self.lineup, self._whole = plan, lineup, whole_prompts
        self.captures = Capturer(plan, expand_sites(plan, capture))
        self._experiments, self._traced = Experiments(lineup), trace is not None
        self.listeners: list[Listener] = [self._experiments] if lineup else []
        if self.captures.sites:
            self.listeners.append(self.captures)
        self._hears_encoder = any(site.encoder for site in lineup.sites | self.captures.taps)
        audience = list(self.listeners) if self._hears_encoder else []
        self.embedding_rows = EmbeddingRows(plan, audience)
        #: The prompt's first tokens, which a generation's context holds already.
        self.kept_tokens: list[int] | None = None
        self.hashes = None
        if record:
            from ember.records.step_hashes import StepHashes

            self.hashes = StepHashes(plan)
            self.listeners.append(Hashing(self.hashes))
        if trace is not None:
            from ember.records.trace import TraceWriter

            self.listeners.append(Tracing(TraceWriter(trace, plan, lineup.name)))

    @property
    def idle(self) -> bool:
        """Whether nothing listens, so that rows may be computed and then thrown away unnoticed."""
        return not self.listeners

    @property
    def needs_every_row(self) -> bool:
        """Whether something records the prompt's rows, so that none may come from a cache."""
        return bool(self.captures.sites or self.hashes or self.lineup.watches_layers)

    def row_keys(self, spans: Sequence[Span], numbering: RowKeys) -> list[list[int]]:
        """For each span, the `RowKeys` of the first rows that it may share with other spans.

        A span that continues a sequence shares none, and nor does any if an encoder has listeners.
        """
        keys = []
        for span in spans:
            length = len(span.tokens) if span.prompt_length is None else span.prompt_length
            shares = not span.start and not self._hears_encoder
            limit = self.lineup.alike_until(span.number, length) if shares else 0
            keys.append(numbering.of_tokens(span.tokens[:limit], span.chosen))
        return keys

    def step(
        self,
        session: Session,
        spans: Sequence[Span],
        phase: Phase,
        *,
        keep_state: bool,
        logits: bool = True,
        consume: Callable[[Span, Floats], None] | None = None,
        witness: Listener | None = None,
        most_rows: int | None = None,
    ) -> list[Floats]:
        """Run spans of different sequences, and return the logits of each one's chosen rows.

        An experiment sees each span whole, in one event for each site, so that what it computes
        cannot depend on where a pass happened to end. Built-in edits need no such care. If it may
        carry values from site to site, each token of an answer has a pass of its own.

        Args:
            session: Holds the sequences' caches.
            spans: At most one for each sequence.
            phase: What experiments are told.
            keep_state: Whether the caches are kept for a later step. If not, each is freed early.
            logits: If false, none are computed, and only the chosen rows can be captured.
            consume: Gets each span's logits a pass at a time, and must not keep the array. None
                are then returned.
            witness: One more listener, which hears what the others ask for and adds no site.
            most_rows: In a pass, unless one span must stay whole and has more.
        """
        may_cut = phase == "prefill" and not self._whole
        if by_step := may_cut and self.lineup.may_carry_values():
            roots = list(map(in_steps, spans))
        elif may_cut and len(spans) > 1:
            roots = share_prefixes(spans, self.row_keys(spans, RowKeys()))
        else:
            roots = list(map(alone, spans))
        sharing = len(roots) < len(spans)
        n_chosen = sum(sum(span.chosen) for span in spans) if logits else 0
        self._require_room(session, spans, roots, 0 if consume else n_chosen, keep_state)
        kept = (self.kept_tokens or []) if phase == "prefill" else []
        counts_later = sharing or bool(kept)
        self._begin_step(spans, phase, counts_later)
        request = self.request(spans, keep_state, logits)
        if may_cut and not (self.lineup or self._traced):
            n_fitting = how_many(4 * self.plan.output.width, n_chosen)
            most_rows = n_fitting if n_fitting < n_chosen else None
        listeners = [self.embedding_rows, *self.listeners]
        if witness:
            listeners.append(witness)
        outputs = Outputs(self.plan.output.width)
        whole = self._whole or (bool(self.lineup.sites) and not sharing)
        crowd = PASS_ROWS
        if sharing and not keep_state:  # Each fork copies a page, which the next pass can reuse.
            crowd = SPARE_BYTES // max(1, session.state_bytes(1))
        most = 1 if by_step and self.lineup.keeps_prompts_apart else PASS_ROWS
        apart = by_step and any(root.children for root in roots)
        for branches in pack(
            roots,
            whole=whole,
            most_branches=most,
            most_rows=most_rows,
            crowd=crowd,
            roots_apart=apart,
        ):
            rows = PassRows(branches, phase, keep_state=keep_state)
            of_pass = forward(session, self.plan, request, rows, listeners)
            if consume is None:
                outputs.put(rows, of_pass)
            else:
                for span, own in _by_span(rows, of_pass):
                    consume(span, own)
            for branch in branches:
                for span in hand_on(session, branch):
                    if not keep_state:
                        session.truncate(span.sequence, 0)
        if counts_later and self.lineup:
            for span in spans:
                if kept:
                    chosen = [False] * len(kept) + span.chosen
                    span = replace(span, start=0, tokens=kept + span.tokens, chosen=chosen)
                sites = request.stops & self.lineup.sites
                count_edits(self.lineup, self.plan, whole_rows([span]), sites)
        return [outputs.take(span) for span in spans]

    def _begin_step(self, spans: Sequence[Span], phase: Phase, counts_later: bool) -> None:
        self.embedding_rows.begin_step(spans)
        one_row = phase == "decode" and len(spans) == 1 and len(spans[0].tokens) == 1
        self._experiments.begin_step(one_row and not self._traced)
        self._experiments.counted = not counts_later
        if self.hashes is not None:
            self.hashes.begin_step()

    def request(self, spans: Sequence[Span], keep_state: bool, logits: bool = True) -> Request:
        """What the listeners ask of the passes of a step."""
        stops, taps = self.embedding_rows.stops, frozenset[Site]()
        for listener in self.listeners:
            stops, taps = _union(stops, listener.stops), _union(taps, listener.taps)
        output = logits and any(any(span.chosen) for span in spans)
        tapped = Extent.ALL if logits else Extent.CHOSEN
        eager = (
            not self._has_few_taps(spans, taps) if self._whole else self._has_large_captures(spans)
        )
        return Request(output, keep_state, stops, taps, tapped, self._traced, eager)

    def _has_few_taps(self, spans: Sequence[Span], taps: frozenset[Site]) -> bool:
        """Whether the buffers in which a pass's taps would wait are small."""
        n_keys, chosen = extremes_of(spans)
        n_rows = min(max(PASS_ROWS, n_keys), sum(len(span.tokens) for span in spans))
        n_bytes = 0.0
        for op in filter(None, map(self.plan.at.get, taps)):
            width = op.out.width * (n_keys if op.out.by_key else 1)
            n_bytes += 4 * width * n_rows * (chosen if op.chosen_only else 1)
        return not n_bytes or (n_bytes <= _FEW_TAPPED_BYTES and 4 * n_bytes <= memory_budget())

    def _has_large_captures(self, spans: Sequence[Span]) -> bool:
        """Whether a pass's buffers for all the captures, and a copy, would exceed the budget."""
        n_rows = min(PASS_ROWS, sum(len(span.tokens) for span in spans))
        if not self.captures.sites or n_rows <= len(spans):
            return False
        row_bytes = self.captures.row_bytes(max(span.end for span in spans))
        return how_many(2 * row_bytes, n_rows) < n_rows

    def _require_room(
        self,
        session: Session,
        spans: Sequence[Span],
        roots: list[Branch],
        n_logit_rows: int,
        keep_state: bool,
    ) -> None:
        size = session.state_bytes
        if keep_state:
            n_bytes = sum(
                size(each.end) - size(each.start) for root in roots for each in root.walk()
            )
        else:
            n_bytes = max((size(span.end) for span in spans), default=0)
        if keep_state and self.plan.recurrences:
            n_new = sum(not (span.start or span.is_last) for span in spans)
            n_bytes += n_new * session.snapshots.n_bytes
        n_bytes += 4 * n_logit_rows * self.plan.output.width
        if self.captures.sites:
            n_bytes += sum(map(self.captures.n_bytes, spans))
        n_tokens = sum(len(span.tokens) for span in spans)
        claim_memory(n_bytes, f"the cache, logits and captures of {n_tokens} token(s)")


def _union(first: frozenset[Site], second: frozenset[Site]) -> frozenset[Site]:
    """`first | second`, without a copy if one is empty.

    A frozenset remembers its hash, and every decode step looks up its compiled plan by these sets.
    """
    if first and second:
        return first | second
    return first or second


def _by_span(rows: PassRows, logits: Floats) -> Iterator[tuple[Span, Floats]]:
    """Each span of a pass, with its rows of the pass's logits."""
    if not len(logits):
        return
    for branch, own in rows.by_branch(len(logits)):
        for span in branch.spans:
            yield span, logits[own]


class Outputs:
    """Gathers the logits of each span's chosen rows from the passes that compute them."""

    def __init__(self, width: int) -> None:
        self._width = width
        #: For each span that has had any logits: its array, and how many rows are filled.
        self._found: dict[Span, tuple[Floats, int]] = {}

    def put(self, rows: PassRows, logits: Floats) -> None:
        pairs = []
        for span, own in _by_span(rows, logits):
            if span not in self._found:
                self._found[span] = np.empty((sum(span.chosen), self._width), np.float32), 0
            array, n_filled = self._found[span]
            pairs.append((array[n_filled : n_filled + len(own)], own))
            self._found[span] = array, n_filled + len(own)
        copy_arrays(pairs, rows.team)

    def take(self, span: Span) -> Floats:
        if span not in self._found:
            return np.empty((0, self._width), np.float32)
        return self._found.pop(span)[0]
