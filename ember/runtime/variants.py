"""Runs variants of prompts from the site and the position where each first differs.

Every result has the bits of a separate, full run.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ember._copies import copy_arrays
from ember.backends.capacity import claim_memory, how_many
from ember.backends.meanwhile import Ahead, meanwhile
from ember.backends.protocol import PASS_ROWS, Backend
from ember.backends.schedule import Extent, Look, Request
from ember.errors import EmberError
from ember.experiments.lineup import Lineup
from ember.experiments.protocol import Outcome, of_rows
from ember.plan.ops.site import Given
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.outputs import ending_at, only_logits
from ember.plan.transforms.resume import can_resume_at, resume_at, with_fewer_streams
from ember.plan.values import Floats
from ember.runtime.call import Call, Outputs, count_edits, expand_sites, whole_rows
from ember.runtime.driver import Listener, forward
from ember.runtime.edit_log import changed_rows
from ember.runtime.forks import Forks, RecurrentForks, StartRows, VariantSpan
from ember.runtime.passes import PassRows, hand_on, pack
from ember.runtime.sequences import Sequences
from ember.runtime.spans import Branch, RowKeys, Span, alone, extremes_of, in_steps, share_prefixes
from ember.text.roles import in_place_of

_TOGETHER = 64  # The most variants in a pass.
_PASSES_AHEAD = 4  # Variants are made ahead for so many passes of whole prompts.
_PAGE = 64  # The positions in a page of the cache. A fork copies those before its start.
_TOKENS = Site("tokens")  # The start of a variant that runs the whole plan. It precedes all sites.


#: For each variant in turn, its rows at its start in every prompt.
_Ahead = Ahead[list[StartRows]]


class _Start(NamedTuple):
    """The site at which a variant's passes resume."""

    site: Site
    #: Whether its code must meet the sites as in a generation: one prompt and one step at a time.
    in_order: bool = False


class _Stage(NamedTuple):
    """The variants that start at one site, in the order in which they run."""

    start: _Start
    members: list[int]
    #: The part of the plan after that site.
    plan: Plan
    #: The sites after it at which some experiment acts.
    later: frozenset[Site]
    request: Request


class VariantLogits(NamedTuple):
    """The logits of a prompt under a variant, or with None under the background alone."""

    prompt: int
    variant: int | None
    logits: Floats


class _LaterSites(Listener):
    """Applies the background, and then each branch's own variant."""

    def __init__(
        self, background: Lineup, variants: Sequence[Lineup], sites: frozenset[Site]
    ) -> None:
        self._background, self._variants, self.stops = background, variants, sites

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        if look.site not in self.stops:
            return False
        edited, whole = False, rows.event(look.site, look.extent is Extent.ALL)
        for variant, own in self._groups(rows, look.site, len(values)):
            for lineup in (self._background, variant):
                if look.site in lineup.sites and own.start < own.stop:
                    # An experiment may keep its arrays, so they are copies.
                    event = of_rows(whole, np.arange(own.start, own.stop), "prefill")
                    edited |= lineup.act(event, shown := values[own].copy(), counted=False)
                    values[own] = shown
        return edited

    def _groups(self, rows: PassRows, site: Site, n_rows: int) -> list[tuple[Lineup, slice]]:
        """Each branch's variant and rows. Built-in edits get their branches in one event."""
        groups: list[tuple[Lineup, slice]] = []
        for branch, own in rows.by_branch(n_rows):
            span = branch.spans[0]
            assert isinstance(span, VariantSpan)
            variant = self._variants[span.variant]
            if groups and groups[-1][0] is variant and variant.is_row_wise_at([site]):
                own = slice(groups.pop()[1].start, own.stop)
            groups.append((variant, own))
        return groups


class VariantRunner:
    """Runs prompts under the `background` experiment, and then under that and each variant.

    `prompts` are spans from position 0, of the sequences 0, 1 and so on. With `logit_ids`, only
    those tokens' logits are returned. With `output`, that site's flat rows take the place of the
    logits, and the variants stop there.
    """

    def __init__(
        self,
        backend: Backend,
        prompts: list[Span],
        variants: Sequence[Lineup],
        background: Lineup,
        logit_ids: tuple[int, ...] | None,
        capture: Iterable[str],
        output: Site | None = None,
    ) -> None:
        plan = backend.plan
        self._prompts, self._variants, self._background = prompts, variants, background
        background.keeps_prompts_apart = True  # A separate run would show it one prompt.
        self._order = {site: i for i, site in enumerate(plan.sites)} | {_TOKENS: -1}
        self._captured = expand_sites(plan, capture)
        self._plan, self._logit_ids, self._output = plan, logit_ids, output
        #: The last site that a variant's run meets, by its place in the order.
        self._horizon = self._order[output or plan.sites[-1]]
        if output:  # The prompts' own runs go on for as long as someone listens.
            heard = (self._order.get(site, 0) for site in (*self._captured, *background.sites))
            plan = plan.derive(ending_at, output, plan.sites[max([self._horizon, *heard])])
        self._sequences = Sequences(backend, plan.info.context_length, plan=plan)
        self._session = self._sequences.session
        #: For each prompt, the rows that a variant was last shown. The next often needs the same.
        self._last_rows: dict[int, PassRows] = {}
        self._all_rows = whole_rows(prompts)
        self._later: dict[tuple[Site, frozenset[Site]], frozenset[Site]] = {}
        self._acts_unnoticed = all(variant.acts_unnoticed for variant in variants)
        self._by_start = defaultdict[_Start | None, list[int]](list)
        for index, variant in enumerate(variants):
            self._by_start[self._start_of(variant)].append(index)
        self._forks: Forks | RecurrentForks = Forks(self._session, len(prompts))
        if plan.recurrences:
            self._forks = RecurrentForks(self._sequences, len(prompts))

    def _start_of(self, variant: Lineup) -> _Start | None:
        """The latest site that a pass can resume at and still meet all the variant's sites."""
        if inside := [site for site in variant.sites if site.encoder]:
            raise EmberError(
                f"a variant cannot act in an encoder, as at {inside[0]}: use run_batch"
            )
        if all(self._order[site] > self._horizon for site in variant.sites):
            return None
        background, last = self._background, min(map(self._order.__getitem__, variant.sites))
        in_order = variant.may_carry_values(background) and (
            any(span.prompt_length != span.end for span in self._prompts)
            or not variant.skips_rows
            or background.may_carry_values()
        )
        if in_order:  # The start's own site is edited ahead of the passes, for all prompts at once.
            last = min([last, *(self._order.get(site, 0) for site in background.code_sites)]) - 1
        earlier = reversed(self._plan.sites[: last + 1])
        site = next((site for site in earlier if can_resume_at(self._plan, site)), _TOKENS)
        return _Start(site, in_order)

    def run(self) -> Iterator[VariantLogits]:
        """The prompts' own logits come first, and then the variants' in any order."""
        lineups = self._background, *self._variants
        prompts = [in_place_of(x.tokens, x.tokens[: x.prompt_length]) for x in self._prompts]
        answers = [span.tokens[span.prompt_length :] for span in self._prompts]
        for lineup in lineups:
            lineup.begin(prompts, answers)
        with ExitStack() as borrowed:
            plan, ids = self._sequences.plan, self._logit_ids
            columns = None if ids is None else np.array(ids)
            heard = (self._captured, *(each.sites for each in lineups))
            if ids and not self._output and not any("after_logits" in sites for sites in heard):
                plan, columns = borrowed.enter_context(only_logits(plan, ids)), np.arange(len(ids))
            for prompt, variant, logits in self._results(plan):
                own = logits if columns is None else logits.take(columns, axis=1)
                yield VariantLogits(prompt, variant, own)
        for lineup in lineups:
            lineup.finish(Outcome(sum(len(span.tokens) for span in self._prompts), 0, 0))

    def captures(self, prompt: int) -> dict[Site, Floats]:
        """The captures of a prompt's run without any variant, once that has been yielded."""
        return {site: self._values[prompt][site].copy() for site in self._captured}

    def _results(self, own: Plan) -> Iterator[VariantLogits]:
        """`own` is the plan of the prompts' own runs."""
        whole = self._plan.derive(ending_at, self._output, self._output) if self._output else own
        starts = [start for start in self._by_start if start]
        resumed = {at: whole.derive(resume_at, at) for at, _ in starts if at != _TOKENS}
        kept = {site for start, plan in resumed.items() for site in (start, *plan.given)}
        self._call = call = Call(own, self._background, kept.union(self._captured))
        self._require_room(call, bool(starts))
        if resumed:
            self._logits = self._sequences.append(self._prompts, call, "prefill")
        else:
            self._logits = call.step(self._session, self._prompts, "prefill", keep_state=False)
        self._values = [call.captures.take(span.number, span.end) for span in self._prompts]
        self._keys = call.row_keys(self._prompts, RowKeys())
        self._sharing = len(share_prefixes(self._prompts, self._keys)) < len(self._prompts)
        for variant in (None, *self._by_start.get(None, ())):
            if variant is not None:
                self._count(_TOKENS, self._variants[variant])
            for prompt, logits in enumerate(self._logits):
                yield VariantLogits(prompt, variant, logits.copy())
        stages = [self._stage(start, resumed.get(start.site, whole)) for start in starts]
        ahead = Ahead(self._begun(x.start.site, index) for x in stages for index in x.members)
        for stage, following in zip_longest(stages, stages[1:]):
            yield from self._resume(stage, ahead, following)

    def _require_room(self, call: Call, has_variants: bool) -> None:
        """Refuse now what could not hold the prompts' own runs, and one variant beside them."""
        logits = [4 * call.plan.output.width * sum(span.chosen) for span in self._prompts]
        n_bytes = 2 * sum(logits) + sum(map(call.captures.n_bytes, self._prompts))
        if has_variants:  # A variant's new rows, all its rows, and the rows of the one before.
            n_bytes += 3 * max(logits)
        claim_memory(n_bytes, f"the logits and captures of {len(logits)} prompt(s) and a variant")

    def _after(self, start: Site, sites: frozenset[Site]) -> frozenset[Site]:
        """Those of the sites that a variant's run meets after its start."""
        if (start, sites) not in self._later:
            first, order = self._order[start], self._order.get
            later = frozenset(site for site in sites if first < order(site, -1) <= self._horizon)
            self._later[start, sites] = later
        return self._later[start, sites]

    def _count(self, start: Site, variant: Lineup) -> None:
        """Count its edits after the start as a full run would, so also those past the output."""
        later = {site for site in variant.sites if self._order[site] > self._order[start]}
        count_edits(variant, self._plan, self._all_rows, later)

    def _stage(self, start: _Start, plan: Plan) -> _Stage:
        # The variants run backwards: a fork can serve an earlier position without a copy, and
        # variants usually come in the order of their positions.
        members = self._by_start[start][::-1]
        sites = self._background.sites.union(*(self._variants[index].sites for index in members))
        later = self._after(start.site, sites)
        request = Request(stops=self._call.embedding_rows.stops | later)
        return _Stage(start, members, plan, later, request)

    def _chores(self, ahead: _Ahead, following: _Stage | None, most_rows: int) -> Iterator[None]:
        """What can be made ready while a pass runs. A user's code runs only between passes."""
        if self._acts_unnoticed:
            yield from ahead.chores(_PASSES_AHEAD * most_rows // len(self._all_rows.tokens))
        if following:
            self._session.prepare(following.plan, following.request)

    def _resume(
        self, stage: _Stage, ahead: _Ahead, following: _Stage | None
    ) -> Iterator[VariantLogits]:
        """Run a stage's variants, which are the next ones of `ahead`."""
        start, members, plan, later, request = stage
        lineups = [self._background, *(self._variants[index] for index in members)]
        listeners = [
            self._call.embedding_rows,
            _LaterSites(self._background, self._variants, later),
        ]
        outputs, unchanged = Outputs(plan.output.width), list[VariantLogits]()
        roots = (x for index in members for x in self._roots(start, index, next(ahead), unchanged))
        whole = not all(each.is_row_wise_at(later) for each in lineups)
        most_branches, most_rows = self._room_in_a_pass(plan)
        most_branches = 1 if start.in_order else most_branches
        for branches in pack(roots, whole=whole, most_branches=most_branches, most_rows=most_rows):
            rows = PassRows(branches, "prefill")
            with meanwhile(self._chores(ahead, following, most_rows)):
                outputs.put(rows, forward(self._session, plan, request, rows, listeners))
            for span in (span for branch in branches for span in hand_on(self._session, branch)):
                assert isinstance(span, VariantSpan)
                self._forks.give_back(span)
                logits, own = outputs.take(span), self._logits[span.prompt]
                if len(logits) < len(own):
                    logits = np.concatenate([own[: len(own) - len(logits)], logits])
                yield VariantLogits(span.prompt, span.variant, logits)
        yield from (each._replace(logits=each.logits.copy()) for each in unchanged)

    def _room_in_a_pass(self, plan: Plan) -> tuple[int, int]:
        """How many variants, and how many rows, the memory budget allows in one pass."""
        longest, chosen = extremes_of(self._prompts)
        fork_bytes = self._session.state_bytes(_PAGE) * min(longest, _PAGE) // _PAGE
        fork_bytes += self._session.snapshots.n_bytes
        # A row's inputs and logits are held twice: in the pass's buffers, and outside them.
        row_bytes = 8 * sum(op.out.width for op in plan.ops if isinstance(op, Given))
        row_bytes += int(8 * chosen * plan.output.width)
        most_branches = how_many(fork_bytes + 8 * plan.output.width, _TOGETHER)
        return most_branches, how_many(row_bytes, PASS_ROWS)

    def _roots(
        self, start: _Start, index: int, changes: list[StartRows], unchanged: list[VariantLogits]
    ) -> list[Branch]:
        """What must be computed for one variant, on all the prompts."""
        spans = []
        for prompt, change in enumerate(changes):
            if span := self._span(change, index, prompt):
                spans.append(span)
            else:
                unchanged.append(VariantLogits(prompt, index, self._logits[prompt]))
        if start.in_order:
            return list(map(in_steps, spans))
        if not self._sharing:
            return list(map(alone, spans))
        numbering = RowKeys()
        keys = [self._row_keys(start.site, span, numbering) for span in spans]
        return share_prefixes(spans, keys)

    def _span(self, change: StartRows, index: int, prompt: int) -> VariantSpan | None:
        """The rows from the first that the variant can change. None if it changes nothing."""
        variant, whole, (start, first, _) = self._variants[index], self._prompts[prompt], change
        length = whole.prompt_length or 0
        if later := self._after(start, variant.sites):
            first = min(first, variant.first_position(prompt, length, later))
        if first >= whole.end:
            return None
        in_background = self._after(start, self._background.sites)
        if start == _TOKENS or not self._background.is_row_wise_at(in_background):
            first = 0
        fork, first = self._forks.take(prompt, first)
        return VariantSpan(
            sequence=fork,
            start=first,
            tokens=whole.tokens[first:],
            chosen=whole.chosen[first:],
            prompt_length=length,
            given=self._values[prompt],
            change=change,
            prompt=prompt,
            variant=index,
        )

    def _begun(self, start: Site, index: int) -> list[StartRows]:
        """Do what a variant needs before its passes, none of which touches a cache."""
        self._count(start, variant := self._variants[index])
        return [self._start_rows(start, variant, prompt) for prompt in range(len(self._prompts))]

    def _start_rows(self, site: Site, variant: Lineup, prompt: int) -> StartRows:
        """Show a variant the rows that it needs of its start site."""
        whole, first = self._prompts[prompt], 0
        if site not in variant.sites:
            return StartRows(site, whole.end, None)
        if not variant.needs_whole_prompts:
            first = variant.first_position(prompt, whole.prompt_length or 0, [site])
        if first >= whole.end:  # The code may edit here, and want only the rows that then differ.
            first = whole.end - 1 if variant.is_row_wise_at([site]) else 0
        old = self._values[prompt][site][first:]
        if (rows := self._last_rows.get(prompt)) is None or rows.branches[0].start != first:
            branch = Branch([whole], first, whole.end, [])
            rows = self._last_rows[prompt] = PassRows([branch], "prefill")
        variant.act(rows.event(site, all_rows=True), new := old.copy())
        [changed] = changed_rows(old, new).nonzero()
        if not len(changed):
            return StartRows(site, whole.end, None)
        return StartRows(site, first + (n_alike := changed.item(0)), new[n_alike:].copy())

    def _row_keys(self, start: Site, span: VariantSpan, numbering: RowKeys) -> list[int]:
        """Two prompts can share a row that is the same in both, before the variant and after."""
        variant, keys = self._variants[span.variant], self._keys[span.prompt]
        if self._after(start, variant.sites):
            keys = keys[: variant.alike_until(span.prompt, span.prompt_length or 0)]
        rows = zip(keys[span.start :], span.given_rows(start, span.start, span.end), strict=False)
        return keys[: span.start] + [numbering.of_other((key, row.tobytes())) for key, row in rows]


def logits_of_residuals(backend: Backend, residuals: Floats) -> Floats:
    """The logits that each row gives as the last layer's output."""
    start = Site(f"{backend.plan.info.n_layers - 1}:after_layer")
    plan, session = backend.plan.derive(resume_at, start), backend.session()
    if residuals.ndim == 3 and residuals.shape[1] < backend.plan.at[start].out.n_streams:
        plan = plan.derive(with_fewer_streams, residuals.shape[1])
    claim_memory(4 * len(residuals) * plan.output.width, f"the logits of {len(residuals)} rows")
    logits = np.empty((len(residuals), plan.output.width), np.float32)
    together = how_many(4 * plan.output.width, min(2 * _TOGETHER, len(residuals)))
    for first in range(0, len(residuals), together):
        part = residuals[first : first + together]
        span = Span(0, 0, [0] * len(part), [True] * len(part), given={start: part})
        rows = PassRows([alone(span)], "prefill")
        found = forward(session, plan, Request(), rows, [])
        copy_arrays([(logits[first : first + len(part)], found)], session.team)
    return logits
