"""The logit lens: what the model would say if it stopped at each layer."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import Annotated, Any, Literal, Self

import numpy as np

from ember import EmberError, Model, Site, Tokenizer
from ember.api.access import parts_of, team_of
from ember.api.piece import multiply
from ember.display import About, Axis, Labelled, Maps, Table, View
from ember.errors import as_path
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.formats.lenses.lens import LoadedLens
from ember.formats.sae import ADDED_STAGES
from ember.formats.suffixes import check_suffix
from ember.levels import Team
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, DamagedResult, Labels, Stored, Unstored, require_below
from ember.records.origin import Origin
from ember.records.result import Result, origin_of
from ember.research.jobs.fit_lens import FittedLens, as_loaded
from ember.research.lenses.matching import require_fitting
from ember.research.lenses.record import LensRecord, describe_lens, keep_beside
from ember.research.runner.declaration import Prompt, job
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage
from ember.text.probabilities import Softmax, exp, softmax
from ember.text.roles import Region

_GUESSES = 5
_TITLES = {None: "Logit lens", "jacobian": "Jacobian lens", "tuned": "Tuned lens"}


@dataclass(frozen=True, eq=False)
class Lens(Result):
    """What the model would predict if it stopped at each layer.

    Attributes:
        tokens: The prompt's ids.
        positions: The positions that were read.
        sites: The embedding, and then each layer's output.
        logits: Float32, [sites, positions, vocabulary]. A site that a Jacobian lens has no matrix
            for, such as the embedding, has NaN here, and is in no table or figure.
    """

    tokens: Annotated[list[int], Axes("position")]
    positions: Annotated[list[int], Axes("column")]
    sites: Annotated[list[Site], Labels("site")]
    logits: Annotated[Floats, Axes("site", "column", "token")]
    #: A lens can show any token, even once its model is gone.
    _tokenizer: Annotated[Tokenizer | None, Unstored()] = None
    _team: Annotated[Team | None, Unstored()] = None

    def _completed(self, origin: Origin) -> Self:
        require_below("positions", self.positions, len(self.tokens))
        if self.positions != origin.settings["positions"]:
            raise DamagedResult("positions", "they are not those of settings.positions")
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save it as any result is saved. A fitted lens with no file goes into the same folder."""
        if lens := self.origin.settings.get("lens"):
            keep_beside(lens, check_suffix(as_path(path), ".json"))
        super().save(path)

    @property
    def _lens(self) -> Json:
        origin = origin_of(self)
        return origin.settings.get("lens", {}) if origin else {}

    @property
    def _read(self) -> list[int]:
        """The rows of `logits` that were computed."""
        unread = self._lens.get("unread", ())
        return [row for row, site in enumerate(self.sites) if site not in unread]

    def _shown_ids(self) -> Iterable[int]:
        return range(self.logits.shape[-1])

    def _labels(self, ids: Iterable[int]) -> list[str]:
        return self._tokenizer.labels(ids) if self._tokenizer else super()._labels(ids)

    def _axis(self, name: str, size: int, prompt: int = 0) -> Axis:
        if name != "column":
            return super()._axis(name, size)
        return Axis("token", self._labels(self.tokens[at] for at in self.positions), self.positions)

    def _compared(self, saved: Self) -> Labelled:
        cells = np.full(self.logits.shape[:2], np.nan)
        for at in product(self._read, range(len(self.positions))):
            cells[at] = softmax(self.logits[at])[saved.logits[at].argmax()]
        legend = "probability of the saved best token"
        return self._on(cells, "site", "column").named("probability", legend, shares=True)

    def _guesses(self, k: int) -> tuple[Any, Any, Doubles]:
        """The likeliest tokens' ids, text and probabilities, each [read sites, positions, k]."""
        rows = Softmax((row for at in self._read for row in self.logits[at]), self._team)
        if not np.isfinite(rows.tops).all():
            raise EmberError("the lens's logits are not finite")
        (ids, logs), shape = rows.best(k), (len(self._read), len(self.positions), -1)
        words = np.array(self._labels(ids.ravel().tolist()), object)
        return ids.reshape(shape), words.reshape(shape), exp(logs).reshape(shape)

    def _about(self) -> About:
        return self._source(prompts=len(self.positions) < len(self.tokens))

    def _views(self) -> list[View]:
        _, words, shares = self._guesses(_GUESSES)
        guesses = [
            [list(zip(*cell, strict=True)) for cell in zip(*row, strict=True)]
            for row in zip(words, shares, strict=True)
        ]
        rows = Axis("layer", [str(at - 1) if at else "embedding" for at in self._read])
        title = f"{_TITLES[self._lens.get('kind')]}: the likeliest next token"
        best, columns = {"": shares[..., 0]}, self._axis("column", 0)
        return [Maps(title, "probability", {**best}, rows, columns, shares=True, guesses=guesses)]

    def _tables(self, mean: bool) -> Iterable[Table]:
        return [self._top(_GUESSES)]

    def _top(self, k: int) -> Table:
        ids, words, shares = self._guesses(k)
        ranks = Axis.numbered("rank", range(1, ids.shape[2] + 1))
        axes = Axis("site", [self.sites[at] for at in self._read]), self._axis("column", 0), ranks
        more = {"next_token": words, "next_id": ids}
        return Table.joined(Labelled(shares, axes, "probability").tables(more))


def _unread(sites: list[Site], lens: LoadedLens | None) -> list[Site]:
    """The sites that the lens has no matrix for. The last layer needs none."""
    return [site for site in sites[:-1] if lens and site not in lens.sites]


def _translated(model: Model, lens: LoadedLens, site: Site, stream: Floats) -> Floats:
    matrix, bias = lens.arrays(site)
    moved = multiply(parts_of(model).backend, stream, matrix)
    if bias is not None:
        moved += bias
    lens.require_unchanged()
    return stream + moved if lens.kind == "tuned" else moved


def _logits(
    sites: list[Site], runs_the_head: bool, lens: LoadedLens | None, work: Work
) -> list[Arrays]:
    capture = [*sites, "after_logits"] if runs_the_head else sites
    [run] = work.model.run_batch(
        work.prompts, capture, "none", work.experiment, positions=work.data[0]
    )
    streams, unread = [run[site] for site in sites], _unread(sites, lens)
    for row, site in enumerate(sites[:-1]):
        if lens and site not in unread:
            streams[row] = _translated(work.model, lens, site, streams[row])
    # Layers may differ in their number of streams.
    parts = [work.model.unembed(np.stack([*own])) for _, own in groupby(streams, np.shape)]
    logits = parts[0] if len(parts) == 1 else np.concatenate(parts)
    logits[list(map(sites.index, unread))] = np.nan
    if runs_the_head:
        logits[-1] = run["after_logits"]
    return [{"logits": logits}]


@job()
def logit_lens(
    run: Runner,
    prompt: Prompt,
    positions: Annotated[
        int | Iterable[int] | Region | Literal["last", "all"], Stored(list[int])
    ] = "last",
    experiment: AnyExperiment = None,
    lens: Annotated[LoadedLens | FittedLens | None, Stored(LensRecord, optional=True)] = None,
    any_model: Annotated[bool, Stored(bool, optional=True)] = False,
) -> Lens:
    """Put each layer's residual through the final norm, at its own scale, and the output head.

    The model's own kernels do so, and the last layer's row has the bits of its logits. Several
    streams are mixed as the head mixes them.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        positions: "last", "all", a slice, a `Role`, or a list. Negative ones count from the end.
        experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.
        lens: From `load_lens` or `fit_lens`. It translates each residual before the final norm.
        any_model: Whether to accept a lens of this width that was fitted on another model, such
            as the one that this model was fine-tuned from.

    Returns:
        A `Lens`, whose `logits` are [layers + 1, positions, vocabulary].
    """
    model, read = run.model, run.prompt(prompt)
    if isinstance(positions, str) and positions in ("last", "all"):
        chosen = list(range(len(read.ids) - 1 if positions == "last" else 0, len(read.ids)))
    else:
        chosen = read.select(positions)
    run.used(positions=chosen)
    # Only the real run shows what is done after the last layer.
    edited = {site.layer for site in run.job.edited_sites if site.stage in ADDED_STAGES}
    runs_the_head = model.info.n_layers - 1 in edited or any(
        site.stage.endswith("_logits") for site in run.job.sites
    )
    sites = model.expand_sites(["0:before_layer", "*:after_layer"])
    loaded = None if lens is None else as_loaded(lens)
    if loaded:
        require_fitting(loaded, model, any_model)
        run.used(lens=describe_lens(loaded, _unread(sites, loaded)), any_model=any_model)
    elif any_model:
        raise EmberError("any_model (--any-model) needs a lens")
    n_bytes = 4 * len(sites) * len(chosen) * model.info.vocab_size
    items = run.items([read.ids], data=[chosen], n_bytes=n_bytes)
    stage = Stage(partial(_logits, sites, runs_the_head, loaded), "reading")
    logits = run.only(stage, items)["logits"]
    return Lens(read.ids, chosen, sites, logits, model.tokenizer, team_of(model))
