"""A small call of every job, which takes the options that all jobs have."""

import dataclasses
from functools import cache

import numpy as np
from result_cases import BACKGROUND, CASES, CLEAN, CORRUPT, METRIC, OTHERS, first_options, steering
from stream_norms import stream_norms

from ember import research
from ember.experiments import Add, Interchange, LowRank, Scale


def validation(model, **options):
    metric, first = research.kl_divergence(), first_options(options)
    circuit = research.find_circuit(model, CLEAN, CORRUPT, metric=metric, steps=2, **first)
    return circuit.validate(OTHERS, OTHERS[::-1], metric=metric, sizes=[40], random=2, **options)


def fitting(model, **options):
    width, sources = model.info.hidden_size, model.run_batch(CORRUPT + OTHERS[::-1], "0:mid_layer")
    rows = np.random.RandomState(0).random_sample((4, width)) - 0.5
    edits = [Interchange("0:mid_layer", rows[:2], sources, positions=-1), Scale("0:heads", [1.0])]
    edits += [Add("0:after_layer", np.zeros(width)), LowRank("-1:mlp_input", rows[2:])]
    settings = {"held_out": 1, "batch_size": 2, "sparsity": 0.1, "experiment": BACKGROUND}
    metric = research.log_probability([[4, 5], [6], [7], [8]])
    return research.fit(model, CLEAN + OTHERS, edits, metric, 6, 1, **settings, **options)


@cache
def lens_of(model):
    return research.fit_lens(model, CLEAN[0], skip_first=2)


JOB_CASES = CASES | {
    "fit": fitting,
    "steering": lambda m, **o: steering(m, seed=1, **o),
    "vector": lambda m, **o: research.steering_vector(m, CLEAN, CORRUPT, [0, 1], **o),
    "means": lambda m, **o: research.mean_activations(m, CLEAN + OTHERS, ["*:heads"], **o),
    "composition": lambda m, **o: research.composition_scores(m, "k", **o),
    "validation": validation,
    "fitted-lens": lambda m, **o: research.fit_lens(m, CLEAN + OTHERS, skip_first=2, **o),
    "lens-through": lambda m, **o: research.logit_lens(
        m, CLEAN[0], [3, 1], BACKGROUND, lens_of(m), **o
    ),
    "graph": lambda m, **o: research.attribution_graph(m, CLEAN[0], max_nodes=90, **o),
    "pruned-graph": lambda m, **o: research.attribution_graph(
        m, CLEAN[0], [4, 5], 6, max_nodes=90, node_threshold=0.9, max_edges=200, **o
    ),
    "norms": lambda m, **o: stream_norms(m, CLEAN + OTHERS, BACKGROUND, **o),
    "projection": lambda m, **o: research.patch_sweep(
        m, CLEAN, CORRUPT, metric=research.projection("1:mid_layer", np.arange(96)), **o
    ),
    "sae-survey": lambda m, **o: research.survey_features(m, CLEAN + OTHERS, window=4, **o),
    "sae-features": lambda m, **o: research.patch_sweep(
        m, CLEAN, CORRUPT, "features", metric=METRIC, positions=-1, **o
    ),
}


def bits(value):
    """All that a result has computed, with each type, and with arrays as their bytes."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, research.ControlVector):
        return bits(value.directions)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        left_out = ("timings", "_model", "_pairs", "_tokenizer", "_team")
        return type(value), {k: bits(getattr(value, k)) for k in names if k not in left_out}
    if isinstance(value, dict):
        return [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(bits, value))
    return type(value), repr(value)
