"""Run GGUF language models on CPUs, look inside the run, and change it."""

try:
    import ember._cpu  # noqa: F401
except ModuleNotFoundError:
    raise ImportError(
        f"{__path__[0]} is ember's unbuilt source. Install it with `pip install .` and start "
        "Python outside the checkout (or as `python -P`), where it does not hide the built package."
    ) from None

from ember.provenance.manifest import Manifest
from ember.provenance.trace import Trace
from ember.errors import EmberError
from ember.experiments.protocol import Event, Experiment, Outcome
from ember.api.generation import Completion, Stream
from ember.media.audio import Audio
from ember.media.image import Image
from ember.api.model import Model, Run, load
from ember.plan.ops import ModelInfo
from ember.plan.sites import Site
from ember.api.context import Batch, Context
from ember.api.scoring import Score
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
    "Image",
    "Manifest",
    "Model",
    "ModelInfo",
    "Outcome",
    "Run",
    "Sampler",
    "SamplerChain",
    "Score",
    "Site",
    "Stream",
    "Tokenizer",
    "Trace",
    "__version__",
    "load",
]
