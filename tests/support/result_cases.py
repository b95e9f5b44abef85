"""A small call of every job whose result can be saved, on any model with 300 tokens or more."""

import numpy as np

import ember
from ember import research
from ember.experiments import Add, Noise, Patch, PerPrompt, Scale, Zero, ZeroLayerOutput

CLEAN = [[11, 52, 203, 7, 99], [31, 52, 18, 240, 99]]
CORRUPT = [[11, 64, 203, 7, 99], [31, 52, 170, 240, 99]]
OTHERS = [[5, 6, 7, 8, 9], [9, 8, 7, 6, 5]]
RIGHT, WRONG = [40, 41], [50, 51]
METRIC = research.logit_difference(RIGHT, WRONG)
ONE_METRIC = research.logit_difference(40, 50)
BACKGROUND = [Scale("0:after_mlp", 0.5), Noise("0:after_attention", 0.01, seed=3)]


def direction(model):
    return np.arange(model.info.hidden_size, dtype=np.float32) / 64 - 1


def sampler(model, seed=None):
    """Without a seed, the ones that were drawn must be recorded. It never ends a text."""
    banned = dict.fromkeys([3, *model.tokenizer.end_ids], -np.inf)
    return ember.SamplerChain(seed).logit_bias(banned).temperature(1.5).top_k(50)


def variants(model):
    donors = model.run_batch(CORRUPT, ["0:heads"])
    return [
        Zero("0:heads", heads=[1], positions=PerPrompt([[3], []])),
        [Add("0:mid_layer", direction(model)), ZeroLayerOutput("0:mlp")],
        Patch("0:heads", donors, heads=[0]),
        None,
    ]


def steering(model, seed=None, **options):
    vector = research.ControlVector({0: direction(model)})
    return research.strength_sweep(
        model, CLEAN[0], vector, [-2, 0, 0.5], 3, sampler(model, seed), **options
    )


def first_options(options):
    """The options for the first of two jobs, which cannot share the second's checkpoint."""
    return {name: x for name, x in options.items() if not name.startswith("checkpoint")}


def held_out_circuit(model, **options):
    first = first_options(options)
    circuit = research.find_circuit(model, CLEAN, CORRUPT, metric=METRIC, method="eap", **first)
    return circuit.on(OTHERS[:1], OTHERS[1:], metric=research.loss(), **options).resized(9)


CASES = {
    "sweep": lambda m, **o: research.sweep(m, CLEAN, variants(m), METRIC, BACKGROUND, **o),
    "patch": lambda m, **o: research.patch_sweep(m, CLEAN, CORRUPT, metric=METRIC, **o),
    "patch-positions": lambda m, **o: research.patch_sweep(
        m,
        CLEAN,
        CORRUPT,
        "residual",
        metric=research.kl_divergence(),
        direction="noise",
        layers=[-1],
        positions=PerPrompt([[1, -1], [2, 3]]),
        experiment=BACKGROUND,
        **o,
    ),
    "ablation-mean": lambda m, **o: research.ablation_sweep(
        m,
        CLEAN,
        "mlp",
        metric=research.log_probability([[4, 5], [6]]),
        ablation="mean",
        mean_of=OTHERS,
        first_position="included",
        **o,
    ),
    "ablation-resample": lambda m, **o: research.ablation_sweep(
        m,
        CLEAN,
        metric=[research.loss(), research.probability_difference([1, 2], [3])],
        ablation="resample",
        resample_from=OTHERS + CORRUPT,
        seed=5,
        positions=-1,
        **o,
    ),
    "estimates": lambda m, **o: research.attribution_patching(
        m, CLEAN, CORRUPT, metric=METRIC, rule="relp", verify=2, **o
    ),
    "paths": lambda m, **o: research.path_patch(
        m, CLEAN, CORRUPT, [("-1:query", [0, 1]), "-1:mlp_input"], metric=METRIC, **o
    ),
    "attribution": lambda m, **o: research.direct_attribution(m, CLEAN, METRIC, BACKGROUND, **o),
    "circuit": lambda m, **o: research.find_circuit(m, CLEAN, CORRUPT, metric=METRIC, steps=2, **o),
    "circuit-held-out": held_out_circuit,
    "saliency": lambda m, **o: research.saliency(m, CLEAN[0], ONE_METRIC, site="0:after_mlp", **o),
    "integrated": lambda m, **o: research.integrated_gradients(
        m, CLEAN[0], ONE_METRIC, CORRUPT[0], 12, **o
    ),
    "lens": lambda m, **o: research.logit_lens(m, CLEAN[0], [3, 1], BACKGROUND, **o),
    "patterns": lambda m, **o: research.attention_patterns(m, CLEAN[0], [(0, 1), (0, 0)], **o),
    "head-scores": lambda m, **o: research.head_scores(m, 4, samples=2, seed=8, **o),
    "score": lambda m: m.score(CLEAN[0], BACKGROUND, continuation=[4, 5, 6], window=4, stride=2),
    "steering": steering,
    "runs": lambda m: m.run_batch(
        CLEAN, ["0:heads", "0:pattern"], "last", variants(m)[0], positions=[-1, 0]
    ),
    "completions": lambda m: m.complete_batch(
        CLEAN, 3, sampler(m), ["zz"], 2, variants(m)[0], capture=["0:after_mlp"]
    ),
    "scores": lambda m: m.score_batch(CLEAN, variants(m)[0], continuations=[[4], [5, 6]]),
}
