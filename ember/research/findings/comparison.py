"""`compare_results`: whether a finding holds on another model, such as another quantization."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ember import EmberError, Model, ModelInfo
from ember.api.batches import result_list
from ember.api.model import record_of
from ember.audit.recorded_model import Opening, StrPath
from ember.display.tables import largest
from ember.errors import whole_number
from ember.experiments import AnyExperiment
from ember.experiments.patch import with_used_rows
from ember.formats.json_files import Json
from ember.readings import as_recorded
from ember.records.origin import Origin, Savable
from ember.research.arrays import Doubles
from ember.research.findings.differences import differences
from ember.research.findings.effects import Names, effects_of, require_effects
from ember.research.findings.loading import as_result, naming
from ember.research.findings.recomputing import BATCHES, Code, Recomputation, check_code
from ember.research.findings.replaying import (
    code_of,
    open_model,
    other_code,
    other_tokens,
)
from ember.research.grids import correlation_of
from ember.research.metrics import AnyMetric
from ember.research.views import ShownFinding

DEFAULT_TOP = 10
_SHAPE = ("architecture", "n_layers", "n_heads", "hidden_size", "vocab_size")


@dataclass(frozen=True, eq=False, repr=False)
class ResultComparison(ShownFinding):
    """A saved result beside the same job on another model, component by component.

    A component is a head, an edge, a token or the like. Its value is the mean over the prompts.

    Attributes:
        quantity: What is compared, such as "change in logit difference".
        names: The name of each component, such as "layer 9, head 6".
        saved: Each component's value in the saved result, [components].
        other: Each component's value on the other model, [components].
        signed: False if the values have one sign by nature, as probabilities do.
        n_top: How many of the largest components count as the top.
        saved_result: The whole saved result.
        other_result: The whole result on the other model, which can be saved too.
    """

    quantity: str
    names: Sequence[str]
    saved: Doubles
    other: Doubles
    signed: bool
    n_top: int
    saved_result: Any
    other_result: Any

    def __repr__(self) -> str:
        signs = f", {len(self.changed_indices):,} changed signs" if self.signed else ""
        return (
            f"<ResultComparison of {len(self.names):,} components: correlation "
            f"{self.correlation:.6f}, {len(self.shared_top)} of the top {len(self.saved_top)} "
            f"shared{signs}>"
        )

    @property
    def correlation(self) -> float:
        """Pearson's, over all components. NaN unless both sides vary."""
        return correlation_of(self.saved, self.other)

    @property
    def largest_difference(self) -> float:
        """The largest absolute difference between a component's two values."""
        return float(np.abs(self.saved - self.other).max(initial=0))

    @cached_property
    def saved_top(self) -> list[int]:
        """The indices of the saved result's `n_top` largest components in magnitude, in order."""
        return _largest(self.saved, self.saved != 0)[: self.n_top]

    @cached_property
    def other_top(self) -> list[int]:
        """Likewise on the other model. A component that is 0 is in neither list."""
        return _largest(self.other, self.other != 0)[: self.n_top]

    @property
    def shared_top(self) -> list[str]:
        """The names of the components that are in both tops, the largest first."""
        return [self.names[index] for index in self.saved_top if index in self.other_top]

    @cached_property
    def changed_indices(self) -> list[int]:
        """Of the components that are positive on one side and negative on the other."""
        return _largest(self.saved, np.sign(self.saved) * np.sign(self.other) < 0)

    @property
    def changed_signs(self) -> list[str]:
        """The names of those components, the one with the largest saved value first."""
        return [self.names[index] for index in self.changed_indices]


def _largest(values: Doubles, among: Any) -> list[int]:
    indices = np.flatnonzero(among)
    ordered: list[int] = indices[largest(values[indices], len(indices))].tolist()
    return ordered


def _other_shape(saved: ModelInfo, other: ModelInfo) -> Iterator[str]:
    for name in _SHAPE:
        if (old := getattr(saved, name)) != (new := getattr(other, name)):
            yield f"another shape: its {name} is {new}, and not {old}"


def _refuse(origin: Origin, other_name: str, causes: Iterable[str]) -> None:
    if cause := next(iter(causes), None):
        raise EmberError(f"cannot compare {origin.model.name} with {other_name}, which has {cause}")


def _call_of(origin: Origin, names: Iterable[str]) -> Json:
    arguments = origin.arguments
    assert arguments is not None
    return {
        "job": origin.job,
        "prompts": origin.prompts,
        "settings": {name: origin.settings[name] for name in names},
        "corpus": origin.settings.get("corpus", {}).get("sha256"),
        "metrics": arguments.metrics,
        "experiment": with_used_rows(arguments.experiment.describe()),
        "variants": [with_used_rows(variant.describe()) for variant in arguments.variants or ()],
    }


def _check_twins(saved: Origin, other: Origin) -> None:
    _refuse(saved, other.model.name, _other_shape(saved.model.info, other.model.info))
    hashes = {each.model.describe()["tokenizer"]["vocabulary_sha256"] for each in (saved, other)}
    _refuse(saved, other.model.name, ["another tokenizer"] if len(hashes) > 1 else [])
    # A setting that only one has follows from another, or is one that older files did not record.
    names = sorted(saved.settings.keys() & other.settings.keys() - {"corpus"})
    if found := next(differences(_call_of(saved, names), _call_of(other, names), ""), None):
        raise EmberError(
            f"these results are not of one job: {found.where.lstrip('.')} is "
            f"{found.saved!r:.100} in the first, but {found.again!r:.100} in the second"
        )


def _on_model(origin: Origin, model: Model, code: Code, progress: bool) -> Savable:
    name = record_of(model).name
    _refuse(origin, name, other_tokens(origin, model))
    job = Recomputation(origin, model, code, progress)
    if origin.job in BATCHES:
        assert origin.arguments is not None
        twin = Origin.of(origin.job, record_of(model), origin.prompts, origin.arguments)
        items: Any = job.items(range(origin.n_items))
        again: Savable = result_list(items, twin)
    else:
        again = job.whole()
    if found := next(other_code(origin, code, again.origin), None):
        raise EmberError(
            f"this is not the result's job: {found.where} is {found.saved!r:.100} in the result, "
            f"but now {found.again!r:.100}. Pass in the code that made the result"
        )
    return again


def compare_with_model(
    result: Savable,
    other: Model | StrPath | None,
    opening: Opening,
    top: int,
    code: Code,
    progress: bool,
) -> ResultComparison:
    """As `compare_results`, with all of the ways to open the model."""
    require_effects(result)
    check_code(origin := result.origin, code, "compare_results({file}, OTHER{code})")

    def check_shape(model: Model) -> None:
        _refuse(origin, model.path.name, _other_shape(origin.model.info, model.info))

    with as_recorded(origin.model.sections["runtime"]):
        model = open_model(origin, other, opening, check_shape)
        with naming(origin.path or "the result"):
            return _compared(result, _on_model(origin, model, code, progress), top)


def _compared(saved: Savable, other: Savable, top: int) -> ResultComparison:
    first, second = effects_of(saved, saved), effects_of(other, saved)
    if first.cells.shape != second.cells.shape:
        shapes = f"{list(second.cells.shape)} components, and not {list(first.cells.shape)}"
        _refuse(saved.origin, other.origin.model.name, [f"another shape: {shapes}"])
    old, new = (each.cells.astype(np.float64).ravel() for each in (first, second))
    kept = np.flatnonzero(np.isfinite(old) & np.isfinite(new))
    if len(one_sided := np.flatnonzero(np.isfinite(old) != np.isfinite(new))):
        at, name = one_sided[0], Names(first, one_sided)[0]
        raise EmberError(
            f"{len(one_sided):,} component(s) are finite on one side only, so no figure can say "
            f"how far the two agree: {name} is {old[at]:.3g} in the first, and {new[at]:.3g} in "
            "the second. `ember check` finds where a model's values stop being finite"
        )
    names = Names(first, kept)
    return ResultComparison(
        first.quantity, names, old[kept], new[kept], first.signed, top, saved, other
    )


def compare_results(
    result: Savable | StrPath,
    other: Model | Savable | StrPath,
    *,
    top: int = DEFAULT_TOP,
    metric: AnyMetric | None = None,
    experiment: AnyExperiment = None,
    variants: Iterable[AnyExperiment] | None = None,
    progress: bool = False,
) -> ResultComparison:
    """Run a result's job on another model, such as another quantization, and compare the two.

    The other model must have the same shape and the same vocabulary.

    Args:
        result: A result, or the path of a saved one.
        other: A loaded model, which keeps its own settings. Or a model's path or hub name, which is
            opened with the result's precision, adapters and SAEs. Or a result of the same job,
            or its .json file, and then nothing is computed.
        top: How many of the largest components count as the top.
        metric: As in `replay`: a function of your own, which no file stores.
        experiment: Likewise.
        variants: Likewise.
        progress: Show a bar while the job runs.

    Returns:
        The correlation, the shared top components and the changed signs, with `plot` and `to_html`.
    """
    saved, top = as_result(result), whole_number("top", top, 1)
    if isinstance(other, str | os.PathLike) and os.fspath(other).lower().endswith(".json"):
        other = as_result(other)
    if isinstance(other, Model | str | os.PathLike):
        code = code_of(metric, experiment, variants)
        return compare_with_model(saved, other, Opening(), top, code, progress)
    twin = as_result(other)
    require_effects(saved)
    _check_twins(saved.origin, twin.origin)
    return _compared(saved, twin, top)
