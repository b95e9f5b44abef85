"""The researcher's jobs: sweep, patch, ablate, attribute, steer, extract, compare and replay."""

from ember.audit.comparison import Comparison, compare
from ember.audit.replay import Replay
from ember.formats.sae.sae import SAE
from ember.research.attention import HeadScores, Patterns, attention_patterns, head_scores
from ember.research.attribution import Attribution, direct_attribution
from ember.research.circuits.circuit import Circuit, find_circuit
from ember.research.estimates import attribution_patching
from ember.research.extraction.directory import Extraction, validate_run
from ember.research.extraction.job import extract
from ember.research.findings.comparison import ResultComparison, compare_results
from ember.research.findings.loading import load_result
from ember.research.findings.replaying import replay
from ember.research.grids import AblationSweep, PatchSweep, ablation_sweep, patch_sweep
from ember.research.lens import Lens, logit_lens
from ember.research.means import mean_ablation, mean_activations, resample_ablation
from ember.research.metrics import (
    Metric,
    kl_divergence,
    log_probability,
    logit_difference,
    loss,
    probability_difference,
)
from ember.research.path_patching import PathPatch, path_patch
from ember.research.steering import ControlVector, StrengthSweep, steering_vector, strength_sweep
from ember.research.survey import FeatureSurvey, survey_features
from ember.research.sweeps import Sweep, sweep
from ember.research.token_scores import Saliency, integrated_gradients, saliency
from ember.research.views.own_values import TokenValues, token_values

__all__ = [
    "SAE",
    "AblationSweep",
    "Attribution",
    "Circuit",
    "Comparison",
    "ControlVector",
    "Extraction",
    "FeatureSurvey",
    "HeadScores",
    "Lens",
    "Metric",
    "PatchSweep",
    "PathPatch",
    "Patterns",
    "Replay",
    "ResultComparison",
    "Saliency",
    "StrengthSweep",
    "Sweep",
    "TokenValues",
    "ablation_sweep",
    "attention_patterns",
    "attribution_patching",
    "compare",
    "compare_results",
    "direct_attribution",
    "extract",
    "find_circuit",
    "head_scores",
    "integrated_gradients",
    "kl_divergence",
    "load_result",
    "log_probability",
    "logit_difference",
    "logit_lens",
    "loss",
    "mean_ablation",
    "mean_activations",
    "patch_sweep",
    "path_patch",
    "probability_difference",
    "replay",
    "resample_ablation",
    "saliency",
    "steering_vector",
    "strength_sweep",
    "survey_features",
    "sweep",
    "token_values",
    "validate_run",
]
