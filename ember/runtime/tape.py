"""Keeps a forward pass of some prompts, and runs it backwards from any seeds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ember._copies import copy_arrays
from ember.backends.capacity import claim_memory, how_many
from ember.backends.protocol import PASS_ROWS, Backend
from ember.backends.schedule import Request
from ember.experiments.lineup import Lineup
from ember.experiments.where import Old
from ember.plan.plan import Plan
from ember.plan.sites import Site
from ember.plan.transforms.gradient import Backward, gradient_at, seed_at
from ember.plan.transforms.later_rows import only_later_rows
from ember.plan.transforms.tape import Taping, from_the_tape, recalled, taping
from ember.plan.values import Floats, Kept
from ember.runtime.call import Call
from ember.runtime.driver import UNSEEN, forward
from ember.runtime.gradients import Undoing
from ember.runtime.passes import PassRows, pack
from ember.runtime.spans import Span, alone, extremes_of


@dataclass(eq=False)
class Seed:
    """Gradients that are placed at sites of one prompt, each in the shape of a whole capture."""

    prompt: int
    placed: Mapping[Site, Floats]
    #: The rows in which any of them is not 0.
    rows: list[bool]
    #: Zeros, which the gradients at these sites overwrite as far as the seed reaches.
    results: Mapping[Site, Floats] = field(default_factory=dict)


@dataclass(eq=False)
class _Rewound(Span):
    """A seed's rows. Each seed is a sequence of its own, so attention never mixes two."""

    seed: Seed = field(kw_only=True)

    @property
    def number(self) -> int:
        return self.seed.prompt


class _Rewinding(Undoing):
    def __init__(self, plan: Plan, lineup: Lineup, tape: Taping, backward: Backward) -> None:
        super().__init__(plan, lineup)
        self._tape, self._holds_norms = tape, "norms" in backward.hold
        self._shown = {gradient_at(x): x for x in backward.at if gradient_at(x) in plan.at}
        self.taps = frozenset(self._shown)
        self.stops |= plan.at.keys() & map(recalled, tape.edited)

    def _old(self, rows: PassRows, site: Site) -> Old:
        op, (_, positions, _, chosen, _, kept) = self._tape.at[site], rows.rows
        assert kept is not None
        slot, own = self._tape.slots[op.inputs[0]], chosen if op.chosen_only else slice(None)
        values = np.zeros((len(positions), *op.out.shape(int(positions.max()) + 1)), np.float32)
        values[own] = slot.read(op.out, kept.of(own), positions[own], UNSEEN.get(site.stage, 0))
        return Old(values, self._holds_norms)

    def on_taps(self, rows: PassRows, values: dict[Site, Floats]) -> None:
        for name, gradient in values.items():
            site, pairs = self._shown[name], []
            for branch, own in rows.by_branch(len(gradient)):
                [span] = branch.spans
                assert isinstance(span, _Rewound)
                result = span.seed.results[site][: span.end]
                if self._tape.at[site].out.by_key:
                    result[..., : span.end] = gradient[own, :, : span.end]
                elif len(gradient) < len(rows.tokens):
                    result[span.chosen] = gradient[own]
                else:
                    pairs.append((result, gradient[own]))
            copy_arrays(pairs, rows.team)


class _Summing(_Rewinding):
    def on_taps(self, rows: PassRows, values: dict[Site, Floats]) -> None:
        for name, gradient in values.items():
            for branch, own in rows.by_branch(len(gradient)):
                [span] = branch.spans
                assert isinstance(span, _Rewound)
                seeded = gradient[own][-sum(span.chosen) :]
                # Along this axis, NumPy adds one row after another.
                span.seed.results[self._shown[name]][:] = seeded.sum(axis=0, dtype=np.float64)


class KeptPass:
    """Runs `spans`, which are whole prompts, and keeps what gradients between `sites` need.

    Only the chosen rows have the sites after the last layer.
    """

    def __init__(
        self, backend: Backend, spans: list[Span], lineup: Lineup, sites: Iterable[Site]
    ) -> None:
        backend = backend.on_host()
        self.edited = lineup.edited_sites.intersection(backend.plan.at)
        plan = backend.plan.derive(taping, frozenset(sites), self.edited)
        assert isinstance(plan, Taping)
        self._plan, self._spans, self._lineup = plan, spans, lineup
        for_any, by_key, if_chosen = plan.sizes
        sizes = [
            for_any + by_key * np.arange(1, span.end + 1) + if_chosen * np.array(span.chosen)
            for span in spans
        ]
        ends = np.cumsum(np.concatenate([[0], *sizes]), dtype=np.int64)
        self.n_bytes, n_tokens = 4 * int(ends[-1]), len(ends) - 1
        session, call = backend.session(), Call(plan, lineup, whole_prompts=True)
        longest, chosen = extremes_of(spans)
        working = longest * session.row_bytes(plan, call.request(spans, False), longest, chosen)
        n_bytes = self.n_bytes + working + session.state_bytes(longest)
        claim_memory(n_bytes, f"the tape and working memory of {n_tokens} token(s)")
        memory, first = np.empty(ends[-1], np.float32), 0
        for span in spans:
            span.kept, first = Kept(memory, ends[first : first + span.end]), first + span.end
        call.step(session, spans, "prefill", keep_state=False, consume=lambda *_: None)
        self._session = backend.session()  # The forward pass's buffers are of no further use.

    def value(self, prompt: int, site: Site) -> Floats:
        """A site's rows, as a capture has them."""
        span, op = self._spans[prompt], self._plan.at[site]
        assert span.kept is not None
        own = np.array(span.chosen) if op.chosen_only else slice(None)
        kept, positions = span.kept.of(own), np.arange(span.end, dtype=np.int32)[own]
        return self._plan.slots[op.out].read(op.out, kept, positions, UNSEEN.get(site.stage, 0))

    def backward(self, backward: Backward, seeds: Sequence[Seed]) -> None:
        """Fill each seed's `results`. Its bits depend on no other seed."""
        plan = self._plan.derive(from_the_tape, backward)
        self._rewind(plan, _Rewinding(plan, self._lineup, self._plan, backward), backward, seeds)

    def backward_sums(self, backward: Backward, seeds: Sequence[Seed]) -> None:
        """Fill each seed's `results` with one row: the gradient's sum over the seed's own rows.

        The rows must be consecutive, and the sites must be of the stream. No gradient flows from an
        earlier row to a later one, so only a model with recurrent layers computes the earlier rows.
        """
        plan = self._plan.derive(from_the_tape, backward)
        plan = plan if self._plan.recurrences else plan.derive(only_later_rows)
        self._rewind(plan, _Summing(plan, self._lineup, self._plan, backward), backward, seeds)

    def _rewind(
        self, plan: Plan, listener: _Rewinding, backward: Backward, seeds: Sequence[Seed]
    ) -> None:
        # A seed with an axis of keys has them all, so its pass must too.
        is_whole = any(self._plan.at[site].out.by_key for site in backward.seeded)
        spans = [self._span(*each, is_whole) for each in enumerate(seeds) if any(each[1].rows)]
        if not spans:
            return
        request = Request(stops=listener.stops, taps=listener.taps, eager_taps=True)
        longest, chosen = extremes_of(spans)
        most_rows = how_many(self._session.row_bytes(plan, request, longest, chosen), PASS_ROWS)
        for branches in pack(map(alone, spans), whole=True, most_rows=most_rows):
            forward(self._session, plan, request, PassRows(branches, "prefill"), [listener])
            for branch in branches:
                self._session.truncate(branch.spans[0].sequence, 0)

    def _span(self, sequence: int, seed: Seed, is_whole: bool) -> _Rewound:
        """A seed's rows, up to the last seeded one. No gradient reaches the later rows."""
        whole = self._spans[seed.prompt]
        end = whole.end if is_whole else whole.end - seed.rows[::-1].index(True)
        given = {seed_at(site): values for site, values in seed.placed.items()}
        rows = whole.tokens[:end], seed.rows[:end], whole.prompt_length
        return _Rewound(sequence, 0, *rows, given=given, kept=whole.kept, seed=seed)
