"""Adam on edits' arrays, in float64. Only operations whose bits IEEE 754 fixes decide a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ember import EmberError
from ember.errors import NotFinite, finite_number, is_many
from ember.experiments.arrays import Use, as_basis, frozen_copy, orthonormal
from ember.experiments.learning import Key, Learnable
from ember.formats.json_files import Json
from ember.plan.products import repeatable_product as product
from ember.plan.values import Doubles, Floats
from ember.text.probabilities import softmax

Rate = float | Mapping[str, float] | None
Rates = Rate | Sequence[Rate]

_DECAYS, _EPSILON = (0.9, 0.999), 1e-8
_LARGEST_SQUARE = float(np.finfo(np.float32).max)
_FURTHEST = 2.0**24  # An array may move this far. Beside such values, float32 loses a model's own.
# A vector's rate is this share of its site's RMS, and a direction's this share of its length.
_SHARE = 0.01
# A factor moves as fast as a mask whose log-odds have their usual rate can.
_RATES = {"basis": 0.01, "weight": 0.004, "mask": 0.025}
_RATE_OF_ODDS = 0.1
# Log-odds start from -2 for a mask of 0 to 2 for one of 1. Beyond the bound, none would come back.
_FIRST_ODDS, _MOST_ODDS = 2.0, 8.0
# This is 11 ** (-2 / 3). At these odds, half the draws of a mask are 0.
_ODDS_OF_ZERO = 0.20218000823357416


def _square(x: Doubles) -> float:
    return float((x * x).sum())


def given_rates(given: Rates, keys: Sequence[Key], n_edits: int) -> list[float | None]:
    """A rate for each array, or None for its default."""
    is_listed = is_many(given) and not isinstance(given, Mapping)
    each: list[object] = list(given) if is_many(given) and is_listed else [given] * n_edits
    if len(each) != n_edits:
        raise EmberError(f"rate must be a number, or a list for the {n_edits} edit(s), not {given}")
    rates: list[float | None] = []
    for number, own in enumerate(each):
        names = [name for at, name in keys if at == number or not is_listed]
        if isinstance(own, Mapping) and (unknown := sorted(own.keys() - names)):
            raise EmberError(f"rate names {unknown[0]!r}, but the arrays are {sorted({*names})}")
    for number, name in keys:
        rate = own.get(name) if isinstance(own := each[number], Mapping) else own
        rates.append(None if rate is None else finite_number("a rate", rate))
        if (rates[-1] or 0) < 0:
            raise EmberError(f"a rate cannot be {rate}: to lower the metric, give minimize=True")
    return rates


class _Draw(NamedTuple):
    """One step's masks. `slope` is their derivative by their log-odds."""

    values: Doubles
    slope: Doubles
    #: The masks' odds of being low.
    against: Doubles


class Optimiser:
    """Raises a metric. All that changes is in `state`, which a checkpoint stores.

    With `sparsity`, a mask is a hard-concrete gate, and what is learned is its log-odds.
    """

    def __init__(
        self,
        arrays: dict[Key, Learnable],
        seed: int,
        max_norm: float | None,
        sparsity: float | None,
    ) -> None:
        self.keys, self._uses = list(arrays), [each.use for each in arrays.values()]
        self._seed, self._max_norm, self._sparsity = seed, max_norm, sparsity
        for name, value, use in (("max_norm", max_norm, "vector"), ("sparsity", sparsity, "mask")):
            if value is not None and use not in self._uses:
                raise EmberError(f"{name} is for a {use}, but none of the edits has one")
        first = [self._first(each) for each in arrays.values()]
        self._start = first
        zeros = [np.zeros_like(x) for x in first]
        self.state: Json = {"now": first, "before": first, "means": zeros, "squares": zeros}
        self.state["decayed"], self._draws = [1.0, 1.0], dict[int, _Draw]()

    def _is_gate(self, use: Use) -> bool:
        return use == "mask" and self._sparsity is not None

    def _first(self, given: Learnable) -> Doubles:
        use, x = given.use, given.values.astype(np.float64)
        if not self._is_gate(use):
            return as_basis(x) if use == "basis" else self._allowed(use, x)
        if given.has_unused:
            raise EmberError(
                "with sparsity, a mask needs an entry for each head or neuron that its edit "
                "chooses, and no others, since those would seem to be removed"
            )
        if not 0 <= x.min() <= x.max() <= 1:
            raise EmberError("with sparsity, a mask must start between 0 and 1, such as at ones")
        return np.asarray(_FIRST_ODDS * (2 * x - 1))

    def _allowed(self, use: Use, x: Doubles) -> Doubles:
        """The nearest values that such an array may have."""
        if use == "basis":
            return orthonormal(x)
        if use == "vector" and self._max_norm and (norm := np.sqrt(_square(x))) > self._max_norm:
            return np.asarray(x * (self._max_norm / norm))
        return np.asarray(np.clip(x, -_MOST_ODDS, _MOST_ODDS) if self._is_gate(use) else x)

    def default_rate(self, index: int, site_rms: float) -> float:
        (number, _), use = self.keys[index], self._uses[index]
        if use == "vector":
            return _SHARE * (site_rms or 1)
        if use == "direction":
            return _SHARE * float(np.sqrt(_square(self.state["now"][index])))
        if self._is_gate(use):
            return _RATE_OF_ODDS
        return _RATES["weight" if (number, "weight") in self.keys else use]

    def arrays(self, step: int) -> dict[Key, Floats]:
        """What the edits have in this step. Gates are drawn now."""
        values, uses = list(self.state["now"]), enumerate(self._uses)
        if gates := [index for index, use in uses if self._is_gate(use)]:
            stream = np.random.RandomState(np.random.MT19937([self._seed, step, 1]))
            self._draws = {index: _drawn(values[index], stream) for index in gates}
        for index, draw in self._draws.items():
            values[index] = draw.values
        return dict(zip(self.keys, map(frozen_copy, values), strict=True))

    def final(self, which: str) -> list[tuple[Floats, Floats | None]]:
        """Each array, as it is "now" or was "before". A gate is rounded, and has its chance too."""
        return [
            (frozen_copy(np.where(x > 0, 1, 0)), frozen_copy(_chance(_against(x))))
            if self._is_gate(use)
            else (frozen_copy(x), None)
            for use, x in zip(self._uses, self.state[which], strict=True)
        ]

    def _gradient(self, index: int, slope: Doubles) -> Doubles:
        """The gradient of what is learned, from the `slope` of the edit's array."""
        use, x = self._uses[index], self.state["now"][index]
        if use == "basis":  # Only the part of the slope that keeps the rows orthonormal counts.
            overlap = product(slope, x.T)
            return slope - product((overlap + overlap.T) / 2, x)
        if self._is_gate(use):
            draw, price = self._draws[index], self._sparsity or 0.0
            # A negative price is on a gate's chance of not being 1, the mirror image.
            chance = _chance(draw.against if price >= 0 else 1 / draw.against)
            return slope * draw.slope - price * chance * (1 - chance)
        return slope

    def stepped(self, slopes: list[Doubles], rates: list[float]) -> Json:
        """The state after a step, given the metric's gradient for each of the last `arrays`."""
        old, (first, second) = self.state, _DECAYS
        decayed = [old["decayed"][0] * first, old["decayed"][1] * second]
        new: Json = {
            "before": old["now"],
            "decayed": decayed,
            "now": [],
            "means": [],
            "squares": [],
        }
        for index, (slope, rate) in enumerate(zip(slopes, rates, strict=True)):
            g = self._gradient(index, slope)
            mean = first * old["means"][index] + (1 - first) * g
            square = second * old["squares"][index] + (1 - second) * g * g
            move = mean / (1 - decayed[0]) / (np.sqrt(square / (1 - decayed[1])) + _EPSILON)
            with np.errstate(all="ignore"):
                x = old["now"][index] + rate * move
                x = self._allowed(self._uses[index], x) if np.isfinite(_square(x)) else x
            for name, value in {"now": x, "means": mean, "squares": square}.items():
                new[name].append(np.asarray(value))
        return new

    def require_finite(self) -> None:
        """Refuse huge arrays. They would overflow a norm, whose zeros would look like a result."""
        for (number, name), x, start in zip(self.keys, self.state["now"], self._start, strict=True):
            with np.errstate(all="ignore"):
                if not (_square(x) < _LARGEST_SQUARE and _square(x - start) < _FURTHEST**2):
                    raise NotFinite(f"the {name} of edit {number} is too large for float32")


def _against(odds: Doubles) -> Doubles:
    """exp(-odds). NumPy's own exp has other bits on other CPUs."""
    shares = softmax(np.append(-odds, 0).astype(np.float32))
    return np.asarray(shares[:-1] / shares[-1]).reshape(odds.shape)


def _chance(against: Doubles) -> Doubles:
    """The chance that a gate's draw is not 0."""
    return np.asarray(1 / (1 + against * _ODDS_OF_ZERO))


def _drawn(odds: Doubles, stream: np.random.RandomState) -> _Draw:
    against = _against(odds)
    with np.errstate(all="ignore"):
        noisy = (1 / np.asarray(stream.random_sample(odds.shape)) - 1) * against
        share = 1 / (1 + noisy * np.sqrt(noisy))  # A sigmoid, at the temperature 2 / 3.
    stretched = 1.2 * share - 0.1
    slope = np.where((stretched > 0) & (stretched < 1), 1.8 * share * (1 - share), 0)
    return _Draw(np.clip(stretched, 0, 1), slope, against)
