"""`compare_results`: whether a finding holds on another model, such as another quantization."""

import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from ember import EmberError, Model, ModelInfo
from ember.api.access import record_of
from ember.audit.differences import differences
from ember.audit.loading import as_result, naming_file
from ember.audit.probes import probed_again, require_same_rows
from ember.audit.recomputing import (
    Code,
    check_code,
    code_of,
    computed_again,
    open_model,
    other_code,
    other_tokens,
)
from ember.audit.recorded_model import Opening, StrPath
from ember.display import About, Labelled, Scatter, Table, View, counted
from ember.display.showing import Shown
from ember.display.tables import ROWS_AT_ONCE, largest
from ember.display.views import Bounds
from ember.errors import whole_number
from ember.experiments import AnyExperiment
from ember.experiments.patch import with_used_rows
from ember.formats.json_files import Json
from ember.plan.values import Doubles
from ember.readings import as_recorded
from ember.records.captions import about_of
from ember.records.documents import NAMED_IN_SETTINGS
from ember.records.models import ModelRecord
from ember.records.origin import Origin
from ember.records.result import Savable, compared
from ember.research.estimates import correlation_of
from ember.research.extraction.directory import Extraction
from ember.research.jobs.probe import Probe
from ember.research.jobs.survey_features import FeatureSurvey
from ember.research.metrics import AnyMetric

_MOST_NAMED = 12
DEFAULT_TOP = 10
_CHECKS = ("verify", "any_model")  # These settings change nothing that is compared.
_SHAPE = ("architecture", "n_layers", "n_heads", "hidden_size", "vocab_size")


class _Names(Sequence[str]):
    """The names of some of the cells. They are made when asked for, since there may be millions."""

    def __init__(self, cells: Labelled, kept: NDArray[np.intp]) -> None:
        self._cells, self._kept = cells, kept

    def __repr__(self) -> str:
        return f"<the names of {len(self):,} components>"

    def __len__(self) -> int:
        return len(self._kept)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        cell = np.unravel_index(self._kept[index], self._cells.values.shape)
        return self._cells.place(list(map(int, cell)))


@dataclass(frozen=True, eq=False, repr=False)
class ResultComparison(Shown):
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
    #: The saved components' intervals at some of their indices.
    _bounds: Callable[[Any], Bounds | None]

    def __repr__(self) -> str:
        signs = f", {len(self.changed_indices):,} changed signs" if self.signed else ""
        return (
            f"<ResultComparison of {len(self.names):,} components: correlation "
            f"{self.correlation:.6f}, {len(self.shared_top)} of the top {len(self.saved_top)} "
            f"shared{signs}>"
        )

    @property
    def correlation(self) -> float:
        """Pearson's correlation, over all components. NaN unless both sides vary."""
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
        """The same indices for the other model. A component that is 0 is in neither list."""
        return _largest(self.other, self.other != 0)[: self.n_top]

    @property
    def shared_top(self) -> list[str]:
        """The names of the components that are in both tops, the largest first."""
        return [self.names[index] for index in self.saved_top if index in self.other_top]

    @cached_property
    def changed_indices(self) -> list[int]:
        """The indices of the components that are positive on one side and negative on the other."""
        return _largest(self.saved, np.sign(self.saved) * np.sign(self.other) < 0)

    @property
    def changed_signs(self) -> list[str]:
        """The names of those components, the one with the largest saved value first."""
        return [self.names[index] for index in self.changed_indices]

    @cached_property
    def _beyond(self) -> list[int] | None:
        moved = np.flatnonzero(self.saved != self.other)
        if (bounds := self._bounds(moved)) is None:
            return None
        if len(moved) and not np.isfinite(bounds.low).any():
            return None
        is_beyond = np.zeros(len(self.saved), np.bool_)
        is_beyond[moved] = _is_beyond(self.other[moved], bounds)
        return _largest(self.saved, is_beyond)

    @property
    def beyond_interval(self) -> list[str] | None:
        """The components whose value on the other model is outside the saved one's 95% interval.

        The largest comes first. None if the result has no bounded interval, as for one prompt.
        """
        return None if self._beyond is None else [self.names[index] for index in self._beyond]

    @property
    def verdict(self) -> str:
        """A sentence on `beyond_interval`, which is empty if that is None."""
        if (beyond := self._beyond) is None:
            return ""
        interval = "the saved result's 95% interval"
        if not beyond:
            return f"No difference exceeds {interval}."
        in_top = len(set(beyond) & set(self.saved_top))
        return (
            f"The difference exceeds {interval} in {counted(len(beyond), 'component')}, with "
            f"{in_top} in the top. The largest is {self.names[beyond[0]]}."
        )

    def _origins(self) -> tuple[Origin, Origin]:
        return self.saved_result.origin, self.other_result.origin

    def _about(self) -> About:
        saved, other = self._origins()

        def facts() -> dict[str, str]:
            found, theirs = saved.facts(), other.facts()
            command = found.pop("Replay")
            if command.startswith("ember "):
                command += " --compare"
                if theirs["SHA-256"] != found["SHA-256"]:
                    command += f" {shlex.join(other.model.flags())}"
                if other.model.precision != saved.model.precision:
                    command += f" --precision {other.model.precision}"
            else:  # The result was not saved, or it needs a user's code and so Python.
                command += ", then research.compare_results"
            found |= {"Other model": theirs["Model"], "Its SHA-256": theirs["SHA-256"]}
            return found | {"Replay": command}

        about = about_of(saved)
        return replace(about, caption=f"{other.model.name} against {about.caption}", facts=facts)

    def _model_names(self) -> list[str]:
        models = [origin.model for origin in self._origins()]
        if models[0].precision == models[1].precision:
            return [model.name for model in models]
        return [f"{model.name}, precision {model.precision}" for model in models]

    def _views(self) -> list[View]:
        note = (
            f"Over {counted(len(self.names), 'component')}, the correlation is "
            f"{self.correlation:.4f}. Of the top {len(self.saved_top)}, the other model shares "
            f"{len(self.shared_top)}. {self.verdict}"
        ).strip()
        x_name, y_name = self._model_names()
        title = self.quantity[:1].upper() + self.quantity[1:]
        named = self.saved_top[:_MOST_NAMED]
        label = self.names.__getitem__
        views: list[View] = [
            Scatter(title, x_name, y_name, self.saved, self.other, label, named, note),
            self._rows(self.saved_top).titled("The largest"),
        ]
        if changed := self.changed_indices[: self.n_top]:
            views.append(self._rows(changed).titled("The largest that changed their sign"))
        if self._beyond:
            beyond = self._rows(self._beyond[: self.n_top])
            views.append(beyond.titled("The largest that left their interval"))
        return views

    def _rows(self, indices: Sequence[int]) -> Table:
        saved, other = self.saved[indices], self.other[indices]
        table = Table.of(
            component=[self.names[index] for index in indices],
            saved=saved,
            other=other,
            changed_sign=np.sign(saved) * np.sign(other) < 0,
        )
        if (bounds := self._bounds(np.array(indices, np.intp))) is None:
            return table
        beyond = _is_beyond(other, bounds) & (other != saved)
        return Table(table.bounded(bounds).columns | {"beyond_interval": beyond})

    def _tables(self, mean: bool) -> Iterable[Table]:
        every = range(len(self.names))
        return (self._rows(every[at : at + ROWS_AT_ONCE]) for at in every[::ROWS_AT_ONCE])

    def _top(self, k: int) -> Table:
        return self._rows(largest(self.saved, k).tolist())


def _is_beyond(values: Doubles, bounds: Bounds) -> NDArray[np.bool_]:
    return np.asarray((values < bounds.low) | (values > bounds.high))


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
    return {
        "job": origin.job,
        "prompts": origin.prompts,
        "settings": {name: origin.settings[name] for name in names},
        "corpus": origin.settings.get("corpus", {}).get("sha256"),
        "lens": origin.settings.get("lens", {}).get("sha256"),
        "metrics": arguments.metrics,
        "experiment": with_used_rows(arguments.experiment.describe()),
        "variants": [with_used_rows(variant.describe()) for variant in arguments.variants or ()],
    }


def _check_twins(saved: Origin, other: Origin) -> None:
    _refuse(saved, other.model.name, _other_shape(saved.model.info, other.model.info))
    hashes = {x.model.describe()["tokenizer"].get("vocabulary_sha256") for x in (saved, other)}
    _refuse(saved, other.model.name, ["another tokenizer"] if len(hashes) > 1 else [])
    require_same_rows(saved, other)
    # A setting that only one has follows from another, or is one that older files did not record.
    names = sorted(saved.settings.keys() & other.settings.keys() - {*NAMED_IN_SETTINGS, *_CHECKS})
    if found := next(differences(_call_of(saved, names), _call_of(other, names), ""), None):
        raise EmberError(
            f"these results are not of one job: {found.where.lstrip('.')} is "
            f"{found.saved!r:.100} in the first, but {found.again!r:.100} in the second. To run "
            "the first one's job on the other model, give that model"
        )


def _check_features(saved: Savable, other: ModelRecord) -> None:
    """Features are compared by their numbers, which mean nothing in another dictionary."""
    if isinstance(saved, FeatureSurvey) or getattr(saved, "over", None) == "features":
        old, new = (
            [each["weights_sha256"] for each in model.with_saes().get("saes", ())]
            for model in (saved.origin.model, other)
        )
        if not {*old} <= {*new}:
            _refuse(saved.origin, other.name, ["other SAEs or transcoders, and so other features"])


def _on_model(origin: Origin, model: Model, code: Code, progress: bool | None) -> Savable:
    name = record_of(model).name
    _refuse(origin, name, other_tokens(origin, model))
    again: Savable = computed_again(origin, model, code, progress)
    if found := next(other_code(origin, code, again.origin), None):
        raise EmberError(
            f"this is not the result's job: {found.where} is {found.saved!r:.100} in the result, "
            f"but now {found.again!r:.100}. Pass in the code that made the result"
        )
    return again


def compare_with_model(
    result: Savable,
    other: Model | Extraction | StrPath | None,
    opening: Opening,
    top: int,
    code: Code,
    progress: bool | None,
) -> ResultComparison:
    """Does what `compare_results` does, and takes every option for opening the model."""
    compared(result, result)  # A result that cannot be compared is refused before any work.
    check_code(origin := result.origin, code, "compare_results({file}, OTHER{code})")
    if isinstance(result, Probe):
        _check_twins(origin, (twin := probed_again(result, other)).origin)
        return _compared(result, twin, top)
    if isinstance(other, Extraction):
        raise EmberError(f"only a probe reads an extraction: give this {origin.job} a model")

    def check_shape(model: Model) -> None:
        _refuse(origin, model.path.name, _other_shape(origin.model.info, model.info))

    with as_recorded(origin.model.sections["runtime"]):
        model = open_model(origin, other, opening, check_shape)
        _check_features(result, record_of(model))
        with naming_file(origin.path or "the result"):
            return _compared(result, _on_model(origin, model, code, progress), top)


def _compared(saved: Savable, other: Savable, top: int) -> ResultComparison:
    first, second = compared(saved, saved), compared(other, saved)
    if first.values.shape != second.values.shape:
        shapes = f"{list(second.values.shape)} components, and not {list(first.values.shape)}"
        _refuse(saved.origin, other.origin.model.name, [f"another shape: {shapes}"])
    old, new = (each.values.astype(np.float64).ravel() for each in (first, second))
    kept = np.flatnonzero(np.isfinite(old) & np.isfinite(new))
    if len(one_sided := np.flatnonzero(np.isfinite(old) != np.isfinite(new))):
        at, name = one_sided[0], _Names(first, one_sided)[0]
        raise EmberError(
            f"{len(one_sided):,} component(s) are finite on one side only, so no figure can say "
            f"how far the two agree: {name} is {old[at]:.3g} in the first, and {new[at]:.3g} in "
            "the second. `ember check` finds where a model's values stop being finite"
        )
    components = first.legend, _Names(first, kept), old[kept], new[kept], first.signed
    return ResultComparison(*components, top, saved, other, partial(_bounds_of, first, kept))


def _bounds_of(cells: Labelled, kept: NDArray[np.intp], indices: Any) -> Bounds | None:
    return cells.bounds(kept[indices])


def compare_results(
    result: Savable | StrPath,
    other: Model | Savable | Extraction | StrPath,
    *,
    top: int = DEFAULT_TOP,
    metric: AnyMetric | None = None,
    experiment: AnyExperiment = None,
    variants: Iterable[AnyExperiment] | None = None,
    progress: bool | None = None,
) -> ResultComparison:
    """Run a result's job on another model, such as another quantization, and compare the two.

    The other model must have the same shape and the same vocabulary.

    Args:
        result: A result, or the path of a saved one.
        other: A loaded model, which keeps its own settings. Or a model's path or hub name, which is
            opened with the result's precision, adapters and SAEs. Or a result of the same job,
            or its .json file, and then nothing is computed. For a probe, the other model's
            extraction of the same samples.
        top: How many of the largest components count as the top.
        metric: As in `replay`: a function of your own, which no file stores.
        experiment: Likewise.
        variants: Likewise.
        progress: Whether to show a bar while the job runs.

    Returns:
        The correlation, the shared top components, the changed signs, and the components that have
        moved beyond their interval.
    """
    saved, top = as_result(result), whole_number("top", top, 1)
    if isinstance(other, str | os.PathLike) and os.fspath(other).lower().endswith(".json"):
        other = as_result(other)
    if isinstance(other, Model | Extraction | str | os.PathLike):
        code = code_of(metric, experiment, variants)
        return compare_with_model(saved, other, Opening(), top, code, progress)
    twin = as_result(other)
    _check_twins(saved.origin, twin.origin)
    _check_features(saved, twin.origin.model)
    return _compared(saved, twin, top)
