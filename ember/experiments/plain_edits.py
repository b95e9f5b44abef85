"""The edits that zero values, scale them, or add noise to them."""

import zlib
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ember.errors import EmberError, brief, finite_number, is_many, whole_number
from ember.experiments.arrays import Use
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.uniform import UniformEdit
from ember.experiments.where import Matched, Where
from ember.formats.json_files import Json, array_to_json
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading


def _in_float32(name: str, value: object) -> float:
    number = finite_number(name, value)
    if abs(number) > float(np.finfo(np.float32).max) and not is_first_reading():
        raise EmberError(f"{name} must be finite in float32, unlike {number!r}")
    return number


class Zero(UniformEdit):
    """Sets the chosen values to 0.

    For example, `Zero("9:heads", heads=[6], positions=[-1])` silences one head at the last token.

    Args:
        site: A site such as "9:heads", or a pattern such as "2-5:after_mlp".
        heads: The heads to zero. By default, all.
        streams: The residual streams to zero, in a model with several. By default, all.
        neurons: The indices to zero along a row's last axis. By default, all.
        positions: A list of token positions, a slice or a `Role`. By default, all.
        phase: "prefill" for the prompt alone, or "decode" for generated tokens alone.
    """

    kind = "zero"
    _hides_tokens = True

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        return 0


class Scale(UniformEdit):
    """Multiplies the chosen values by a number, or by a mask with one for each head or neuron.

    Args:
        site: A site such as "9:heads", or a pattern such as "2-5:after_mlp".
        factor: What they are multiplied by, in float32. An array is [neurons], or at a site with
            heads [heads] or [heads, head_dim]. It may have all of them, or only the chosen ones.
            Among several streams it is [width], [streams, 1] or [streams, width].
        **where: `heads`, `streams`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "scale"

    def __init__(
        self, site: str, factor: ArrayLike | PerPrompt[ArrayLike], **where: Unpack[Where]
    ) -> None:
        super().__init__(site, **where)
        self.factor: float | Floats = (
            self._own_array("factor", factor)
            if is_many(factor) or hasattr(factor, "detach") or isinstance(factor, np.ndarray)
            else _in_float32("a factor", factor)
        )

    def _shown_operands(self) -> list[str]:
        return [brief(self.factor)] if hasattr(self, "factor") else []

    def _operand(self) -> Json:
        return {"factor": array_to_json(np.asarray(x)) if np.ndim(x := self.factor) else float(x)}

    @property
    def _operand_width(self) -> int | None:
        return np.size(self.factor) if np.ndim(self.factor) == 1 else None

    def _uses(self) -> dict[str, Use]:
        return {"factor": "mask"}

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        factor: Floats = self._over_a_row(np.asarray(self.factor, np.float32), row_shape)
        return chosen * factor

    def _slopes(
        self, at: Matched, gradient: Doubles, old: Doubles, row_shape: tuple[int, ...]
    ) -> dict[str, Doubles]:
        terms = gradient * np.where(gradient == 0, 0, old)  # A banned key's score is infinite.
        return {"factor": self._mask_slope(np.shape(self.factor), terms, row_shape)}


class Noise(UniformEdit):
    """Adds normally distributed noise to the chosen values.

    The noise depends on the seed, the site and the position, so a prompt gets the same noise alone
    and in a batch. A prompt that is listed again, with the same answer and edits, gets a new draw
    each time. With a `PerPrompt` of seeds, the seeds alone decide.

    Args:
        site: A site such as "0:before_layer", or a pattern such as "2-5:after_mlp".
        scale: The standard deviation.
        seed: From 0 to 2^32 - 1.
        **where: `heads`, `streams`, `neurons`, `positions` and `phase`. See `Where`.
    """

    kind = "noise"
    _hides_tokens = True
    _keeps_old = "all"

    def __init__(
        self,
        site: str,
        scale: float | PerPrompt[float],
        seed: int | PerPrompt[int] = 0,
        **where: Unpack[Where],
    ) -> None:
        super().__init__(site, **where)
        self.scale, self.seed = _in_float32("a scale", scale), whole_number("seed", seed, 0)
        if self.scale < 0 or self.seed >= 2**32:
            raise EmberError(f"{self!r} needs a scale of 0 or more, and a seed below 2^32")

    def _shown_operands(self) -> list[str]:
        return [repr(self.scale), f"seed={self.seed}"]

    def _operand(self) -> Json:
        return {"scale": self.scale, "seed": self.seed}

    def _changed(self, chosen: Floats, at: Matched, row_shape: tuple[int, ...]) -> ArrayLike:
        # NumPy promises that RandomState's numbers never change, which it does not for Generator.
        # The last axis varies slowest, so that the noise of a key does not depend on how many keys
        # the pass has.
        site, repeats = zlib.crc32(at.event.site.encode()), at.event.repeats
        draws = [0] * len(at.rows) if repeats is None else repeats[at.rows].tolist()
        streams = (
            np.random.RandomState([self.seed, site, position, *([draw] if draw else [])])
            for position, draw in zip(at.positions.tolist(), draws, strict=True)
        )
        noise = np.array([stream.standard_normal(row_shape[::-1]).T for stream in streams])
        own: NDArray[np.float64] = noise[self._index(np.arange(len(noise)), row_shape)]
        return chosen + (self.scale * own).astype(np.float32)
