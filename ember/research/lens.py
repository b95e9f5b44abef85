"""The logit lens: what the model would say if it stopped at each layer."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ember.errors import EmberError, whole_number, whole_numbers
from ember.experiments.protocol import Experiment
from ember.model import Model
from ember.plan.sites import LOGIT_STAGES, Site
from ember.prompts import Prompt, Tokens
from ember.research import plots
from ember.runtime.backend import Floats
from ember.runtime.batch import Logits
from ember.runtime.hooks import Hooks
from ember.runtime.variants import logits_of_residuals
from ember.text.candidates import Candidates
from ember.text.probabilities import exp, log_softmax
from ember.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Lens:
    """`logits` is [sites, positions, vocabulary]: the embedding, then each layer's output."""

    tokens: list[int]
    positions: list[int]
    sites: list[Site]
    logits: Floats = field(repr=False)
    _tokenizer: Tokenizer = field(repr=False)

    def top(self, k: int = 5) -> list[list[list[tuple[int, float]]]]:
        """For each site and position, the k likeliest (id, probability) pairs."""
        k = whole_number("k", k, 1)
        if not np.isfinite(self.logits.max(axis=-1)).all():
            raise EmberError("the lens's logits are not finite")
        return [[_top(row, k) for row in rows] for rows in self.logits]

    def plot(self, path: str | os.PathLike[str] | None = None) -> plots.Figure:
        """The likeliest token in each cell. Returns the figure, and saves it to `path`."""
        best, labels = [[top[0] for top in row] for row in self.top(1)], self._tokenizer._labels
        return plots.word_map(
            np.array([[probability for _, probability in row] for row in best]),
            [labels(token for token, _ in row) for row in best],
            ["embedding", *(f"layer {site.layer}" for site in self.sites[1:])],
            plots.numbered(labels(self.tokens[at] for at in self.positions), self.positions),
            "Logit lens: the likeliest next token",
            path,
        )


def _top(logits: Floats, k: int) -> list[tuple[int, float]]:
    best, logprobs = Candidates(None, logits).best(k), log_softmax(logits)
    ids = sorted((best.id_at(i) for i in range(len(best.logits))), key=lambda i: -logprobs[i])
    return [(token, exp(logprobs[token])) for token in ids]


def logit_lens(
    model: Model,
    prompt: Prompt,
    positions: int | Iterable[int] | Literal["last", "all"] = "last",
    experiment: Experiment | None = None,
) -> Lens:
    """Put each layer's residual through the final norm, at its own scale, and the output head.

    The model's own kernels do so, and the last row has the bits of its logits.
    """
    tokens = model._ids(prompt)
    if isinstance(positions, str) and positions in ("last", "all"):
        chosen = list(range(len(tokens) - 1 if positions == "last" else 0, len(tokens)))
    elif max(chosen := whole_numbers("positions", positions)) >= len(tokens):
        raise EmberError(f"there is no position {max(chosen)}: the prompt has {len(tokens)} tokens")
    hooks = Hooks(model._backend.plan, experiment, ["0:before_layer", "*:after_layer"])
    rows: Logits = "none"
    if hooks.sites & {*LOGIT_STAGES}:  # Only the real run shows what is done after the last layer.
        rows = "last" if chosen == [len(tokens) - 1] else "all"
    [run] = model._run([Tokens(tokens, [])], rows, hooks)
    residuals = np.stack([values[chosen] for values in run.captures.values()])
    logits = logits_of_residuals(model._backend, residuals.reshape(-1, residuals.shape[-1]))
    by_site = logits.reshape(*residuals.shape[:2], -1)
    if rows != "none":
        by_site[-1] = run.logits if rows == "last" else run.logits[chosen]
    return Lens(tokens, chosen, list(run.captures), by_site, model.tokenizer)
