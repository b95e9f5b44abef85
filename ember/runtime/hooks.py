"""What listens during one call: at most one experiment, and captures, hashes and a trace."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ember.provenance.step_hashes import StepHashes
from ember.provenance.trace import Trace
from ember.errors import EmberError
from ember.experiments.activation_stats import ActivationStats
from ember.experiments.protocol import Event, Experiment, Outcome, Phase
from ember.backends.lowering import Request
from ember.plan.ops import EMBEDDING, Op, Plan
from ember.plan.sites import LOGIT_STAGES, Site, resolve_sites
from ember.row_tokens import RowSource
from ember.backends.protocol import Floats, PassRows


class Hooks:
    """Building one checks every site, so a bad name fails before any work."""

    def __init__(
        self,
        plan: Plan,
        experiment: Experiment | None,
        capture: Iterable[str] = (),
        *,
        record: bool = False,
        trace: Trace | None = None,
        logit_ids: tuple[int, ...] | None = None,
        picked: bool = False,
    ) -> None:
        """If `picked`, the rows marked for logits get none, and are the only rows captured."""
        self.experiment, self._logit_ids, self.picked = experiment, logit_ids, picked
        self._plan = plan
        available = plan.encoder_sites + plan.sites
        self.sites_in_order: list[Site] = []
        self.interventions = 0
        #: Whether the built-in observer reads this step through taps, and how it last did.
        self.stats_by_taps = False
        self._stats_reader: tuple[dict[Site, Floats], Callable[[int, int], None]] | None = None
        if experiment is not None:
            if not isinstance(experiment, Experiment):
                raise EmberError(
                    "experiment must be one instance of an ember.Experiment subclass "
                    f"(one experiment a run), not {experiment!r}"
                )
            self.experiment = experiment = experiment._for_call()
            experiment.on_model_loaded(plan.info)
            names = experiment.sites(plan.info)
            self.sites_in_order = resolve_sites(names, available, plan.info.n_layers)
        self.sites = frozenset(self.sites_in_order)
        self.captured: dict[Site, dict[int, list[Floats]]] = {
            site: defaultdict(list)
            for site in resolve_sites(capture, available, plan.info.n_layers)
        }
        self._taps = frozenset(self.captured)
        #: For each sequence: the rows of its media, and how many rows each encoder plan has read.
        self.encoded: dict[tuple[RowSource, int], Floats] = {}
        self.encoder_rows = Counter[tuple[Plan, int]]()
        self.readers: list[Callable[[dict[Site, Floats]], None]] = []
        self.hashes = StepHashes(plan) if record else None
        if self.hashes is not None:
            self.tap(self.hashes.sites, self.hashes.add)
        self.trace = trace
        if trace is not None:
            if not isinstance(trace, Trace):
                raise EmberError(f"trace must be an ember.Trace or None, not {trace!r}")
            trace._begin_call(plan, experiment.name if experiment is not None else None)

    @property
    def idle(self) -> bool:
        """Whether nothing could notice rows that are computed and thrown away."""
        return self.experiment is None and self.trace is None and not self._taps

    def listens_at(self, site: Site) -> bool:
        return site in self.sites or site in self._taps

    def result_bytes(self, n_rows: int, n_logit_rows: int) -> int:
        """What the logits and captures of one prompt take, but for an encoder's."""
        n_logits = 0 if self.picked else len(self._logit_ids or range(self._plan.logits.width))
        n_values = n_logit_rows * n_logits
        for site in self.captured.keys() & self._plan.hooks.keys():
            row = math.prod(n_rows if n < 0 else n for n in self._plan.hooks[site].shape)
            n_values += row * (n_logit_rows if self.picked or site in LOGIT_STAGES else n_rows)
        return 4 * n_values

    def encoder_request(self) -> Request:
        return Request(self.sites, True, False, self._taps)

    def tap(self, sites: Iterable[Site], reader: Callable[[dict[Site, Floats]], None]) -> None:
        """Lend these sites' values to `reader`, along with any others that are tapped."""
        self._taps = self._taps.union(sites)
        self.readers.append(reader)

    def require_no_logit_captures(self) -> None:
        for site in self.captured:
            if site in LOGIT_STAGES:
                raise EmberError(f'cannot capture {site} with logits="none": no row reaches it')

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        if self.experiment is not None:
            self.experiment.before_prefill([tuple(prompt) for prompt in prompts])

    def finish(self, outcome: Outcome) -> None:
        if self.experiment is not None:
            self.experiment.on_generation_complete(outcome)

    def begin_step(self, logits: bool, keep_cache: bool, one_row_decode: bool) -> Request:
        """A step is a whole prefill or one decode, however many passes it takes."""
        if self.hashes is not None:
            self.hashes.begin_step()
        sites, taps, traced = self.sites, self._taps, self.trace is not None
        is_stats = type(self.experiment) is ActivationStats
        self.stats_by_taps = is_stats and one_row_decode and not traced
        if self.stats_by_taps:
            sites, taps = frozenset(), taps | sites if taps else sites
        logits = logits and not self.picked
        return Request(sites, logits, keep_cache, taps, traced, None, self._logit_ids, self.picked)

    def read_stats(self, values: dict[Site, Floats], position: int, sequence: int) -> None:
        assert isinstance(self.experiment, ActivationStats)
        if self._stats_reader is None or self._stats_reader[0] is not values:
            own = {site: row for site, row in values.items() if site in self.sites}
            self._stats_reader = values, self.experiment._step_reader(own)
        self._stats_reader[1](position, sequence)

    def take_captures(self, sequence: int) -> dict[Site, Floats]:
        """One sequence's captured values, as any experiment left them."""
        for site, pieces in self.captured.items():
            if sequence not in pieces:
                raise EmberError(f"cannot capture {site}: the prompt has nothing for that encoder")
        return {
            site: (_join_patterns if site.stage == "pattern" and not site.encoder else _join)(
                pieces.pop(sequence)
            )
            for site, pieces in self.captured.items()
        }


@dataclass(frozen=True)
class PassListener:
    """Hands what a backend reports during one pass to whoever asked for it."""

    hooks: Hooks
    rows: PassRows
    phase: Phase

    def _rows_at(self, site: Site) -> NDArray[np.bool_] | slice:
        return self.rows.wants_logits if site in LOGIT_STAGES else slice(None)

    def _put_given_rows(self, values: Floats) -> None:
        encoded = self.hooks.encoded
        for row, token in self.rows.row_tokens.items():
            if (key := (token.source, int(self.rows.sequences[row]))) not in encoded:
                encoded[key] = token.source.rows(self.hooks, key[1])
            if encoded[key].shape[1] != values.shape[1] or token.index >= len(encoded[key]):
                raise EmberError("the prompt has embedding rows that were made for another model")
            values[row] = encoded[key][token.index]

    def on_site(self, site: Site, values: Floats) -> bool:
        if site == EMBEDDING:
            self._put_given_rows(values)
            return True
        hooks, rows, chosen = self.hooks, self.rows, self._rows_at(site)
        assert hooks.experiment is not None
        event = Event(
            site, self.phase, rows.positions[chosen].copy(), rows.sequences[chosen].copy()
        )
        start_ns = time.perf_counter_ns()
        edited = _call(hooks.experiment, event, values)
        hooks.interventions += edited
        if hooks.trace is not None:
            hooks.trace._add_hook(site, self.phase, rows.positions[chosen], start_ns, values)
        return edited

    def on_taps(self, values: dict[Site, Floats]) -> None:
        if self.hooks.stats_by_taps:
            self.hooks.read_stats(values, int(self.rows.positions[0]), int(self.rows.sequences[0]))
        for reader in self.hooks.readers:
            reader(values)
        for site in values.keys() & self.hooks.captured.keys():
            chosen = self.rows.wants_logits if self.hooks.picked else self._rows_at(site)
            sequences = self.rows.sequences[chosen]
            for sequence in set(sequences.tolist()):
                self.hooks.captured[site][sequence].append(values[site][sequences == sequence])

    def on_op(self, op: Op, n_rows: int, start_ns: int, end_ns: int, output: Floats | None) -> None:
        assert self.hooks.trace is not None
        positions = self.rows.positions
        computed = positions if n_rows == len(positions) else positions[self.rows.wants_logits]
        self.hooks.trace._add_op(op, self.phase, computed, start_ns, end_ns, output)


def _call(experiment: Experiment, event: Event, values: Floats) -> bool:
    edits = not experiment.observation_only
    shown = values.view()
    shown.flags.writeable = edits
    result: object = experiment.on_site(event, shown)
    if result is not None and result is not shown:
        raise EmberError(
            f"{experiment.name}.on_site returned a value at {event.site}, which would be ignored: "
            "change the array in place, as in `values[...] = new`"
        )
    return edits


def _join(pieces: list[Floats]) -> Floats:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _join_patterns(pieces: list[Floats]) -> Floats:
    """Each pass had its own number of keys. The result has one for each row of the sequence."""
    length = sum(map(len, pieces))
    joined = np.zeros((length, pieces[0].shape[1], length), np.float32)
    start = 0
    for piece in pieces:
        end = start + len(piece)
        joined[start:end, :, :end] = piece[:, :, :end]
        start = end
    return joined
