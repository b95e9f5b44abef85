"""Linear probes: how well each site of an extraction tells a label, on rows that are held out."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, get_args

import numpy as np

from ember import EmberError, ModelInfo, Site
from ember.backends.cpu.kernels import choose_threads
from ember.display import About, Axis, Curve, Curves, Labelled, View, counted
from ember.errors import finite_number, is_many, one_of, optional_flag, whole_number
from ember.extras import require
from ember.formats.json_files import Json
from ember.formats.mapped_file import hex_sha256
from ember.formats.recorded_paths import recorded_path
from ember.intervals import Sample
from ember.plan.values import Doubles, Floats
from ember.records.documents import locate_files
from ember.records.fields import AtLeast, Axes, DamagedResult, Labels, RandomSeed, Stored
from ember.records.models import StoredModel
from ember.records.origin import Arguments, Origin
from ember.records.result import Result, origin_of, with_origin
from ember.research.extraction.directory import Extraction
from ember.research.probing.fitting import fit_site, shuffled
from ember.research.probing.labels import Column, Numbers, Task, as_recorded, dataset_of
from ember.research.probing.scores import HeldOut
from ember.research.runner.checkpoint import digest
from ember.research.runner.declaration import replays
from ember.research.runner.progress import progress_bar

_NOT_BY_DEFAULT = ("logits", "pattern", "scores")

_ByRow = Annotated[Numbers, Axes("row")]


@dataclass(frozen=True, eq=False)
class Probe(Result):
    """What `probe` returns. `interval()` is that of `scores`, over the groups.

    Attributes:
        label: The label's name.
        classes: The classes' names, in the order of their indices. None for a regression.
        sites: The sites that were probed.
        directions: By site, a unit vector in the shape of one row, from a fit to all the rows. It
            points toward the second of two classes, or toward larger numbers. With more classes
            there is one for each, on a first axis. Several streams lie side by side.
        targets: Each row's number, or the index of its class, [rows].
        groups: The number of each row's group, [rows].
        folds: The fold in which each row was held out, [rows].
        predictions: What each site's probe made of each row while it was held out, [sites, rows].
    """

    label: str
    classes: list[str] | None
    sites: Annotated[list[str], Labels("probed")]
    directions: dict[Site, Floats]
    targets: Annotated[Doubles, Axes("row")]
    groups: _ByRow
    folds: _ByRow
    predictions: Annotated[Doubles, Axes("probed", "row")]
    _shuffled_targets: Annotated[Doubles, Axes("row")] = field(repr=False)
    _shuffled_predictions: Annotated[Doubles, Axes("probed", "row")] = field(repr=False)

    def _completed(self, origin: Origin) -> Self:
        if list(self.directions) != self.sites:
            raise DamagedResult("directions", "they are not of the sites")
        if self.groups.min() < 0 or self.groups.max() >= len(self.groups):
            raise DamagedResult("groups", "they are not numbered from 0")
        for key in ("targets", "shuffled_targets") if self.classes is not None else ():
            if np.unique(self._values()[key]).tolist() != list(range(len(self.classes or ()))):
                raise DamagedResult(key, "they are not the indices of the classes")
        return self

    def _held_out(self, name: str) -> HeldOut:
        own = self.targets, self.predictions
        if name == "control":
            own = self._shuffled_targets, self._shuffled_predictions
        return HeldOut.of(*own, self.groups, self.classes is not None)

    def _samples(self) -> dict[str, Sample]:
        return {name: self._held_out(name) for name in ("scores", "control")}

    def _score(self, name: str) -> Labelled:
        sample, axes = self._held_out(name), [Axis("site", self.sites)]
        return Labelled(sample.scores, axes, "score", self.score_name, signed=False, sample=sample)

    @property
    def score_name(self) -> str:
        """What the scores are."""
        return "held-out R²" if self.classes is None else "held-out balanced accuracy"

    @property
    def scores(self) -> Doubles:
        """[sites]: the mean over the classes of the share that was told right, or else R²."""
        return self._held_out("scores").scores

    @property
    def control(self) -> Doubles:
        """[sites]: the scores of the same probes on shuffled labels."""
        return self._held_out("control").scores

    @property
    def chance(self) -> float:
        """The score of a guess that ignores the activations."""
        return 1 / len(self.classes) if self.classes else 0.0

    def _effect(self) -> Labelled:
        return self._score("scores")

    def _columns(self, effect: Labelled) -> dict[str, Any]:
        return {"control": self.control}

    def _top(self, k: int) -> Any:
        """The k sites with the highest scores. An R² far below 0 is no large effect."""
        best = np.argsort(-self.scores, kind="stable")[:k]
        return self._effect().rows(best, {"control": self.control})

    def _about(self) -> About:
        groups, folds = int(self.groups.max()) + 1, int(self.folds.max()) + 1
        data = f"{counted(len(self.targets), 'row')} in {counted(groups, 'group')}, {folds} folds"
        if (origin := origin_of(self)) and origin.settings["edits"]:
            data += ", extracted under an experiment"
        return self._source(data, prompts=False)

    def _views(self) -> list[View]:
        own, control = self._score("scores"), self._score("control")
        curves = [Curve("probe", own.values, own.bounds(), "95% interval")]
        curves.append(Curve("shuffled labels", control.values, is_control=True))
        title, guides = f"Probes for {self.label}", {"chance": self.chance}
        figure = Curves(title, own.legend, own.axes[0], curves, guides=guides)
        return [figure, self._largest("The best sites")]


def _sites(run: Extraction, given: str | Iterable[str] | None) -> list[Site]:
    if given is None:
        sites = [Site(name) for name in run.names if Site(name).stage not in _NOT_BY_DEFAULT]
    else:
        sites = []
        for name in map(str, given if is_many(given) else [given]):
            every = [x for x in run.names if name.startswith("*:") and x.endswith(name[1:])]
            sites += map(Site, every or [Site(name).tidied])
    if missing := [site for site in sites if site not in run.names]:
        raise EmberError(f"{run.path} has no {missing[0]!r}, only {', '.join(run.names)}")
    if not sites:
        raise EmberError(f"there is no site to probe: name one of {', '.join(run.names)} in sites")
    return list(dict.fromkeys(sites))


def _model_of(run: Extraction) -> StoredModel:
    """The model as the extraction describes it. It need not be on this machine."""
    described, names = run.manifest, [each.name for each in dataclasses.fields(ModelInfo)]
    own = {key: x for key, x in described["model"].items() if key not in names}
    document: Json = {
        "model": own | {"info": {name: described["model"][name] for name in names}},
        "tokenizer": dict(described["tokenizer"]),
        "runtime": {key: x for key, x in described["backend"].items() if key != "name"},
    }
    document |= {k: list(map(dict, described[k])) for k in ("adapters", "saes") if k in described}
    locate_files(document, run.path)
    return StoredModel(document)


def probe(
    extraction: Extraction | str | os.PathLike[str],
    label: Column,
    groups: Column | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    task: Task | None = None,
    folds: int | None = None,
    penalty: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: bool | None = None,
) -> Probe:
    """Fit a linear probe at each site, and score it on rows that it has not seen.

    It needs the extra `probe`, which is scikit-learn, and no model.

    Args:
        extraction: What `extract` returned, or its directory.
        label: The field that holds each sample's label, or a list of the labels.
        groups: Likewise. Samples of one group, such as one template's, are held out together.
        sites: Those to probe. By default, all but logits, patterns and scores.
        task: "classification" or "regression". By default, numbers with fractions are regressed.
        folds: Into how many parts the groups are dealt, each to be held out once. By default, 5.
        penalty: The weight of the L2 penalty, once the median column's deviation is 1. By
            default it is 1 for classes, and is chosen by the training rows for a regression.
        seed: The seed of the folds, and of the shuffled labels.
        threads: How many fits run at a time. It changes no result.
        progress: Whether to show a bar. By default, a long job shows one in a terminal or notebook.

    Returns:
        A `Probe`, with `scores`, `control` and `directions`.
    """
    require("sklearn", "probe", "a probe")
    from threadpoolctl import threadpool_limits

    run = extraction if isinstance(extraction, Extraction) else Extraction(extraction)
    if task is not None:
        one_of("task", task, get_args(Task))
    if penalty is not None and (penalty := finite_number("penalty", penalty)) <= 0:
        raise EmberError(f"penalty must be above 0, not {penalty}")
    folds = None if folds is None else whole_number("folds", folds, 2)
    threads = choose_threads(None if threads is None else whole_number("threads", threads, 1))
    label, groups = as_recorded(label), None if groups is None else as_recorded(groups)
    chosen, seed, model = _sites(run, sites), whole_number("seed", seed, 0), _model_of(run)
    data = dataset_of(run, label, groups, task, folds, seed)
    control, n_fits = shuffled(data, seed), len(chosen) * (int(data.folds.max()) + 2)
    bar = progress_bar(optional_flag("progress", progress), "probing", n_fits, "fold")
    import sklearn.linear_model  # noqa: F401 (The limit reaches only libraries that are loaded.)

    with bar as advance, threadpool_limits(1):
        found = [fit_site(run, site, data, control, penalty, threads, advance) for site in chosen]
    result = Probe(
        label=label if isinstance(label, str) else "the label",
        classes=data.classes,
        sites=list(map(str, chosen)),
        directions={site: each.direction for site, each in zip(chosen, found, strict=True)},
        targets=data.targets,
        groups=data.groups,
        folds=data.folds,
        predictions=np.stack([each.predictions for each in found]),
        _shuffled_targets=control,
        _shuffled_predictions=np.stack([each.shuffled for each in found]),
    )
    values = hex_sha256(b"".join(each.sha256 for each in found))
    edits = run.manifest.get("experiment")
    rows = [run.manifest["sample_order_hash"], data.positions_sha256, edits]
    settings = {
        "extraction": {"path": recorded_path(run.path), "sha256": values},
        "token_position": str(run.manifest["extraction_config"]["token_position"]),
        "edits": edits and str(edits.get("name")),
        "rows_sha256": digest([*rows, data.targets.tolist(), data.groups.tolist()]),
        **{"label": label, "groups": groups, "sites": result.sites, "task": task},
        **{"folds": folds, "penalty": penalty, "seed": seed},
    }
    return with_origin(result, Origin("probe", model, {}, Arguments(settings)))


@dataclass(frozen=True)
class _Directory:
    path: str
    #: The hash of the activations that were read.
    sha256: str


@replays("probe")
def probe_again(
    run: Extraction,
    extraction: Annotated[Json, Stored(_Directory)],
    token_position: str,
    edits: str | None,
    rows_sha256: str,
    label: str | list[Any],
    groups: str | list[Any] | None,
    sites: list[str],
    task: Task | None,
    folds: Annotated[int, AtLeast(2)] | None,
    penalty: float | None,
    seed: RandomSeed,
) -> Probe:
    """A probe's job reads an extraction, `run`, where other jobs have a model."""
    return probe(
        run, label, groups, sites=sites, task=task, folds=folds, penalty=penalty, seed=seed
    )
