"""Hashes every layer's output and the logits of each step, as the step is computed."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.plan.plan import Plan
from ember.plan.sites import Site

_EMPTY = hashlib.sha256()
_NAN = np.float32("nan")


class StepHashes:
    """The hashes of one sequence. Its rows arrive in order, so a pass's end changes no hash."""

    def __init__(self, plan: Plan) -> None:
        self.sites = [site for site in plan.sites if site.stage in ("after_layer", "after_logits")]
        self._steps: list[dict[Site, hashlib._Hash]] = []
        self._open: dict[Site, hashlib._Hash] = {}

    def begin_step(self) -> None:
        self._open = {site: _EMPTY.copy() for site in self.sites}
        self._steps.append(self._open)

    def add(self, taps: dict[Site, NDArray[np.float32]]) -> None:
        arrays = {site: values for site, values in taps.items() if site in self._open}
        # A NaN's sign and payload may differ between CPUs, so every NaN is hashed as the same one.
        # Looking at the last two arrays is enough: no hook runs between the sites of one `add`, so
        # a NaN in an earlier layer is still there in the last.
        if any(np.isnan(values.max()) for values in list(arrays.values())[-2:]):
            arrays = {site: np.where(np.isnan(x), _NAN, x) for site, x in arrays.items()}
        for site, values in arrays.items():
            self._open[site].update(values)  # type: ignore[arg-type]

    def steps(self, prompt_length: int) -> list[dict[str, Any]]:
        digests = ([running.hexdigest() for running in step.values()] for step in self._steps)
        return [
            {
                "phase": "decode" if i else "prefill",
                "start_position": prompt_length + i - 1 if i else 0,
                "input_token_count": 1 if i else prompt_length,
                "layers_sha256": layers,
                "logits_sha256": logits,
            }
            for i, (*layers, logits) in enumerate(digests)
        ]
