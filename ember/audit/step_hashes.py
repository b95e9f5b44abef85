"""Hashes every layer's output and the logits of each step, as the step is computed."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.plan.ops import Plan
from ember.plan.sites import Site


class StepHashes:
    """For one sequence. Its rows arrive in order, so where a pass ends changes no hash."""

    def __init__(self, plan: Plan) -> None:
        self.sites = [site for site in plan.sites if site.stage in ("after_layer", "after_logits")]
        self._steps: list[list[str]] = []
        self._open: dict[Site, hashlib._Hash] = {}

    def begin_step(self) -> None:
        self._close_step()
        self._open = {site: hashlib.sha256() for site in self.sites}

    def _close_step(self) -> None:
        if self._open:
            self._steps.append([running.hexdigest() for running in self._open.values()])
            self._open = {}

    def add(self, site: Site, values: NDArray[np.float32]) -> None:
        if site in self._open:
            # A NaN's sign and payload are outside the same-bits promise. The maximum finds any.
            if (top := values.max()) != top:
                values = np.where(np.isnan(values), np.float32("nan"), values)
            self._open[site].update(values.data)

    def steps(self, prompt_length: int) -> list[dict[str, Any]]:
        self._close_step()
        return [
            {
                "phase": "decode" if i else "prefill",
                "start_position": prompt_length + i - 1 if i else 0,
                "input_token_count": 1 if i else prompt_length,
                "layers_sha256": layers,
                "logits_sha256": logits,
            }
            for i, (*layers, logits) in enumerate(self._steps)
        ]
