"""The logit lens: what the model would say if it stopped at each layer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ember import EmberError, Model, Prompt, Site, Tokenizer
from ember.errors import whole_number
from ember.experiments import AnyExperiment, Job
from ember.formats.sae.in_a_model import ADDED_STAGES
from ember.research.arrays import Floats
from ember.research.origins import Finding, Spellings, recorded
from ember.research.prompts import reader_of
from ember.text.probabilities import exp, log_probabilities


@dataclass(frozen=True, eq=False, repr=False)
class Lens(Finding):
    """What the model would predict if it stopped at each layer.

    Attributes:
        tokens: The prompt's ids.
        positions: The positions that were read.
        sites: The embedding, and then each layer's output.
        logits: Float32, [sites, positions, vocabulary].
    """

    tokens: list[int]
    positions: list[int]
    sites: list[Site]
    logits: Floats = field(repr=False)
    _tokenizer: Tokenizer | Spellings = field(repr=False)

    def _shown_ids(self) -> Iterable[int]:
        return range(self.logits.shape[-1])

    def _likeliest(self, k: int) -> list[list[list[tuple[int, float]]]]:
        """For each site and position, the k likeliest (id, probability) pairs."""
        k = whole_number("k", k, 1)
        if not np.isfinite(self.logits.max(axis=-1)).all():
            raise EmberError("the lens's logits are not finite")
        return [[_top(row, k) for row in rows] for rows in self.logits]


def _top(logits: Floats, k: int) -> list[tuple[int, float]]:
    return [(token, exp(value)) for token, value in log_probabilities(logits, 0, k)[1]]


def logit_lens(
    model: Model,
    prompt: Prompt,
    positions: int | Iterable[int] | Literal["last", "all"] = "last",
    experiment: AnyExperiment = None,
) -> Lens:
    """Put each layer's residual through the final norm, at its own scale, and the output head.

    The model's own kernels do so, and the last layer's row has the bits of its logits.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        positions: "last", "all", or a list, in which negative ones count from the end.
        experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.

    Returns:
        A `Lens`, whose `logits` are [layers + 1, positions, vocabulary].
    """
    read = reader_of(model).one(prompt)
    tokens = read.ids
    if isinstance(positions, str) and positions in ("last", "all"):
        chosen = list(range(len(tokens) - 1 if positions == "last" else 0, len(tokens)))
    else:
        chosen = read.select(positions)
    # Only the real run shows what is done after the last layer.
    job = Job(model, experiment)
    edited = {site.layer for site in job.edited_sites if site.stage in ADDED_STAGES}
    runs_the_head = model.info.n_layers - 1 in edited or any(
        site.stage.endswith("_logits") for site in job.sites
    )
    sites = model.expand_sites(["0:before_layer", "*:after_layer"])
    capture = [*sites, "after_logits"] if runs_the_head else sites
    [run] = model.run_batch([tokens], capture, "none", experiment, positions=chosen)
    logits = model.unembed(np.stack([run[site] for site in sites]))
    if runs_the_head:
        logits[-1] = run["after_logits"]
    lens, settings = Lens(tokens, chosen, sites, logits, model.tokenizer), {"positions": chosen}
    prompts = {"prompt": [tokens]}
    return recorded(lens, model, "logit_lens", prompts, settings, experiment=experiment)
