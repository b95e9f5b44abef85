"""The experiment that applies a list of edits."""

import warnings
from collections.abc import Iterable, Sequence

from ember.errors import EmberError
from ember.experiments.edits import Edit, Floats
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.plan.ops import ModelInfo


class Edits(Experiment):
    """Edits at one site apply in the order given.

    `firings[i]` counts how often edit i has applied since the last prompts began: once for each
    site, pass and sequence. A call that ends with an edit `unfired` gives a `UserWarning`.
    """

    name = "edits"
    observation_only = False

    def __init__(self, edits: Edit | Iterable[Edit]) -> None:
        self.edits = tuple(edits) if isinstance(edits, Iterable) else (edits,)
        if not self.edits or not all(isinstance(edit, Edit) for edit in self.edits):
            raise EmberError(f"expected a list of edits, such as [Zero('4:heads')], not {edits!r}")
        self.firings = [0] * len(self.edits)

    @property
    def unfired(self) -> list[Edit]:
        return [edit for edit, count in zip(self.edits, self.firings, strict=True) if not count]

    def parameters(self) -> dict[str, object]:
        return {"edits": [edit._describe() for edit in self.edits]}

    def sites(self, model: ModelInfo) -> list[str]:
        return [edit.site for edit in self.edits]

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        self.firings = [0] * len(self.edits)

    def on_site(self, event: Event, values: Floats) -> None:
        for i, edit in enumerate(self.edits):
            if edit._is_at(event.site):
                self.firings[i] += len(set(event.sequences[edit._apply(event, values)].tolist()))

    def on_generation_complete(self, outcome: Outcome) -> None:
        for edit in self.unfired:
            warnings.warn(f"{edit!r} never fired: no row matched it", stacklevel=1)
