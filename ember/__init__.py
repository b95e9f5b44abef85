"""Run GGUF language models on CPUs, look inside the run, and change it."""

try:
    import ember._cpu  # noqa: F401
except ModuleNotFoundError:
    raise ImportError(
        f"{__path__[0]} is ember's unbuilt source. Install it with `pip install .` and start "
        "Python outside the checkout (or as `python -P`), where it does not hide the built package."
    ) from None

from ember.api.batches import ResultList
from ember.api.context import Batch, Context
from ember.api.generation import Stream
from ember.api.load import load
from ember.api.model import Model
from ember.api.prompts import Prompt
from ember.api.results import Completion, Gradients, Run, Score, VariantRun
from ember.errors import EmberError
from ember.experiments.function_hook import hook
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.media.audio import Audio
from ember.media.image import Image
from ember.plan.plan import ModelInfo
from ember.plan.sites import Site
from ember.records.manifest import Manifest
from ember.records.trace import Trace
from ember.text.sampling import Sampler, SamplerChain
from ember.text.tokenizer import Tokenizer
from ember.version import __version__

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
    "Run",
    "Sampler",
    "SamplerChain",
    "Score",
    "Site",
    "Stream",
    "Tokenizer",
    "Trace",
    "VariantRun",
    "__version__",
    "hook",
    "load",
]
