"""The researcher's jobs: sweep, patch, ablate, attribute, steer, extract, compare and replay."""

from ember.audit.comparison import Comparison, compare
from ember.audit.replay import Replay, replay
from ember.research.attention import HeadScores, Patterns, attention_patterns, head_scores
from ember.research.attribution import Attribution, direct_attribution
from ember.research.circuits.circuit import Circuit, find_circuit
from ember.research.extraction.directory import Extraction, validate_run
from ember.research.extraction.job import extract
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
from ember.research.steering import ControlVector, steering_vector, strength_sweep
from ember.research.sweeps import Sweep, sweep

__all__ = [
    "AblationSweep",
    "Attribution",
    "Circuit",
    "Comparison",
    "ControlVector",
    "Extraction",
    "HeadScores",
    "Lens",
    "Metric",
    "PatchSweep",
    "Patterns",
    "Replay",
    "Sweep",
    "ablation_sweep",
    "attention_patterns",
    "compare",
    "direct_attribution",
    "extract",
    "find_circuit",
    "head_scores",
    "kl_divergence",
    "log_probability",
    "logit_difference",
    "logit_lens",
    "loss",
    "mean_ablation",
    "mean_activations",
    "patch_sweep",
    "probability_difference",
    "replay",
    "resample_ablation",
    "steering_vector",
    "strength_sweep",
    "sweep",
    "validate_run",
]
