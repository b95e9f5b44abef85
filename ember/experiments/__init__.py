"""The built-in experiments and edits."""

from typing import TYPE_CHECKING

from ember.lazy import lazy_names

if TYPE_CHECKING:
    from ember.experiments.activation_stats import ActivationStats
    from ember.experiments.array_edits import Replace
    from ember.experiments.directions import Add, Cap, ProjectOut
    from ember.experiments.edit_list import Edits
    from ember.experiments.job import Job
    from ember.experiments.knockout import Knockout
    from ember.experiments.lineup import AnyExperiment
    from ember.experiments.patch import Patch
    from ember.experiments.per_prompt import PerPrompt
    from ember.experiments.plain_edits import Noise, Scale, Zero
    from ember.experiments.subspaces import Interchange, LowRank
    from ember.experiments.where import Where
    from ember.experiments.zero_layer_output import ZeroLayerOutput
else:  # A run without an experiment needs few of these modules.
    __getattr__ = lazy_names(__name__)

__all__ = [
    "ActivationStats",
    "Add",
    "AnyExperiment",
    "Cap",
    "Edits",
    "Interchange",
    "Job",
    "Knockout",
    "LowRank",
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


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
