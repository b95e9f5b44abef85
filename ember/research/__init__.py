"""The researcher's jobs: sweep, patch, ablate, attribute, steer, extract, compare and replay."""

from typing import TYPE_CHECKING

import ember.research.jobs.batches  # noqa: F401 (It declares how scores and batches are replayed.)
from ember.formats.lenses.lens import LoadedLens
from ember.formats.sae.sae import SAE, Transcoders
from ember.lazy import lazy_names
from ember.research.circuits.circuit import Circuit
from ember.research.circuits.validation import Validation
from ember.research.extraction.directory import Extraction, validate_run
from ember.research.extraction.job import extract
from ember.research.fitting.result import Diverged, Fit
from ember.research.graphs.graph import AttributionGraph
from ember.research.jobs.ablation_sweep import AblationSweep, ablation_sweep
from ember.research.jobs.attention_patterns import Patterns, attention_patterns
from ember.research.jobs.attribution_graph import attribution_graph
from ember.research.jobs.attribution_patching import attribution_patching
from ember.research.jobs.composition_scores import CompositionScores, composition_scores
from ember.research.jobs.direct_attribution import Attribution, direct_attribution
from ember.research.jobs.find_circuit import find_circuit
from ember.research.jobs.fit import fit
from ember.research.jobs.fit_lens import FittedLens, fit_lens
from ember.research.jobs.head_scores import HeadScores, head_scores
from ember.research.jobs.logit_lens import Lens, logit_lens
from ember.research.jobs.means import mean_ablation, mean_activations, resample_ablation
from ember.research.jobs.patch_sweep import PatchSweep, patch_sweep
from ember.research.jobs.path_patch import PathPatch, path_patch
from ember.research.jobs.probe import Probe, probe
from ember.research.jobs.saliency import Saliency, integrated_gradients, saliency
from ember.research.jobs.steering import (
    ControlVector,
    StrengthSweep,
    steering_vector,
    strength_sweep,
)
from ember.research.jobs.survey_features import FeatureSurvey, survey_features
from ember.research.jobs.sweep import Sweep, sweep
from ember.research.jobs.token_values import TokenValues, token_values
from ember.research.metrics import (
    Metric,
    kl_divergence,
    log_probability,
    logit_difference,
    loss,
    mean_logit,
    probability_difference,
)
from ember.research.site_metrics import activation, projection

if TYPE_CHECKING:  # These import the jobs, and so are imported on first use.
    from ember.audit.agreement import ResultComparison, compare_results
    from ember.audit.comparison import Comparison, compare
    from ember.audit.differences import Replay
    from ember.audit.lenses import load_lens
    from ember.audit.loading import load_result, result_schema
    from ember.audit.replay import replay
else:
    __getattr__ = lazy_names(__name__)

__all__ = [
    "SAE",
    "AblationSweep",
    "Attribution",
    "AttributionGraph",
    "Circuit",
    "Comparison",
    "CompositionScores",
    "ControlVector",
    "Diverged",
    "Extraction",
    "FeatureSurvey",
    "Fit",
    "FittedLens",
    "HeadScores",
    "Lens",
    "LoadedLens",
    "Metric",
    "PatchSweep",
    "PathPatch",
    "Patterns",
    "Probe",
    "Replay",
    "ResultComparison",
    "Saliency",
    "StrengthSweep",
    "Sweep",
    "TokenValues",
    "Transcoders",
    "Validation",
    "ablation_sweep",
    "activation",
    "attention_patterns",
    "attribution_graph",
    "attribution_patching",
    "compare",
    "compare_results",
    "composition_scores",
    "direct_attribution",
    "extract",
    "find_circuit",
    "fit",
    "fit_lens",
    "head_scores",
    "integrated_gradients",
    "kl_divergence",
    "load_lens",
    "load_result",
    "log_probability",
    "logit_difference",
    "logit_lens",
    "loss",
    "mean_ablation",
    "mean_activations",
    "mean_logit",
    "patch_sweep",
    "path_patch",
    "probability_difference",
    "probe",
    "projection",
    "replay",
    "resample_ablation",
    "result_schema",
    "saliency",
    "steering_vector",
    "strength_sweep",
    "survey_features",
    "sweep",
    "token_values",
    "validate_run",
]


def __dir__() -> list[str]:
    return __all__
