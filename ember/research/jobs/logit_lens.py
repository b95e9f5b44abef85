"""The logit lens: what the model would say if it stopped at each layer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np

from ember import EmberError, Site, Tokenizer
from ember.api.model import team_of
from ember.display import About, Axis, Labelled, Maps, Table, View
from ember.experiments import AnyExperiment
from ember.formats.sae import ADDED_STAGES
from ember.levels import Team
from ember.plan.values import Doubles, Floats
from ember.records.fields import Axes, DamagedResult, Labels, Stored, Unstored, require_below
from ember.records.origin import Origin
from ember.records.result import Result
from ember.research.runner.declaration import Prompt, job
from ember.research.runner.items import Work
from ember.research.runner.runner import Arrays, Runner, Stage
from ember.text.probabilities import Softmax, exp, softmax
from ember.text.roles import Region

_GUESSES = 5


@dataclass(frozen=True, eq=False)
class Lens(Result):
    """What the model would predict if it stopped at each layer.

    Attributes:
        tokens: The prompt's ids.
        positions: The positions that were read.
        sites: The embedding, and then each layer's output.
        logits: Float32, [sites, positions, vocabulary].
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

    def _shown_ids(self) -> Iterable[int]:
        return range(self.logits.shape[-1])

    def _labels(self, ids: Iterable[int]) -> list[str]:
        return self._tokenizer.labels(ids) if self._tokenizer else super()._labels(ids)

    def _axis(self, name: str, size: int, prompt: int = 0) -> Axis:
        if name != "column":
            return super()._axis(name, size)
        return Axis("token", self._labels(self.tokens[at] for at in self.positions), self.positions)

    def _compared(self, saved: Self) -> Labelled:
        cells = np.zeros(self.logits.shape[:2])
        for at, token in np.ndenumerate(saved.logits.argmax(axis=-1)):
            cells[at] = softmax(self.logits[at])[token]
        legend = "probability of the saved best token"
        return self._on(cells, "site", "column").named("probability", legend, shares=True)

    def _guesses(self, k: int) -> tuple[Any, Any, Doubles]:
        """The likeliest tokens' ids, text and probabilities, each [sites, positions, k]."""
        rows = Softmax((row for rows in self.logits for row in rows), self._team)
        if not np.isfinite(rows.tops).all():
            raise EmberError("the lens's logits are not finite")
        (ids, logs), shape = rows.best(k), (*self.logits.shape[:2], -1)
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
        rows = Axis("layer", ["embedding", *(str(site.layer) for site in self.sites[1:])])
        title, columns = "Logit lens: the likeliest next token", self._axis("column", 0)
        best = {"": shares[..., 0]}
        return [Maps(title, "probability", {**best}, rows, columns, shares=True, guesses=guesses)]

    def _tables(self, mean: bool) -> Iterable[Table]:
        return [self._top(_GUESSES)]

    def _top(self, k: int) -> Table:
        ids, words, shares = self._guesses(k)
        ranks = Axis.numbered("rank", range(1, ids.shape[2] + 1))
        axes = Axis("site", self.sites), self._axis("column", 0), ranks
        more = {"next_token": words, "next_id": ids}
        return Table.joined(Labelled(shares, axes, "probability").tables(more))


def _logits(sites: list[Site], runs_the_head: bool, work: Work) -> list[Arrays]:
    capture = [*sites, "after_logits"] if runs_the_head else sites
    [run] = work.model.run_batch(
        work.prompts, capture, "none", work.experiment, positions=work.data[0]
    )
    logits = work.model.unembed(np.stack([run[site] for site in sites]))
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
) -> Lens:
    """Put each layer's residual through the final norm, at its own scale, and the output head.

    The model's own kernels do so, and the last layer's row has the bits of its logits.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        positions: "last", "all", a slice, a `Role`, or a list. Negative ones count from the end.
        experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.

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
    n_bytes = 4 * len(sites) * len(chosen) * model.info.vocab_size
    items = run.items([read.ids], data=[chosen], n_bytes=n_bytes)
    logits = run.only(Stage(partial(_logits, sites, runs_the_head), "reading"), items)["logits"]
    return Lens(read.ids, chosen, sites, logits, model.tokenizer, team_of(model))
