"""What listens during one call: at most one experiment, and any captures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ember.errors import EmberError
from ember.experiments.protocol import Event, Experiment, Outcome, Phase
from ember.plan.ops import Plan
from ember.plan.sites import Site, resolve_sites
from ember.runtime.backend import Floats, OnSite, PassRows


class Hooks:
    """Building one checks every site, so a bad name fails before any work."""

    def __init__(
        self, plan: Plan, experiment: Experiment | None, capture: Iterable[str] = ()
    ) -> None:
        self._experiment = experiment
        self._captures = resolve_sites(capture, plan.sites, plan.info.n_layers)
        self._pieces: dict[Site, dict[int, list[Floats]]] = {
            site: defaultdict(list) for site in self._captures
        }
        self.experiment_sites: frozenset[Site] = frozenset()
        if experiment is not None:
            if not isinstance(experiment, Experiment):
                raise EmberError(
                    "experiment must be one instance of an ember.Experiment subclass "
                    f"(one experiment a run), not {experiment!r}"
                )
            experiment.on_model_loaded(plan.info)
            names = experiment.sites(plan.info)
            self.experiment_sites = frozenset(resolve_sites(names, plan.sites, plan.info.n_layers))
        self.sites = self.experiment_sites.union(self._captures)

    def require_no_logit_captures(self) -> None:
        for site in self._captures:
            if site.layer is None:
                raise EmberError(f'cannot capture {site} with logits="none": no row reaches it')

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        if self._experiment is not None:
            self._experiment.before_prefill([tuple(prompt) for prompt in prompts])

    def finish(self, outcome: Outcome) -> None:
        if self._experiment is not None:
            self._experiment.on_generation_complete(outcome)

    def for_pass(self, rows: PassRows, phase: Phase) -> OnSite:
        def on_site(site: Site, values: Floats) -> bool:
            chosen = rows.wants_logits if site.layer is None else slice(None)
            sequences, edited = rows.sequences[chosen], False
            if self._experiment is not None and site in self.experiment_sites:
                event = Event(site, phase, rows.positions[chosen].copy(), sequences.copy())
                edited = _call(self._experiment, event, values)
            if site in self._pieces:
                for sequence in set(sequences.tolist()):
                    self._pieces[site][sequence].append(values[sequences == sequence])
            return edited

        return on_site

    def take_captures(self, sequence: int) -> dict[Site, Floats]:
        """One sequence's captured values, as any experiment left them."""
        return {
            site: (_join_patterns if site.stage == "pattern" else _join)(pieces.pop(sequence))
            for site, pieces in self._pieces.items()
        }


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
