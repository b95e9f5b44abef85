"""The tape: a forward pass that is kept, and run backwards from gradients at any sites."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from ember.api.results import Captures
from ember.backends.capacity import claim_memory
from ember.backends.protocol import Backend
from ember.errors import EmberError, is_many, one_of
from ember.experiments.lineup import AnyExperiment
from ember.experiments.protocol import Outcome
from ember.formats.tensors import as_array
from ember.plan.ops.op import RULES, Rule
from ember.plan.plan import Plan
from ember.plan.sites import Site, names_site, tidy
from ember.plan.transforms.gradient import Backward
from ember.plan.transforms.holds import HOLDS, Hold
from ember.plan.values import Floats
from ember.runtime.call import expand_sites, lineup_for
from ember.runtime.driver import unseen_keys
from ember.runtime.gradients import require_language_sites
from ember.runtime.spans import prompt_span
from ember.runtime.tape import KeptPass, Seed


class _BySite(Captures):
    """Gradients by site, which can also be looked up by a name such as "-1:after_mlp"."""

    def __missing__(self, name: str) -> Floats:
        found = [site for site in self if names_site(tidy(name), site, self.n_layers)]
        if len(found) != 1:
            raise KeyError(f"{name!r} is not one of the sites that `at` named")
        return self[found[0]]


def _lacks_patterns(plan: Plan) -> bool:
    """Whether some layer mixes positions by a state alone."""
    layers = {op.layer for op in plan.ops if op.carries}
    return any(f"{layer}:pattern" not in plan.at for layer in layers)


def _checked_holds(given: object, is_recurrent: bool) -> frozenset[Hold]:
    names: list[Any] = list(given) if is_many(given) else [] if given is None else [given]
    for name in names:
        one_of("hold", name, HOLDS)
    if is_recurrent and "patterns" in names:
        raise EmberError("this model's recurrent layers have no patterns, so those cannot be held")
    return frozenset(names)


class Tape:
    """A forward pass that is kept, to be run backwards many times. `Model.linearize` makes it.

    `tape["8:after_layer"]` is a site's forward value, [positions, ...], after any edits there.

    Attributes:
        tokens: The prompt's ids.
        rule: "exact" or "relp".
        hold: What counts as a constant in the backward pass.
        nbytes: The memory that the kept values take.
    """

    def __init__(
        self,
        backend: Backend,
        tokens: list[int],
        experiment: AnyExperiment,
        rule: Rule,
        hold: Iterable[Hold] | Hold,
    ) -> None:
        self._plan, self._lock = backend.plan, threading.Lock()
        one_of("rule", rule, RULES)
        self.tokens, self.rule = tokens, rule
        self.hold = _checked_holds(hold, _lacks_patterns(self._plan))
        lineup = lineup_for(self._plan, experiment)
        lineup.begin([tokens])
        kept = KeptPass(backend, [prompt_span(0, tokens, "all")], lineup, self._plan.sites)
        lineup.finish(Outcome(len(tokens), 0, 0))
        self._kept: KeptPass | None = kept
        self.nbytes = kept.n_bytes

    def __repr__(self) -> str:
        state = "closed" if self._kept is None else f"{self.nbytes / 1e6:,.1f} MB"
        held = f", holding {', '.join(sorted(self.hold))}" if self.hold else ""
        return f"<ember.Tape of {len(self.tokens)} token(s), {self.rule}{held}, {state}>"

    def __reduce__(self) -> NoReturn:
        raise EmberError("a tape cannot be pickled or copied: call linearize where it is needed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the kept values. What the tape has returned stays valid."""
        self._kept = None

    def _open(self) -> KeptPass:
        if self._kept is None:
            raise EmberError("this tape is closed: call linearize again")
        return self._kept

    def _sites(self, names: Iterable[str]) -> list[Site]:
        require_language_sites(sites := expand_sites(self._plan, names))
        return sites

    def _site(self, name: str) -> Site:
        if len(sites := self._sites([name])) > 1:
            raise EmberError(f"{name!r} is {len(sites)} sites: name one at a time")
        return sites[0]

    def _shape(self, site: Site) -> tuple[int, ...]:
        return len(self.tokens), *self._plan.at[site].out.shape(len(self.tokens))

    def __getitem__(self, site: str) -> Floats:
        return self._open().value(0, self._site(site))

    def __contains__(self, site: object) -> bool:
        try:
            return isinstance(site, str) and bool(self._site(site))
        except EmberError:
            return False

    def _seed(self, site: Site, given: ArrayLike) -> Floats:
        array, shape = as_array(f"the seed at {site}", given), self._shape(site)
        if array.dtype.kind not in "fiub" or shape not in (array.shape, array.shape[1:]):
            raise EmberError(
                f"the seed at {site} must be numbers of the shape {shape}, as the site's value is, "
                f"or a stack of those, [seeds, ...], and not {array.dtype} {array.shape}. For one "
                "position, fill that row of an array of zeros"
            )
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
        if self._plan.at[site].out.by_key:  # A key that a position cannot see has no gradient.
            unseen = unseen_keys(self._plan, site, np.arange(shape[0], dtype=np.int32), shape[0])
            return np.where(unseen, np.float32(0), array)
        return array

    def _seeds(self, given: Mapping[str, ArrayLike]) -> tuple[dict[Site, Floats], int | None]:
        """Each site's stack of seeds, and how many those are if the caller stacked any."""
        if not isinstance(given, Mapping) or not given:
            raise EmberError('seeds must be a dict of arrays by site, such as {"8:after_layer": g}')
        seeds = {(site := self._site(name)): self._seed(site, g) for name, g in given.items()}
        if len(seeds) < len(given):
            raise EmberError(f"two of the seeds {list(given)} are at one site: give their sum")
        counts = {len(g) for site, g in seeds.items() if g.ndim > len(self._shape(site))}
        if len(counts) > 1:
            raise EmberError(f"the stacks of seeds must have one length, not {sorted(counts)}")
        count = min(counts, default=None)
        shapes = {site: (1 if count is None else count, *self._shape(site)) for site in seeds}
        return {site: np.broadcast_to(g, shapes[site]) for site, g in seeds.items()}, count

    def vjp(self, seeds: Mapping[str, ArrayLike], at: Iterable[str]) -> dict[Site, Floats]:
        """The gradient, at some sites, of the sum of each seed times its own site's value.

        Args:
            seeds: For each of some sites, an array in the shape of that site's value. With one more
                first axis, it is a stack of seeds, each of which gets its own gradient with the
                bits that it has alone. An array without that axis joins every seed of a stack.
            at: The sites, such as `["4:after_layer", "*:neurons"]`.

        Returns:
            For each site of `at`, float32 in the shape of its value, after any axis of seeds. A
            seeded site's gradient includes its own seed. That of a site after every seed is 0.
        """
        kept, (placed, count) = self._open(), self._seeds(seeds)
        if not (sites := self._sites(at)):
            raise EmberError("at must name at least one site")
        n_seeds = 1 if count is None else count
        n_values = n_seeds * sum(math.prod(self._shape(site)) for site in sites)
        claim_memory(4 * n_values, f"the gradients of {n_seeds} seed(s) at {len(sites)} site(s)")
        results = {site: np.zeros((n_seeds, *self._shape(site)), np.float32) for site in sites}
        rows = np.zeros((n_seeds, len(self.tokens)), bool)
        for site, stack in placed.items():
            is_seeded = stack.any(axis=tuple(range(2, stack.ndim)))
            if not np.isfinite(stack[is_seeded]).all():
                raise EmberError(f"the seed at {site} is not finite in float32")
            rows |= is_seeded
        each = [
            Seed(
                0, {x: g[n] for x, g in placed.items()}, own, {x: g[n] for x, g in results.items()}
            )
            for n, own in enumerate(rows.tolist())
        ]
        backward = Backward(frozenset(sites), kept.edited, self.rule, self.hold, frozenset(placed))
        with self._lock:
            kept.backward(backward, each)
        # What is not finite spreads to every earlier site, so the first one shows it.
        if not np.isfinite(results[sites[0]]).all():
            raise EmberError(f"the gradient at {sites[0]} is not finite")
        found = _BySite({site: g[0] if count is None else g for site, g in results.items()})
        found.n_layers = self._plan.info.n_layers
        return found
