"""Run GGUF language models on CPUs, look inside the run, and change it."""

from typing import TYPE_CHECKING

from ember.lazy import lazy_names

try:
    import ember._cpu  # noqa: F401
except ModuleNotFoundError:
    raise ImportError(
        f"{__path__[0]} is ember's unbuilt source. Install it with `pip install .` and start "
        "Python outside the checkout (or as `python -P`), where it does not hide the built package."
    ) from None

if TYPE_CHECKING:
    from ember.api.batches import ResultList
    from ember.api.context import Batch, Context
    from ember.api.generation import Stream
    from ember.api.load import load
    from ember.api.model import Model
    from ember.api.prompts import Prompt
    from ember.api.results import Completion, Gradients, Run, Score, VariantRun
    from ember.api.tape import Tape
    from ember.errors import EmberError
    from ember.experiments.function_hook import hook
    from ember.experiments.protocol import Event, Experiment, Outcome
    from ember.media.audio import Audio
    from ember.media.image import Image
    from ember.plan.plan import ModelInfo
    from ember.plan.sites import Site
    from ember.records.manifest import Manifest
    from ember.records.trace import Trace
    from ember.text.roles import Role
    from ember.text.sampling import Sampler, SamplerChain
    from ember.text.tokenizer import Tokenizer
    from ember.version import __version__
else:
    __getattr__ = lazy_names(__name__, "experiments", "torch")

__all__ = [
    "Audio",
    "Batch",
    "Completion",
    "Context",
    "EmberError",
    "Event",
    "Experiment",
    "Gradients",
    "Image",
    "Manifest",
    "Model",
    "ModelInfo",
    "Outcome",
    "Prompt",
    "ResultList",
    "Role",
    "Run",
    "Sampler",
    "SamplerChain",
    "Score",
    "Site",
    "Stream",
    "Tape",
    "Tokenizer",
    "Trace",
    "VariantRun",
    "__version__",
    "hook",
    "load",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
