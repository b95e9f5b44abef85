"""The experiment that applies a list of edits."""

from collections.abc import Iterable, Sequence

from ember.errors import EmberError, brief, one_of, warn
from ember.experiments.array_edits import Replace
from ember.experiments.arrays import Shared
from ember.experiments.directions import Add, Cap, ProjectOut
from ember.experiments.edits import EachPrompt, Edit
from ember.experiments.knockout import Knockout
from ember.experiments.patch import Patch
from ember.experiments.plain_edits import Noise, Scale, Zero
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.experiments.subspaces import Interchange, LowRank
from ember.formats.json_files import Json, array_from_json
from ember.plan.plan import ModelInfo
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.readings import is_first_reading
from ember.text import regions


class Edits(Experiment):
    """An experiment that applies a list of edits, and counts how often each one fires.

    A plain list of edits works as `experiment=` too. Use this class to read the counts afterwards.

    Args:
        edits: An edit or a list of edits. Those at one site apply in the order given.

    Attributes:
        edits: The edits, as a tuple.
        firings: How often each edit has applied since the last prompts began. It counts once for
            each site, pass and sequence.
    """

    name = "edits"
    observation_only = False
    #: The edits as they were fitted to the last prompts, if those were known in whole.
    _fitted: tuple[Edit, ...] | None = None
    #: Whether the model of the last call shelves streams.
    _is_among_shelved = False

    def __init__(self, edits: Edit | Iterable[Edit]) -> None:
        self.edits = tuple(edits) if isinstance(edits, Iterable) else (edits,)
        if not self.edits or not all(isinstance(edit, Edit) for edit in self.edits):
            raise EmberError(f"expected a list of edits, such as [Zero('4:heads')], not {edits!r}")
        self.firings = [0] * len(self.edits)
        self._n_layers: int | None = None
        self._prompt_lengths: list[int] = []
        #: How many rows an encoder has shown so far, by the edit's index and the sequence.
        self._encoder_rows: dict[tuple[int, int], int] = {}

    def __repr__(self) -> str:
        return f"Edits({brief(list(self.edits))})"

    @property
    def unfired(self) -> list[Edit]:
        """The edits that have matched no row since the last prompts began."""
        return [edit for edit, count in zip(self.edits, self.firings, strict=True) if not count]

    @property
    def _acting(self) -> Sequence[Edit]:
        return self._fitted or self.edits

    def parameters(self) -> dict[str, object]:
        return {"edits": [edit._describe() for edit in self.edits]}

    def sites(self, model: ModelInfo) -> list[str]:
        self._n_layers = model.n_layers
        return [site for edit in self.edits for site in edit._sites(model.n_layers)]

    def before_prefill(self, prompts: Sequence[Sequence[int]]) -> None:
        for edit in self._acting:
            edit._check_prompts(prompts)
        self.firings = [0] * len(self.edits)
        self._prompt_lengths, self._encoder_rows = list(map(len, prompts)), {}

    def _edits_at(self, site: Site) -> list[tuple[int, Edit]]:
        here = [(i, x) for i, x in enumerate(self._acting) if x._is_at(site, self._n_layers)]
        return [(i, x._among_shelved()) for i, x in here] if self._is_among_shelved else here

    def on_site(self, event: Event, values: Floats) -> None:
        self._fire(event, values)

    def _fire(self, event: Event, values: Floats | None) -> None:
        """Apply the edits at the event's site and count them. Without `values`, only count."""
        for i, edit in self._edits_at(event.site):
            rows = edit._rows(event) if values is None else edit._apply(event, values)
            self.firings[i] += len(set(event.sequences[rows].tolist()))
            if event.site.encoder:
                self._encoder_rows[i, int(event.sequences[0])] = int(event.positions[-1]) + 1

    def on_generation_complete(self, outcome: Outcome) -> None:
        if is_first_reading():
            return
        # Only an encoder's run tells how many rows it has.
        for (i, number), n_rows in self._encoder_rows.items():
            if (edit := self._acting[i]._for(number)) and max(edit._listed or [0]) >= n_rows:
                raise EmberError(
                    f"{edit!r}: prompt {number} has only {n_rows} positions in the encoder"
                )
        for edit, acting, count in zip(self.edits, self._acting, self.firings, strict=True):
            if not count and not self._is_for_decode(acting, outcome):
                warn(f"{edit!r} never fired: this result needs none of the rows that it edits")

    def _is_for_decode(self, edit: Edit, outcome: Outcome) -> bool:
        """Whether it waits for generated tokens alone, which a call need not have."""
        if any(own._regions() for own in edit._plain()):
            has_later = outcome.decode_evaluations or not outcome.generated_token_count
            return not has_later or all(own.phase == "decode" for own in edit._plain())
        return all(
            own.phase == "decode" or min(own._listed or [0]) >= length
            for number, length in enumerate(self._prompt_lengths)
            if (own := edit._for(number))
        )


KINDS: dict[str, type[Edit]] = {
    edit.kind: edit
    for edit in (Zero, Scale, Add, Replace, ProjectOut, Noise, Cap, Knockout, LowRank)
}
_FROM_RUNS = {edit.kind: edit for edit in (Patch, Interchange)}
_ARRAYS = {"array", "at_first", "factor", "keep", "basis", "weight", "bias"}


def is_built_in(edit: Edit) -> bool:
    """Whether the edit is ember's own. A subclass is described alike, but may do anything."""
    return all(type(each) in (*KINDS.values(), *_FROM_RUNS.values()) for each in edit._plain())


def rebuild_edit(described: Json) -> Edit:
    """The inverse of `Edit._describe`."""
    try:
        fields = dict(described)
        one_of("an edit's kind", kind := fields.pop("kind"), (*KINDS, *_FROM_RUNS, EachPrompt.kind))
        if kind == EachPrompt.kind:
            edits, shared = list[Edit | None](), dict(fields.get("shared", {}))
            for each in fields["edits"]:
                edits.append(edit := each and rebuild_edit(each | shared))
                shared = {name: edit._to_share()[name] for name in shared} if edit else shared
            return EachPrompt(edits, fields.get("own_seeds", False))
        for name in _ARRAYS & fields.keys():
            if not isinstance(fields[name], Shared | float | int):
                fields[name] = array_from_json(fields[name])
        for name in {"positions", "queries", "keys"} & fields.keys():
            if isinstance(fields[name], dict):
                fields[name] = regions.rebuilt(fields[name])
        make = _FROM_RUNS[kind]._rebuilt if kind in _FROM_RUNS else KINDS[kind]
        return make(fields.pop("site"), **fields)
    except (KeyError, TypeError, ValueError) as error:
        raise EmberError(f"an edit cannot be read: {error!r}") from error
