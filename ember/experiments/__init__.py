"""The built-in experiments and edits."""

from ember.experiments.activation_stats import ActivationStats
from ember.experiments.array_edits import Add, ProjectOut, Replace
from ember.experiments.edit_list import Edits
from ember.experiments.edits import Where
from ember.experiments.job import Job
from ember.experiments.lineup import AnyExperiment
from ember.experiments.patch import Patch
from ember.experiments.per_prompt import PerPrompt
from ember.experiments.plain_edits import Noise, Scale, Zero
from ember.experiments.zero_layer_output import ZeroLayerOutput

__all__ = [
    "ActivationStats",
    "Add",
    "AnyExperiment",
    "Edits",
    "Job",
    "Noise",
    "Patch",
    "PerPrompt",
    "ProjectOut",
    "Replace",
    "Scale",
    "Where",
    "Zero",
    "ZeroLayerOutput",
]
