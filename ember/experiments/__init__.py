"""The built-in experiments. Both are written on the public protocol, `ember.Experiment`."""

from ember.experiments.activation_stats import ActivationStats
from ember.experiments.zero_layer_output import ZeroLayerOutput

__all__ = ["ActivationStats", "ZeroLayerOutput"]
