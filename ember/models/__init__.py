"""Model definitions: one file for each family, and the table that names them. Internal."""

from dataclasses import replace
from importlib import import_module

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.ollama import in_standard_form
from ember.models.config import Config, refuse_unimplemented
from ember.models.unread_keys import refuse_unread_keys
from ember.plan.builder import Builder
from ember.plan.plan import Plan

#: Each has a module of its name, with "_" for "-", which is imported when a file needs it.
FAMILIES = (
    "gpt2",
    "gptneox",
    "llama",
    "mistral3",
    "smollm3",
    "olmo2",
    "phi3",
    "lfm2",
    "lfm2moe",
    "lfm3",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "olmoe",
    "gpt-oss",
    "qwen35",
    "qwen35moe",
    "qwen4exp",
    "gemma2",
    "gemma3",
    "gemma4",
    "inkling2_loop",
)


def check_model_header(file: GGUFFile) -> None:
    """Refuse a family, a feature or a tensor type that ember does not run."""
    if file.metadata.get("general.type") == "adapter":
        raise EmberError(f"{file.path} is an adapter: give it to with_adapter, or with --lora")
    file = in_standard_form(file)
    architecture = file.metadata.text("general.architecture")
    if architecture == "clip":
        raise EmberError(
            f"{file.path} is a projector: give it as mmproj, beside its language model"
        )
    if architecture not in FAMILIES:
        raise EmberError(
            f"{file.path} has the unsupported architecture {architecture!r} "
            f"(ember runs {', '.join(FAMILIES)})"
        )
    file.require_known_types()
    refuse_unimplemented(file, file.metadata.under(architecture), architecture)


def build_plan(file: GGUFFile, long_rope: bool = False) -> Plan:
    """Run the definition of the family that the file names."""
    check_model_header(file)
    file = in_standard_form(file)
    architecture = file.metadata.text("general.architecture")
    config = Config(file, architecture, long_rope)
    builder = Builder(file, config.info)
    for stage in ("router", "expert_weights"):  # The reason is given only if no layer has the site.
        builder.no_site(stage, "this model is not a mixture of experts")
    family = import_module(f"ember.models.{architecture.replace('-', '_')}")
    plan = builder.finish(family.define(builder, config))
    refuse_unread_keys(config.keys, architecture)
    return replace(plan, long_rope=long_rope, corrected_keys=config.corrected_keys)
