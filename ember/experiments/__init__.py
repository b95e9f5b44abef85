"""The built-in experiments. All are written on the public protocol, `ember.Experiment`."""

from ember.experiments.activation_stats import ActivationStats
from ember.experiments.array_edits import Add, ProjectOut, Replace
from ember.experiments.edit_list import Edits
from ember.experiments.edits import Scale, Zero
from ember.experiments.patch import Patch
from ember.experiments.zero_layer_output import ZeroLayerOutput

__all__ = [
    "ActivationStats",
    "Add",
    "Edits",
    "Patch",
    "ProjectOut",
    "Replace",
    "Scale",
    "Zero",
    "ZeroLayerOutput",
]
