"""Attention: a prompt's patterns, and scores that find the known kinds of head."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ember import EmberError, Event, Experiment, Model, ModelInfo, Prompt
from ember.errors import indices_in, is_many, optional_flag, whole_number
from ember.experiments import AnyExperiment
from ember.formats.json_files import Json
from ember.readings import is_first_reading
from ember.research.arrays import Doubles, Floats
from ember.research.origins import Finding, recorded
from ember.research.progress import progress_bar
from ember.research.prompts import reader_of, require_model


@dataclass(frozen=True, eq=False, repr=False)
class Patterns(Finding):
    """Where some heads attend in one prompt.

    Attributes:
        tokens: The prompt's ids.
        labels: Each token's text.
        patterns: `patterns[layer, head]` is [queries, keys].
    """

    tokens: list[int]
    labels: list[str]
    patterns: dict[tuple[int, int], Floats] = field(repr=False)

    def _values(self) -> Json:
        stacked = {"heads": list(self.patterns), "patterns": np.stack([*self.patterns.values()])}
        return {"tokens": self.tokens, "labels": self.labels} | stacked


def attention_patterns(
    model: Model,
    prompt: Prompt,
    heads: Iterable[Any],
    experiment: AnyExperiment = None,
) -> Patterns:
    """The attention patterns of some heads on one prompt.

    Args:
        model: A loaded model.
        prompt: Text, token ids, a conversation's messages, or a list of chunks.
        heads: Each is a (layer, head) pair, or a layer's number for all of its heads.
        experiment: An edit, a hook or an `Experiment`, or a list of such, which act in order.
    """
    require_model(model)
    pairs, info = list[tuple[int, int]](), model.info
    for item in heads if is_many(heads) else [heads]:
        is_pair = isinstance(item, tuple | list | np.ndarray) and np.shape(item) == (2,)
        layer, head = item if is_pair else (item, None)
        [layer] = indices_in("layer", [layer], info.n_layers)
        own = range(info.n_heads) if head is None else indices_in("head", [head], info.n_heads)
        pairs += [(layer, each) for each in own]
    if not pairs:
        raise EmberError("heads must list at least one layer, or one (layer, head) pair")
    run = model.run(prompt, [f"{layer}:pattern" for layer, _ in pairs], "none", experiment)
    patterns = {(layer, head): run[f"{layer}:pattern"][:, head].copy() for layer, head in pairs}
    result = Patterns(run.tokens, model.tokenizer.labels(run.tokens), patterns)
    prompts, settings = {"prompt": [run.tokens]}, {"heads": list(patterns)}
    return recorded(result, model, "attention_patterns", prompts, settings, experiment=experiment)


@dataclass(frozen=True, eq=False, repr=False)
class HeadScores(Finding):
    """Each head's mean attention on random tokens that are then repeated.

    Each array is [layers, heads]. A recurrent layer has no pattern, so its scores are NaN. A query
    whose key is position 0 is left out, since most heads park their attention there.

    Attributes:
        induction: In the second half, the attention to the token after the query's earlier copy.
        previous_token: The attention to the position before the query.
        duplicate_token: In the second half, the attention to the query's earlier copy.
    """

    induction: Doubles
    previous_token: Doubles
    duplicate_token: Doubles


class _Diagonals(Experiment):
    """Reads patterns as they come, so that only one layer's is held."""

    name = "head-scores"
    observation_only = True

    def __init__(self, info: ModelInfo, length: int) -> None:
        self.sums, self._length = np.zeros((3, info.n_layers, info.n_heads)), length

    def sites(self, model: ModelInfo) -> list[str]:
        return ["*:pattern"]

    def on_site(self, event: Event, values: Floats) -> None:
        n = self._length
        again, later = np.arange(len(values) - n, len(values)), np.arange(1, len(values))
        for kind, (rows, back) in enumerate([(again, n - 1), (later, 1), (again, n)]):
            own = rows if is_first_reading() else rows[rows > back]
            self.sums[kind, event.site.layer] += values[own, :, own - back].mean(0, np.float64)


def head_scores(
    model: Model,
    length: int = 100,
    *,
    samples: int = 4,
    seed: int = 0,
    add_bos: bool | None = None,
    progress: bool = False,
) -> HeadScores:
    """Score every head as an induction, a previous-token and a duplicate-token head.

    Args:
        model: A loaded model.
        length: How many random ordinary tokens a prompt has, before they are repeated.
        samples: How many such prompts the mean is over.
        seed: Of the random tokens.
        add_bos: Whether a prompt starts with the BOS token. None does as the model was loaded.
        progress: Show a bar.
    """
    require_model(model)
    length, samples = whole_number("length", length, 2), whole_number("samples", samples, 1)
    ordinary = [i for i in model.tokenizer.ordinary_ids() if i < model.info.vocab_size]
    ordinary = ordinary or list(range(model.info.vocab_size))
    draw, observer = random.Random(whole_number("seed", seed, 0)), _Diagonals(model.info, length)
    add_bos, prompts = optional_flag("add_bos", add_bos), []
    start = reader_of(model).tokenize("", add_bos)
    with progress_bar(progress, "scoring heads", samples, "prompt") as bar:
        for _ in range(samples):
            tokens = [ordinary[int(draw.random() * len(ordinary))] for _ in range(length)]
            prompts.append(start + 2 * tokens)
            model.run(prompts[-1], (), "none", observer)
            bar.update()
    recurrent = [f"{layer}:pattern" not in model.sites for layer in range(model.info.n_layers)]
    observer.sums[:, recurrent] = np.nan
    result = HeadScores(*observer.sums / samples)
    settings = {"length": length, "samples": samples, "seed": seed, "add_bos": add_bos}
    return recorded(result, model, "head_scores", {"prompts": prompts}, settings)
