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

#: The names above, by module. A run without an experiment imports few of these modules.
_EXPORTS = {
    "experiments.activation_stats": "ActivationStats",
    "experiments.array_edits": "Replace",
    "experiments.directions": "Add Cap ProjectOut",
    "experiments.edit_list": "Edits",
    "experiments.job": "Job",
    "experiments.knockout": "Knockout",
    "experiments.lineup": "AnyExperiment",
    "experiments.patch": "Patch",
    "experiments.per_prompt": "PerPrompt",
    "experiments.plain_edits": "Noise Scale Zero",
    "experiments.subspaces": "Interchange LowRank",
    "experiments.where": "Where",
    "experiments.zero_layer_output": "ZeroLayerOutput",
}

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


if not TYPE_CHECKING:  # A type checker would accept any name.
    __getattr__ = lazy_names(__name__, _EXPORTS)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
