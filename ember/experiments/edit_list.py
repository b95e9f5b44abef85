"""The experiment that applies a list of edits."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

from numpy.typing import NDArray

from ember.errors import EmberError, one_of, warn
from ember.experiments.array_edits import Add, ProjectOut, Replace
from ember.experiments.edits import Edit, Floats, Scale, Zero
from ember.experiments.patch import Patch
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.formats.json_files import Json, array_from_json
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
        self._shown_in: Edits | None = None
        self._reached: dict[int, int] = {}  # each sequence's last position

    def _for_call(self) -> Self:
        """Two streams may be read side by side, and each must have counts of its own."""
        if type(self) is not Edits:
            return self
        own = copy.copy(self)
        own._shown_in, own._reached = self, {}
        return own

    @property
    def unfired(self) -> list[Edit]:
        return [edit for edit, count in zip(self.edits, self.firings, strict=True) if not count]

    def parameters(self) -> dict[str, object]:
        return {"edits": [edit._describe() for edit in self.edits]}

    def sites(self, model: ModelInfo) -> list[str]:
        return [edit.site for edit in self.edits]

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        for edit in self.edits:
            edit._check_prompts(prompts)
        self.firings = [0] * len(self.edits)
        self._reached = {number: len(prompt) - 1 for number, prompt in enumerate(prompts)}
        if self._shown_in is not None:
            self._shown_in.firings = self.firings

    def _let_through(self, event: Event, values: NDArray[Any]) -> None:
        """The transpose of what the edits do to the old values, less what they put in."""
        for edit in reversed(self.edits):
            if edit._is_at(event.site):
                edit._let_through(event, values)

    def on_site(self, event: Event, values: Floats) -> None:
        if not event.site.encoder:
            self._reached.update(
                zip(event.sequences.tolist(), event.positions.tolist(), strict=True)
            )
        for i, edit in enumerate(self.edits):
            if edit._is_at(event.site):
                self.firings[i] += len(set(event.sequences[edit._apply(event, values)].tolist()))

    def on_generation_complete(self, outcome: Outcome) -> None:
        for edit in self.unfired:
            warn(f"{edit!r} never fired: no row matched it")
        for edit, count in zip(self.edits, self.firings, strict=True):
            last = -1 if edit.site.encoder or not count else max(edit.positions or [-1])
            if short := [number for number, end in sorted(self._reached.items()) if end < last]:
                warn(
                    f"{edit!r} fired, but prompt(s) {short!r:.100} ended before position {last}. "
                    "Positions count from each prompt's start"
                )


KINDS: dict[str, type[Edit]] = {edit.kind: edit for edit in (Zero, Scale, Add, Replace, ProjectOut)}


def rebuild_edit(described: Json) -> Edit:
    """The inverse of `Edit._describe`."""
    try:
        fields = dict(described)
        one_of("an edit's kind", kind := fields.pop("kind"), (*KINDS, Patch.kind))
        for name in {"array", "at_first"} & fields.keys():
            fields[name] = array_from_json(fields[name])
        return Patch._rebuilt(**fields) if kind == Patch.kind else KINDS[kind](**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise EmberError(f"an edit cannot be read: {error!r}") from error
