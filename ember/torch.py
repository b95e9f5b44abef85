"""The bridge to PyTorch: any torch loss and optimiser can drive ember's edits.

Nothing else in ember imports torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ember.api.access import parts_of, reader_of
from ember.api.model import Model
from ember.api.prompts import Prompts
from ember.errors import EmberError
from ember.experiments.arrays import frozen_copy, slant
from ember.experiments.learning import Slopes, Tracked, built_in_edits, tensors_of, with_values
from ember.experiments.lineup import AnyExperiment
from ember.experiments.protocol import Outcome
from ember.extras import require
from ember.plan.sites import Site
from ember.plan.transforms.gradient import Backward
from ember.plan.values import Doubles, Floats
from ember.runtime.call import expand_sites, lineup_for
from ember.runtime.gradients import require_language_sites
from ember.runtime.spans import prompt_span
from ember.runtime.tape import KeptPass, Seed

torch = require("torch", "torch", "ember.torch")

_LOGITS = Site("after_logits")


class _Pass:
    """One forward pass. It has its own copy of each tensor, which an optimiser may then change."""

    def __init__(
        self, model: Model, prompts: list[list[int]], edits: Sequence[Any], values: list[Floats]
    ) -> None:
        backend, self._slopes = parts_of(model).backend, Slopes()
        edits, self._keys, tracking = with_values(edits, values, self._slopes)
        learned = frozenset(expand_sites(backend.plan, {edit.site for edit in tracking}))
        require_language_sites(learned)
        (lineup := lineup_for(backend.plan, edits)).begin(prompts)
        spans = [prompt_span(number, ids, "last") for number, ids in enumerate(prompts)]
        self._tape = KeptPass(backend, spans, lineup, {_LOGITS, *learned})
        lineup.finish(Outcome(sum(map(len, prompts)), 0, 0))
        self.logits = np.concatenate([self._tape.value(span.number, _LOGITS) for span in spans])
        self._rows, seeded = [span.chosen for span in spans], frozenset([_LOGITS])
        self._backward = Backward(frozenset(), self._tape.edited, seeded=seeded, learned=learned)

    def gradients(self, of_logits: Floats) -> list[Doubles | None]:
        self._slopes.sums.clear()
        seeds = [
            Seed(number, {_LOGITS: np.broadcast_to(row, (len(rows), len(row)))}, rows)
            for number, (row, rows) in enumerate(zip(of_logits, self._rows, strict=True))
        ]
        self._tape.backward(self._backward, seeds)
        by_prompt = [own for _, own in sorted(self._slopes.sums.items())]
        terms = ([own[key] for own in by_prompt if key in own] for key in self._keys)
        return [sum(each[1:], each[0]) if each else None for each in terms]


class _Logits(torch.autograd.Function):  # type: ignore[name-defined,misc]
    @staticmethod
    def forward(context: Any, call: tuple[Model, list[list[int]], Any], *tensors: Any) -> Any:
        context.kept = _Pass(*call, list(map(frozen_copy, tensors)))
        context.likes = [(x.shape, x.dtype, x.device) for x in tensors]
        return torch.from_numpy(context.kept.logits)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        found = context.kept.gradients(frozen_copy(gradient))
        slopes = (
            torch.tensor(np.zeros(shape) if x is None else x, dtype=dtype, device=at).reshape(shape)
            for x, (shape, dtype, at) in zip(found, context.likes, strict=True)
        )
        return None, *slopes


def _as_used(tracked: Tracked) -> Any:
    """The tensor's own values. An edit makes its basis orthonormal, and gives the gradient of those
    rows. So here that step joins torch's graph, though none of torch's rounding joins the values.
    """
    if tracked.use != "basis":
        return tracked.tensor
    rows = torch.atleast_2d(tracked.tensor)
    if not slant(frozen_copy(rows)):
        return rows
    q, r = torch.linalg.qr(rows.double().T)
    if not bool((r.diagonal().abs() > 1e-6 * rows.detach().norm(dim=1)).all()):
        raise EmberError("a row of a basis is 0 or not finite, or a sum of multiples of the others")
    unit = (q * r.diagonal().sign()).T
    return rows.detach() + (unit - unit.detach())


def logits(model: Model, prompts: Prompts, edits: AnyExperiment = None) -> Any:
    """The last logits of each prompt under some edits, as a tensor that torch can differentiate.

    Args:
        model: A loaded model. Its weights stay frozen.
        prompts: One prompt, or a list of prompts.
        edits: A built-in edit, or a list of them. Any of their arrays may be a torch tensor, as in
            `Add("8:after_layer", vector)`. Each call reads the tensors' current values.

    Returns:
        float32 [prompts, vocabulary], with the bits of `model.run`. The forward pass is kept for as
        long as this tensor's graph is.
    """
    ids = [each.ids for each in reader_of(model).one_or_many(prompts, "prompts")]
    listed = built_in_edits(edits)
    tracked = list(tensors_of(listed))
    distinct = {(id(each.tensor), each.use): each for each in tracked}  # Prompts may share one.
    used = {key: _as_used(each) for key, each in distinct.items()}
    return _Logits.apply((model, ids, listed), *(used[id(x.tensor), x.use] for x in tracked))
