"""How well a spliced SAE fits the model on a corpus, and what its features respond to."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np

from ember import EmberError, Model, Site, Tokenizer
from ember.api.access import reader_of, sae_choices
from ember.api.reader import Form
from ember.backends.capacity import claim_memory
from ember.display import About, Histogram, Labelled, Table, View, counted
from ember.display.tables import largest
from ember.errors import as_path, indices_in, is_many, warn
from ember.formats.json_files import Json
from ember.formats.mapped_file import sha256_at
from ember.formats.recorded_paths import located, recorded_path
from ember.formats.sae.sae import CENTERED_STAGES, SAE
from ember.plan.values import Doubles, Floats
from ember.readings import is_first_reading
from ember.records.fields import AtLeast, Axes, Count, Stored, Unstored, require_below
from ember.records.origin import Origin
from ember.records.result import Result
from ember.research.extraction.samples import Samples, rows_of
from ember.research.jobs.top_examples import (
    Example,
    Passage,
    Strongest,
    TopExamples,
    bracketed,
    passages_of,
)
from ember.research.runner.declaration import Prompts, job, replays
from ember.research.runner.items import Item, Work, cache_bytes, site_bytes
from ember.research.runner.runner import Runner, Stage
from ember.text.encoded import Encoded
from ember.text.windows import Windows

_WINDOW = 1024  # The default where the SAE's files do not give the length that it was trained on.
_LEAST_EXPLAINED = 0.5
_MOST_L0_RATIO = 2
_CLEARLY_LESS = 0.95  # An option is in doubt if its other value leaves this share of the error.
_TRIED_TOKENS = 256  # The options are tried on the first passages, up to so many tokens.
_MOST_RECORDED = 100_000  # The tokens of a longer file are not saved: only its path and hash are.
_FEATURES_LISTED, _EXAMPLES_LISTED = 10, 3

_Window = Annotated[int, AtLeast(2)]


@dataclass(frozen=True, eq=False)
class FeatureSurvey(Result):
    """How well an SAE fits a model on a corpus, and what its features respond to.

    Attributes:
        site: The site of the features.
        n_samples: How many samples were read.
        n_tokens: How many tokens the figures are over: all but each sample's first.
        l0: The mean number of active features.
        explained_variance: 1 minus the squared error over the variance of what is reconstructed.
        frequency: The share of the tokens on which each feature is active, [features].
        largest: Each feature's strongest activation, [features].
        window: How many tokens were read at a time.
        doubts: The warnings that the survey gave.
    """

    site: Site
    n_samples: int
    n_tokens: int
    l0: float
    explained_variance: float
    frequency: Annotated[Doubles, Axes("feature", column="frequency")]
    largest: Annotated[Floats, Axes("feature")]
    window: _Window = field(repr=False)
    doubts: list[str] = field(repr=False)
    _examples: TopExamples
    #: The examples can be shown even once the model is gone.
    _tokenizer: Annotated[Tokenizer | None, Unstored()] = None

    def examples(self, feature: int) -> list[Example]:
        """The tokens on which a feature is strongest, in that order, with the text around each."""
        [feature] = indices_in("feature", [feature], len(self.frequency))
        return [
            Example(activation, sample, position, *map(_text, pieces))
            for activation, sample, position, pieces in self._spelled(feature)
        ]

    def _spelled(self, feature: int) -> list[tuple[float, int, int, list[list[bytes]]]]:
        spell = (self._tokenizer or self.origin).token_bytes
        return [
            (activation, sample, position, list(map(spell, parts)))
            for activation, sample, position, parts in self._examples.of(feature)
        ]

    def _completed(self, origin: Origin) -> Self:
        require_below("examples.features", self._examples.features, len(self.frequency))
        return self

    def _shown_ids(self) -> Iterable[int]:
        return self._examples.token_ids()

    def _effect(self) -> Labelled:
        return self._labelled("largest").named("largest", "strongest activation")

    def _compared(self, saved: Self) -> Labelled:
        return self._labelled("frequency").named("frequency", "feature's frequency", shares=True)

    def _linked(self, table: Table) -> Table:
        layer = self.site.layer or 0
        return table.linked(self._links((layer, each) for each in table.columns["feature"]))

    def _top(self, k: int) -> Table:
        return self._linked(super()._top(k))

    def _tables(self, mean: bool) -> Iterable[Table]:
        return map(self._linked, super()._tables(mean))

    @property
    def _read(self) -> str:
        return f"{counted(self.n_tokens, 'token')} of {counted(self.n_samples, 'prompt')}"

    def _about(self) -> About:
        return self._source(self._read, prompts=False)

    def _views(self) -> list[View]:
        figures = f"L0 {self.l0:.1f}, explained variance {self.explained_variance:.3f}"
        alive, kept = self.frequency[self.frequency > 0], self._examples.features
        n_dead = len(self.frequency) - len(alive)
        legend = f"features ({n_dead} never active)"
        axis = "share of the tokens on which a feature is active"
        notes = [
            f"In {self._read}, {n_dead:,} of {len(self.frequency):,} features are never active."
        ]
        notes += [f"Warning: {doubt}." for doubt in self.doubts]
        rows = [
            [kept[at], activation, _text(pieces[1]), bracketed(*pieces)]
            for at in largest(self.largest[kept], _FEATURES_LISTED).tolist()
            for activation, _, _, pieces in self._spelled(kept[at])[:_EXAMPLES_LISTED]
        ]
        table = Table.of_rows(["feature", "activation", "token", "example"], rows)
        return [
            Histogram(f"{self.site}: {figures}", legend, axis, alive, " ".join(notes)),
            self._linked(table).titled("Examples of the strongest features"),
        ]


def _text(pieces: list[bytes]) -> str:
    return b"".join(pieces).decode(errors="backslashreplace")


class _Rows(NamedTuple):
    """A passage's rows from 1. Row 0 is often a hundred times as large, and would drown them."""

    features: Floats
    error: Doubles
    target: Doubles


def _measure(model: Model, sae: SAE, passages: list[Passage]) -> Iterator[_Rows]:
    sites = [f"{sae.layer}:features", f"{sae.layer}:reconstruction_error", sae.output_site]
    is_centered = sae_choices(model, sae).get("center") and Site(sites[2]).stage in CENTERED_STAGES
    runs = model.run_batch([passage.tokens for passage in passages], sites, "none")
    for passage, run in zip(passages, runs, strict=True):
        features, error, target = (run[site].reshape(len(run.tokens), -1)[1:] for site in sites)
        target = target[:, -error.shape[1] :]  # An SAE may be for the last of several streams.
        if not np.isfinite(error).all():
            raise EmberError(f"the SAE's reconstruction of sample {passage.sample} is not finite")
        rows = _Rows(features, error.astype(np.float64), target.astype(np.float64))
        yield rows._replace(target=_centered(rows.target)) if is_centered else rows


def _centered(rows: Doubles) -> Doubles:
    centered: Doubles = rows - rows.mean(axis=1, keepdims=True)
    return centered


class _Summary(NamedTuple):
    """What a passage adds to the survey. `spread` and `error` are sums of squares."""

    mean: Doubles
    spread: float
    error: float
    strongest: Strongest


def _summaries(layer: int, work: Work) -> list[_Summary]:
    found = []
    for rows in _measure(work.model, _sae_of(work.model, layer), work.data):
        mean = rows.target.mean(axis=0)
        spread, error = np.square(rows.target - mean).sum(), np.square(rows.error).sum()
        found.append(_Summary(mean, spread, error, Strongest.of(rows.features)))
    return found


class _Sums:
    """A survey's sums. They are float64, and grow by passage, so that batches change no figure."""

    def __init__(self, sae: SAE) -> None:
        self.n_tokens, self._error, self._spread = 0, 0.0, 0.0
        self._mean = np.zeros(sae.coder.decoder.n_outputs)
        self.counts = np.zeros(sae.n_features, np.int64)
        self.largest = np.zeros(sae.n_features, np.float32)

    def add(self, n_new: int, new: _Summary) -> None:
        share, shift = n_new / (self.n_tokens + n_new), new.mean - self._mean
        self._spread += float(new.spread + np.square(shift).sum() * self.n_tokens * share)
        self._mean += shift * share
        self._error += float(new.error)
        self.n_tokens += n_new
        active, counts, _, activations = new.strongest
        self.counts[active] += counts
        self.largest[active] = np.maximum(self.largest[active], np.abs(activations))

    @property
    def l0(self) -> float:
        return int(self.counts.sum()) / self.n_tokens

    @property
    def explained_variance(self) -> float:
        return 1 - self._error / self._spread if self._spread else float("nan")


def _better_choices(model: Model, sae: SAE, passages: list[Passage]) -> Iterator[str]:
    """Tries the other value of each option that can be wrong without any error."""
    choices = sae_choices(model, sae)

    together = model.saes if sae.training.set_layers else [sae]

    def squared_error(**options: bool) -> float:
        spliced = model.unspliced().splice([each.with_options(**options) for each in together])
        tried = _sae_of(spliced, sae.layer)
        errors = np.concatenate([rows.error for rows in _measure(spliced, tried, passages)])
        # A row's mean is no error where the model's norms take it out.
        return float(np.square(_centered(errors) if "center" in choices else errors).sum())

    if not choices:
        return
    own = squared_error()
    for option, value in choices.items():
        other = squared_error(**{option: not value})
        if other < _CLEARLY_LESS * own:
            yield (
                f"with {option}={not value}, the SAE's squared error on the first tokens is "
                f"{1 - other / own:.0%} lower: it was probably trained so. Load it with that option"
            )


def _mismatches(sae: SAE, sums: _Sums) -> Iterator[str]:
    advice = "Check that it is for this model and site, and for text of this kind"
    if sums.explained_variance < _LEAST_EXPLAINED:
        yield f"the SAE's explained variance is only {sums.explained_variance:.2f}. {advice}"
    trained = sae.training.l0
    if trained and not trained / _MOST_L0_RATIO <= sums.l0 <= trained * _MOST_L0_RATIO:
        yield f"the SAE's L0 is {sums.l0:.1f}, but was {trained:g} in training. {advice}"
    elif not 0 < sums.l0 <= sae.coder.input_width:
        yield f"the SAE's L0 is {sums.l0:.1f}, for {sae.coder.input_width} dimensions. {advice}"


def _sae_of(model: Model, layer: int | None) -> SAE:
    by_layer = {sae.layer: sae for sae in model.saes}
    if not by_layer:
        raise EmberError("this model has no features: splice an SAE in, with splice or --sae")
    if layer is None and len(by_layer) == 1:
        return model.saes[0]
    [found] = [-1] if layer is None else indices_in("layer", [layer], model.info.n_layers)
    if found not in by_layer:
        raise EmberError(f"give the layer of an SAE: one of {list(by_layer)}")
    return by_layer[found]


def _window_for(model: Model, sae: SAE, window: int | None) -> int:
    context = model.info.context_length
    if window is None:
        return max(2, min(sae.training.context_size or _WINDOW, context))
    return Windows.of(window, None, context).size


def _first_passages(passages: Iterable[Passage]) -> list[Passage]:
    first, n_tokens = list[Passage](), 0
    for passage in passages:
        if (n_tokens := n_tokens + len(passage.tokens)) > _TRIED_TOKENS and first:
            break
        first.append(passage)
    if not first:
        raise EmberError("no sample has two tokens, and a survey leaves out each one's first")
    return first


class _Corpus(NamedTuple):
    n_samples: int
    n_tokens: int
    longest: int
    #: How many samples have no BOS, but could. Ids are read as they are, and so do not count.
    n_bare: int
    #: Each sample's ids, unless they come from a long file.
    ids: list[list[int]] | None


def _checked(each: Iterable[Encoded], is_file: bool) -> _Corpus:
    """Reads every row before any work."""
    n_samples = n_bare = n_tokens = longest = 0
    kept: list[list[int]] | None = []
    for read in each:
        n_samples, n_tokens = n_samples + 1, n_tokens + len(read.ids)
        longest = max(longest, len(read.ids))
        n_bare += not read.has_bos and (read.ends_in_text or is_first_reading())
        if is_file and n_tokens > _MOST_RECORDED:
            kept = None
        elif kept is not None:
            kept.append(read.ids)
    return _Corpus(n_samples, n_tokens, longest, n_bare, kept)


def _require_a_choice_of_bos(model: Model, sae: SAE, n_bare: int) -> list[str]:
    """Returns the doubt that ember 0.5.0 stored in place of this error, to replay its surveys."""
    lacks_one = n_bare and model.tokenizer.bos_id is not None and sae.training.prepend_bos
    if not lacks_one or "bos" in model.unspliced().describe()["tokenizer"]:
        return []
    said = (
        f"the SAE was trained on text after a BOS token, but {n_bare} sample(s) start without "
        "one. Give add_bos=True (--add-bos), or False (--no-add-bos) to keep them so"
    )
    if is_first_reading():
        return [said]
    raise EmberError(said)


@job()
def survey_features(
    run: Runner,
    samples: Samples,
    *,
    layer: Annotated[int | None, AtLeast(-(2**31))] = None,
    features: int | Iterable[int] | None = None,
    n_examples: Count = 5,
    window: _Window | None = None,
    add_bos: bool | None = None,
    field: str = "prompt",
    input_format: str | None = None,
) -> FeatureSurvey:
    """Measure a spliced SAE's L0 and explained variance, and keep its features' best examples.

    It warns if the figures suggest that the SAE does not fit.

    Args:
        model: A model with an SAE spliced in.
        samples: A file, a list or a table. A long file needs no more memory than a short one.
        layer: Chooses among several SAEs, or the layers of a set.
        features: The features whose examples are kept. By default, all.
        n_examples: How many are kept for each feature.
        window: How many tokens of a long prompt are read at a time. By default, as many as the SAE
            was trained on.
        add_bos: Whether each text and chat begins with a BOS. By default, as the model was loaded.
            One of the two must say so, if the SAE was trained with a BOS and a text has none.
        field: The field of a sample that holds its prompt.
        input_format: The file's format, if its suffix does not tell.
    """
    model, sae = run.model, _sae_of(run.model, layer)
    size = _window_for(model, sae, window)
    chosen = list(range(sae.n_features))
    if features is not None:
        chosen = indices_in("feature", features, sae.n_features)
    top, sums = TopExamples.empty(chosen, n_examples), _Sums(sae)
    is_file = isinstance(samples, str | os.PathLike)
    if not is_file and not is_many(samples):
        raise EmberError(f"samples must be a path or a list, not {samples!r}")
    # The samples are read twice.
    samples = list(samples) if isinstance(samples, Iterator) else samples
    reader = reader_of(model).with_bos(add_bos)

    def read_all() -> Iterator[Encoded]:
        for record in rows_of(samples, [field], input_format):
            yield reader.row(record.trimmed(), field, Form(), any_length=True)

    def passages() -> Iterator[Passage]:
        return (each for n, read in enumerate(read_all()) for each in passages_of(n, read, size))

    held, cache = site_bytes(model, [f"{sae.layer}:features"]), cache_bytes(model)

    def n_bytes(n_tokens: int) -> int:
        return 2 * held(n_tokens) + cache(n_tokens)

    corpus = _checked(read_all(), is_file)
    longest = min(corpus.longest, size)
    claim_memory(n_bytes(longest), f"the features of a window of {longest:,} tokens")
    run.used(layer=sae.layer, features=None if features is None else chosen, window=size)
    if corpus.ids is None:
        where = {"path": recorded_path(as_path(samples)), "sha256": sha256_at(as_path(samples))}
        run.used(corpus=where | {"field": field, "input_format": input_format})
    elif corpus.ids:
        run.recorded["prompts"] = corpus.ids
    earlier = _require_a_choice_of_bos(model, sae, corpus.n_bare) if add_bos is None else []
    doubts = list(_better_choices(model, sae, _first_passages(passages())))
    for doubt in doubts:  # These warnings come before the long run.
        warn(doubt)

    def item_of(passage: Passage) -> Item:
        n_rows = len(passage.tokens)
        return Item(0, passage.tokens, n_bytes(n_rows), passage, steps=n_rows - 1)

    stage = Stage(partial(_summaries, sae.layer), "surveying", "token", sharing=False)
    slot_of = np.full(sae.n_features, -1)
    slot_of[chosen] = range(len(chosen))
    state, total = {"sums": vars(sums), "top": vars(top)}, corpus.n_tokens - corpus.n_samples
    for item, summary in run.each(stage, map(item_of, passages()), state, total):
        sums.add(item.steps, summary)
        top.add(item.data, summary.strongest, slot_of)
    for doubt in _mismatches(sae, sums):
        doubts.append(doubt)
        warn(doubt)
    return FeatureSurvey(
        site=Site(f"{sae.layer}:features"),
        n_samples=corpus.n_samples,
        n_tokens=sums.n_tokens,
        l0=sums.l0,
        explained_variance=sums.explained_variance,
        frequency=sums.counts / sums.n_tokens,
        largest=sums.largest,
        window=size,
        doubts=earlier + doubts,
        _examples=top,
        _tokenizer=model.tokenizer,
    )


@dataclass(frozen=True)
class _LongFile:
    path: str
    sha256: str
    field: str
    input_format: str | None


@replays("survey_features")
def _again(
    run: Runner,
    prompts: Prompts | None = None,
    *,
    layer: int,
    features: list[int] | None,
    n_examples: Count,
    window: _Window,
    add_bos: bool | None,
    corpus: Annotated[Json | None, Stored(_LongFile, optional=True)] = None,
) -> FeatureSurvey:
    """A file has the samples' ids, or for a long corpus its path and hash."""
    given: Json = {"layer": layer, "features": features, "n_examples": n_examples}
    given |= {"window": window, "add_bos": add_bos}
    if corpus is None:
        return survey_features.__wrapped__(run, run.recorded.get("prompts", []), **given)
    given |= {name: corpus[name] for name in ("field", "input_format")}
    path = located(corpus, Path()).file
    if not (path.is_file() and sha256_at(path) == corpus["sha256"]):
        raise EmberError(
            f"settings.corpus, {corpus['path']}, is not on this machine with the SHA-256 "
            f"{corpus['sha256']}: put that file beside the result"
        )
    return survey_features.__wrapped__(run, path, **given)
