"""The built-in experiments. All are written on the public protocol, `ember.Experiment`."""

from ember.experiments.activation_stats import ActivationStats
from ember.experiments.edit_list import Edits
from ember.experiments.edits import Add, ProjectOut, Replace, Scale, Zero
from ember.experiments.zero_layer_output import ZeroLayerOutput

__all__ = [
    "ActivationStats",
    "Add",
    "Edits",
    "ProjectOut",
    "Replace",
    "Scale",
    "Zero",
    "ZeroLayerOutput",
]
