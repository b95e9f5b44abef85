"""How well a spliced SAE fits the model on a corpus, and what its features respond to."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from ember import EmberError, Model, Site, Tokenizer
from ember.api.model import sae_choices
from ember.api.reader import Form
from ember.errors import as_path, indices_in, is_many, optional_flag, warn, whole_number
from ember.formats.json_files import Json
from ember.formats.recorded_paths import recorded_path
from ember.formats.sae.sae import CENTERED_STAGES, SAE
from ember.readings import is_first_reading
from ember.research.arrays import Doubles, Floats
from ember.research.examples import Example, Passage, TopExamples, passages_of
from ember.research.extraction.directory import sha256_of
from ember.research.extraction.samples import Samples, records_of
from ember.research.origins import Finding, Spellings, public_fields, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import reader_of, require_model
from ember.text.encoded import Encoded
from ember.text.windows import Windows

_WINDOW = 1024  # where the SAE's files do not give the length that it was trained on
_BATCH_ROWS = 256  # One pass's worth.
_LEAST_EXPLAINED = 0.5
_MOST_L0_RATIO = 2
_CLEARLY_LESS = 0.95  # of the squared error
_MOST_RECORDED = 100_000  # The tokens of a longer file are not saved: only its path and hash are.


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSurvey(Finding):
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
    frequency: Doubles = field(repr=False)
    largest: Floats = field(repr=False)
    window: int = field(repr=False)
    doubts: list[str] = field(repr=False)
    _top: TopExamples = field(repr=False)
    _tokenizer: Tokenizer | Spellings = field(repr=False)

    def _values(self) -> Json:
        return public_fields(self) | {"examples": self._top.values()}

    def _shown_ids(self) -> Iterable[int]:
        return self._top.token_ids()

    def examples(self, feature: int) -> list[Example]:
        """The tokens on which a feature is strongest, in that order, with the text around each."""
        [feature] = indices_in("feature", [feature], len(self.frequency))
        return [
            Example(activation, sample, position, *map(self._text, ids))
            for activation, sample, position, ids in self._top.of(feature)
        ]

    def _text(self, ids: list[int]) -> str:
        return b"".join(self._tokenizer.token_bytes(ids)).decode(errors="backslashreplace")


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
        if not np.isfinite(error).all():
            raise EmberError(f"the SAE's reconstruction of sample {passage.sample} is not finite")
        rows = _Rows(features, error.astype(np.float64), target.astype(np.float64))
        yield rows._replace(target=_centered(rows.target)) if is_centered else rows


def _centered(rows: Doubles) -> Doubles:
    centered: Doubles = rows - rows.mean(axis=1, keepdims=True)
    return centered


class _Sums:
    """Float64, a passage at a time, so that batches change no figure."""

    def __init__(self, sae: SAE) -> None:
        self.n_tokens, self._error, self._spread = 0, 0.0, 0.0
        self._mean = np.zeros(sae.coder.decoder.shape[1])
        self.counts = np.zeros(sae.n_features, np.int64)
        self.largest = np.zeros(sae.n_features, np.float32)

    def add(self, rows: _Rows) -> None:
        n_new, mean = len(rows.target), rows.target.mean(axis=0)
        share, shift = n_new / (self.n_tokens + n_new), mean - self._mean
        within, between = np.square(rows.target - mean).sum(), np.square(shift).sum()
        self._spread += float(within + between * self.n_tokens * share)
        self._mean += shift * share
        self._error += float(np.square(rows.error).sum())
        self.n_tokens += n_new
        self.counts += np.count_nonzero(rows.features, axis=0)
        np.maximum(self.largest, np.abs(rows.features).max(axis=0), out=self.largest)

    @property
    def l0(self) -> float:
        return int(self.counts.sum()) / self.n_tokens

    @property
    def explained_variance(self) -> float:
        return 1 - self._error / self._spread if self._spread else float("nan")


def _better_choices(model: Model, sae: SAE, passages: list[Passage]) -> Iterator[str]:
    """Tries the other value of each option that can be wrong without any error."""
    choices = sae_choices(model, sae)

    def squared_error(tried: SAE) -> float:
        spliced = model.unspliced().splice(tried)
        errors = np.concatenate([rows.error for rows in _measure(spliced, tried, passages)])
        # A row's mean is no error where the model's norms take it out.
        return float(np.square(_centered(errors) if "center" in choices else errors).sum())

    if not choices:
        return
    own = squared_error(sae)
    for option, value in choices.items():
        other = squared_error(sae.with_options(**{option: not value}))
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
    require_model(model)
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
    return Windows.of(whole_number("window", window, 2), None, context).size


def _batches(
    each: Iterable[Encoded], window: int, tick: Callable[[int], object]
) -> Iterator[list[Passage]]:
    batch, n_rows = list[Passage](), 0
    for sample, read in enumerate(each):
        for passage in passages_of(sample, read, window):
            if batch and n_rows + len(passage.tokens) > _BATCH_ROWS:
                yield batch
                batch, n_rows = [], 0
            batch.append(passage)
            n_rows += len(passage.tokens)
        tick(1)
    if batch:
        yield batch


class _Corpus(NamedTuple):
    n_samples: int
    #: How many have no BOS, but could have one. Ids are read as they are, and so do not count.
    n_bare: int
    #: Each sample's, unless they come from a long file.
    ids: list[list[int]] | None


def _checked(each: Iterable[Encoded], is_file: bool) -> _Corpus:
    """Reads every row before any work."""
    n_samples = n_bare = n_tokens = 0
    kept: list[list[int]] | None = []
    for read in each:
        n_samples, n_tokens = n_samples + 1, n_tokens + len(read.ids)
        n_bare += not read.has_bos and (read.ends_in_text or is_first_reading())
        if is_file and n_tokens > _MOST_RECORDED:
            kept = None
        elif kept is not None:
            kept.append(read.ids)
    return _Corpus(n_samples, n_bare, kept)


def _require_a_choice_of_bos(model: Model, sae: SAE, n_bare: int) -> list[str]:
    """Returns the doubt that ember 0.5.0 stored in place of this error, to replay its surveys."""
    lacks_one = n_bare and model.tokenizer.bos_id is not None and sae.training.prepend_bos
    if not lacks_one or "bos" in model.describe()["tokenizer"]:
        return []
    said = (
        f"the SAE was trained on text after a BOS token, but {n_bare} sample(s) start without "
        "one. Give add_bos=True (--add-bos), or False (--no-add-bos) to keep them so"
    )
    if is_first_reading():
        return [said]
    raise EmberError(said)


def survey_features(
    model: Model,
    samples: Samples,
    *,
    layer: int | None = None,
    features: int | Iterable[int] | None = None,
    n_examples: int = 5,
    window: int | None = None,
    add_bos: bool | None = None,
    field: str = "prompt",
    input_format: str | None = None,
    progress: bool = False,
) -> FeatureSurvey:
    """Measure a spliced SAE's L0 and explained variance, and keep its features' best examples.

    It warns if the figures suggest that the SAE does not fit.

    Args:
        model: A model with an SAE spliced in.
        samples: A file, a list or a table. A long file needs no more memory than a short one.
        layer: Chooses among several SAEs.
        features: Those whose examples are kept. By default, all.
        n_examples: How many are kept for each feature.
        window: How many tokens of a long prompt are read at a time. By default, as many as the SAE
            was trained on.
        add_bos: Whether each text and chat begins with a BOS. By default, as the model was loaded.
            One of the two must say so, if the SAE was trained with a BOS and a text has none.
        field: The field of a sample that holds its prompt.
        input_format: The file's format, if its suffix does not tell.
        progress: Show a bar.
    """
    sae, add_bos = _sae_of(model, layer), optional_flag("add_bos", add_bos)
    window = _window_for(model, sae, window)
    chosen = list(range(sae.n_features))
    if features is not None:
        chosen = indices_in("feature", features, sae.n_features)
    top, sums = TopExamples(chosen, whole_number("n_examples", n_examples, 1)), _Sums(sae)
    is_file = isinstance(samples, str | os.PathLike)
    if not is_file and not is_many(samples):
        raise EmberError(f"samples must be a path or a list, not {samples!r}")
    samples = list(samples) if isinstance(samples, Iterator) else samples  # They are read twice.
    reader = reader_of(model).with_bos(add_bos)

    def read_all() -> Iterator[Encoded]:
        for record in records_of(samples, [field], input_format):
            yield reader.row(record.trimmed(), field, Form(), any_length=True)

    n_samples, n_bare, ids = _checked(read_all(), is_file)
    settings: Json = {"layer": sae.layer, "features": None if features is None else chosen}
    settings |= {"n_examples": n_examples, "window": window, "add_bos": add_bos}
    if ids is None:
        path = as_path(samples)
        reading = {"field": field, "input_format": input_format}
        settings["corpus"] = {"path": recorded_path(path), "sha256": sha256_of(path)} | reading
    stored = _require_a_choice_of_bos(model, sae, n_bare) if add_bos is None else []
    with progress_bar(progress, "surveying", n_samples, "sample") as bar:
        batches = _batches(read_all(), window, bar.update)
        if (first := next(batches, None)) is None:
            raise EmberError("no sample has two tokens, and a survey leaves out each one's first")
        doubts = list(_better_choices(model, sae, first))
        bar.clear()
        for doubt in doubts:  # Before the long part.
            warn(doubt)
        for batch in chain([first], batches):
            for passage, rows in zip(batch, _measure(model, sae, batch), strict=True):
                sums.add(rows)
                top.add(passage, rows.features)
    for doubt in _mismatches(sae, sums):
        doubts.append(doubt)
        warn(doubt)
    survey = FeatureSurvey(
        site=Site(f"{sae.layer}:features"),
        n_samples=n_samples,
        n_tokens=sums.n_tokens,
        l0=sums.l0,
        explained_variance=sums.explained_variance,
        frequency=sums.counts / sums.n_tokens,
        largest=sums.largest,
        window=window,
        doubts=stored + doubts,
        _top=top,
        _tokenizer=model.tokenizer,
    )
    return recorded(survey, model, "survey_features", {"prompts": ids} if ids else {}, settings)
