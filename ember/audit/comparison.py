"""Runs two models on the same tokens, and measures where and how far they differ."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, fields, replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ember.api.access import parts_of, reader_of, record_of, require_model
from ember.api.model import Model
from ember.api.prompts import Prompt
from ember.api.results import Run
from ember.display import About, Axis, Labelled, Table, View
from ember.errors import EmberError, flag, is_many
from ember.experiments.protocol import Event, Experiment
from ember.plan.plan import ModelInfo
from ember.plan.sites import LOGIT_STAGES, Site
from ember.plan.values import Floats
from ember.records.models import ModelRecord
from ember.records.origin import Arguments, Origin
from ember.records.result import Fields, origin_of, with_origin
from ember.text.probabilities import divergences

# Every place where a part of the model hands its result on. With all of them overwritten, each
# part reads the reference's values alone.
_PART_OUTPUTS = [
    "0:before_layer",
    "*:after_attention",
    "*:after_mlp",
    "*:after_layer",
    *LOGIT_STAGES,
]
_PARTS_LISTED = 10
_NEAR_ROUTING = 0.01
_PART_NAMES = {
    "before_layer": "embedding",
    "ngrams": "n-gram table",
    "after_attention": "layer {} attention",
    "mid_layer": "layer {} gates after attention",
    "after_mlp": "layer {} MLP",
    "after_layer": "layer {} remainder",
    "before_logits": "final norm",
    "after_logits": "output head",
}


@dataclass(frozen=True)
class SiteDifference:
    """`relative_error` is |other - reference| / |reference|. It and `cosine` leave out position 0.

    That row can be so large that it would hide the others, so it has `first_position_error` to
    itself. If the prompt has no other row, all three figures are of that one.
    `first_non_finite` is ("reference" or "other", index) for the first NaN or infinity.
    """

    site: str
    relative_error: float
    cosine: float
    first_non_finite: tuple[str, tuple[int, ...]] | None
    first_position_error: float

    @property
    def larger_error(self) -> float:
        """The larger of the two errors. It is infinite if a value is not finite."""
        errors = self.relative_error, self.first_position_error
        return math.inf if self.first_non_finite else max(errors)


@dataclass(frozen=True)
class PartError:
    """The error that one part makes by itself, when it is fed the reference's input.

    `own_error` leaves out position 0, which has `first_position_error`, as in `SiteDifference`.
    `answer_kl` is how far the last position's prediction moves when the reference takes this one
    part's output in place of its own. `changes_answer` says whether its best token does.
    """

    part: str
    site: str
    own_error: float
    answer_kl: float
    changes_answer: bool
    first_position_error: float


class TwoModels(Origin):
    """The origin of a comparison. `model` is the reference."""

    other: ModelRecord


@dataclass(frozen=True, repr=False)
class Comparison(Fields):
    """Where and how far two models differ on one prompt.

    Attributes:
        tokens: The prompt's ids.
        sites: For each site, its `relative_error` and `cosine` after position 0, its
            `first_position_error`, and any `first_non_finite`.
        kl: KL(reference || other) at each position, in nats.
        mean_kl: Its mean over the positions.
        top1_agreement: The share of the positions at which both have the same best token.
        parts: With `attribute`, each part's own error, the worst first.
    """

    tokens: list[int]
    sites: list[SiteDifference] = field(repr=False)
    kl: list[float]
    mean_kl: float
    top1_agreement: float
    parts: list[PartError] | None = field(repr=False)

    def _about(self) -> About:
        if not isinstance(origin := origin_of(self), TwoModels):
            return self._source()
        reference, other = origin.model, origin.other

        def facts() -> dict[str, str]:
            return origin.facts() | {
                "Replay": "research.compare(model, other, prompt)",
                "Other model": f"{other.full_name}, precision {other.precision}",
                "Its SHA-256": other.sha256,
            }

        caption = f"{other.name} against {reference.name}, 1 prompt."
        return replace(self._source(prompts=False), caption=caption, facts=facts)

    def _views(self) -> list[View]:
        note = (
            f"The mean KL divergence is {self.mean_kl:.3g}, and the likeliest token is the same "
            f"at {self.top1_agreement:.0%} of the positions."
        )
        tokens = Axis.of_prompt(self._labels(self.tokens))
        kl = Labelled(np.array(self.kl), [tokens], legend="KL divergence of the next token")
        views = [kl.view("Two models compared", note)]
        if self.sites:
            views.append(self._largest("The sites that differ most"))
        if self.parts:
            names = [field.name for field in fields(PartError)]
            parts = Table.of_rows(names, map(astuple, self.parts[:_PARTS_LISTED]))
            views.append(parts.titled("The parts that make the largest errors"))
        return views

    def _tables(self, mean: bool) -> list[Table]:
        names = ["site", "relative_error", "cosine", "first_position_error"]
        return [Table.of_rows(names, map(attrgetter(*names), self.sites))]

    def _top(self, k: int) -> Table:
        """A site that is not finite comes first, since it is the worst."""
        errors = np.array([each.larger_error for each in self.sites])
        return self._tables(mean=False)[0].only(np.argsort(-errors, kind="stable")[:k])


def compare(
    reference: Model,
    other: Model,
    prompt: Prompt,
    sites: Iterable[str] | None = None,
    attribute: bool = False,
    same_routing: bool = False,
) -> Comparison:
    """Run two models on the same tokens, and measure how far they differ at each site.

    Args:
        reference: The model that counts as right. It tokenizes any text.
        other: A model of the same shape, such as another quantization.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        sites: Those to compare. By default, all.
        attribute: Also fill `parts`, at the cost of one more run for each part that differs.
        same_routing: In a mixture of experts, rounding alone can swap two experts that are nearly
            tied. With this, the reference takes the other's router logits where they are within 1%
            of its own. The figures for `router` are still those of its own.
    """
    require_model(reference, "reference")
    require_model(other, "other")
    attribute, same_routing = flag("attribute", attribute), flag("same_routing", same_routing)
    _require_same_shape(reference, other)
    read = reader_of(reference).one(prompt)
    tokens, has_text = read.ids, read.chat or any(part.name == "text" for part in read.chunks)
    if has_text and other.detokenize(tokens) != reference.detokenize(tokens):
        raise EmberError("the two models have different vocabularies: the same ids are other text")
    named = reference.sites if sites is None else sites
    wanted: list[Any] = list(named) if is_many(named) else [named]
    routers = [site for site in other.sites if same_routing and site.stage == "router"]
    actual = other.run(tokens, [*wanted, *routers], logits="all")
    follow = _FollowRouting({site: actual[site] for site in routers})
    expected = reference.run(tokens, wanted, logits="all", experiment=follow if routers else None)
    kl = _kl_by_row(expected.logits, actual.logits)
    found = Comparison(
        tokens=tokens,
        sites=[
            _difference(site, follow.replaced.get(site, values), actual[site])
            for site, values in expected.captures.items()
        ],
        kl=kl,
        mean_kl=math.fsum(kl) / len(kl),
        top1_agreement=float(np.mean(expected.logits.argmax(1) == actual.logits.argmax(1))),
        parts=_attribute(reference, other, tokens) if attribute else None,
    )
    prompts = {"prompt": [tokens]}
    origin = TwoModels("compare", record_of(reference), prompts, Arguments(), is_savable=False)
    origin.other = record_of(other)
    return with_origin(found, origin)


def _require_same_shape(reference: Model, other: Model) -> None:
    def shape(model: Model) -> dict[str, object]:
        sites = {str(site): model.site_shape(site) for site in model.sites}
        info = model.info
        return {"architecture": info.architecture, "layer count": info.n_layers, **sites}

    first, second = shape(reference), shape(other)
    for key in first | second:
        if first.get(key) != second.get(key):
            raise EmberError(
                f"the two models cannot be compared: {key} is {first.get(key)} in "
                f"{reference.path}, but {second.get(key)} in {other.path}"
            )


def _dot(a: NDArray[np.float64], b: NDArray[np.float64]) -> np.float64:
    """A dot product without BLAS, whose order of sums depends on the CPU and the threads."""
    return np.float64((a * b).sum())


def _relative_error(expected: Floats, actual: Floats) -> float:
    with np.errstate(all="ignore"):
        exact = expected.astype(np.float64)
        distance = np.sqrt(_dot(gap := actual - exact, gap))
        return float(distance and distance / np.sqrt(_dot(exact, exact)))


def _later_rows(values: Floats) -> Floats:
    return values[1:] if len(values) > 1 else values


def _errors(expected: Floats, actual: Floats) -> tuple[float, float]:
    """The relative error after position 0, and that at position 0."""
    later = _relative_error(_later_rows(expected), _later_rows(actual))
    return later, _relative_error(expected[0], actual[0])


def _difference(site: Site, expected: Floats, actual: Floats) -> SiteDifference:
    first_non_finite = None
    if site.stage == "scores":  # Minus infinity marks the keys that a row cannot see.
        unseen = np.isneginf(expected) & np.isneginf(actual)
        expected, actual = (np.where(unseen, np.float32(0), each) for each in (expected, actual))
    for which, values in (("other", actual), ("reference", expected)):
        if not (finite := np.isfinite(values)).all():
            index = np.unravel_index(finite.argmin(), finite.shape)
            first_non_finite = which, tuple(map(int, index))
    error, first_error = _errors(expected, actual)
    with np.errstate(all="ignore"):
        a, b = (_later_rows(each).astype(np.float64).ravel() for each in (expected, actual))
        cosine = 1.0 if error == 0 else float(_dot(a, b) / np.sqrt(_dot(a, a) * _dot(b, b)))
    return SiteDifference(str(site), error, cosine, first_non_finite, first_error)


def _kl_by_row(expected: Floats, actual: Floats) -> list[float]:
    return list(map(float, divergences(expected, actual)))


class _Overwrite(Experiment):
    """Replaces sites with given values, and keeps in `replaced` what was there."""

    name = "overwrite"

    def __init__(self, values: dict[Site, Floats]) -> None:
        self._values = values
        self.replaced: dict[Site, Floats] = {}

    def sites(self, model: ModelInfo) -> Iterable[str]:
        return self._values

    def on_site(self, event: Event, values: Floats) -> None:
        self.replaced[event.site] = values.copy()
        values[...] = self._values[event.site][-len(values) :]


class _FollowRouting(_Overwrite):
    """Leaves the rows that are far from the given ones, so that a router that is wrong shows."""

    def on_site(self, event: Event, values: Floats) -> None:
        self.replaced[event.site] = values.copy()
        for own, given in zip(values, self._values[event.site], strict=True):
            if _relative_error(own, given) < _NEAR_ROUTING:
                own[...] = given


def _fed(model: Model, tokens: list[int], values: dict[Site, Floats]) -> dict[Site, Floats]:
    """What a model computes at each of these sites when it is given all the earlier ones."""
    overwrite = _Overwrite(values)
    model.run(tokens, logits="all", experiment=overwrite)
    return overwrite.replaced


def _attribute(reference: Model, other: Model, tokens: list[int]) -> list[PartError]:
    plan = parts_of(reference).backend.plan
    more = [plan.ngram_site] if plan.ngram_site else []
    if plan.has_streams and not plan.shelves_streams:  # Gates share out attention's output.
        more += reference.expand_sites(["*:mid_layer"])
    clean = reference.run(tokens, [*_PART_OUTPUTS, *more, "*:key", "*:value"], logits="all")
    outputs = {s: v for s, v in clean.captures.items() if s.stage not in ("key", "value")}
    own_outputs = _fed(other, tokens, outputs)
    # A layer that reads an earlier layer's cache has that as an input too.
    sharing = [
        site
        for site in outputs
        if site.stage == "after_attention" and f"{site.layer}:key" not in clean
    ]
    if sharing:
        on_clean_caches = _fed(other, tokens, clean.captures)
        own_outputs.update({site: on_clean_caches[site] for site in sharing})
    parts = [
        _part_error(reference, clean, site, own)
        for site, own in own_outputs.items()
        if site.stage != "after_layer" or _has_remainder(reference, site)
    ]
    errors = np.array([[part.own_error, part.first_position_error] for part in parts])
    errors[np.isnan(errors).any(axis=1)] = np.inf
    return [parts[index] for index in np.lexsort(-errors.T[::-1])]


def _has_remainder(model: Model, after_layer: Site) -> bool:
    """Whether more than one addition stands between the MLP and the layer's output."""
    plan = parts_of(model).backend.plan
    first, last = (plan.at[Site(site)] for site in (f"{after_layer.layer}:after_mlp", after_layer))
    return plan.ops.index(last) - plan.ops.index(first) > 2


def _part_error(reference: Model, clean: Run, site: Site, own: Floats) -> PartError:
    error, first_error = _errors(clean[site], own)
    before = after = clean.logits[-1:]
    if error or first_error:
        after = reference.run(clean.tokens, experiment=_Overwrite({site: own})).logits
    name = _PART_NAMES[site.stage].format(site.layer)
    table = parts_of(reference).backend.plan.ngram_site
    if table and table.layer == site.layer and site.stage in ("after_attention", "mid_layer"):
        name += ", or n-gram branch"  # No site parts them.
    [answer_kl], changes_answer = _kl_by_row(before, after), bool(before.argmax() != after.argmax())
    return PartError(name, str(site), error, answer_kl, changes_answer, first_error)
