"""Model definitions: one file for each family, and the table that names them. Internal."""

from collections.abc import Callable
from dataclasses import replace

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.formats.ollama import in_standard_form
from ember.models import (
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    gptneox,
    llama,
    mistral3,
    olmo2,
    olmoe,
    phi3,
    qwen2,
    qwen3,
    qwen3moe,
    qwen35,
    qwen35moe,
    smollm3,
)
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.plan import Plan
from ember.plan.values import Value

FAMILIES: dict[str, Callable[[Builder, Config], Value]] = {
    "gpt2": gpt2.define,
    "gptneox": gptneox.define,
    "llama": llama.define,
    "mistral3": mistral3.define,
    "smollm3": smollm3.define,
    "olmo2": olmo2.define,
    "phi3": phi3.define,
    "qwen2": qwen2.define,
    "qwen3": qwen3.define,
    "qwen3moe": qwen3moe.define,
    "olmoe": olmoe.define,
    "gpt-oss": gpt_oss.define,
    "qwen35": qwen35.define,
    "qwen35moe": qwen35moe.define,
    "gemma2": gemma2.define,
    "gemma3": gemma3.define,
    "gemma4": gemma4.define,
}


def check_model_header(file: GGUFFile) -> None:
    """Refuse a family or a tensor type that ember does not run."""
    architecture = file.metadata.text("general.architecture")
    if file.metadata.get("general.type") == "adapter":
        raise EmberError(f"{file.path} is an adapter: give it to with_adapter, or with --lora")
    if architecture == "clip":
        raise EmberError(
            f"{file.path} is a projector: give it as mmproj, beside its language model"
        )
    if architecture not in FAMILIES:
        raise EmberError(
            f"{file.path} has the unsupported architecture {architecture!r} "
            f"(ember runs {', '.join(FAMILIES)})"
        )
    in_standard_form(file).require_known_types()


def build_plan(file: GGUFFile, long_rope: bool = False) -> Plan:
    """Run the definition of the family that the file names."""
    check_model_header(file)
    file, architecture = in_standard_form(file), file.metadata.text("general.architecture")
    config = Config(file, architecture, long_rope)
    builder = Builder(file, config.info)
    for stage in ("router", "expert_weights"):  # The reason is given only if no layer has the site.
        builder.no_site(stage, "this model is not a mixture of experts")
    plan = builder.finish(FAMILIES[architecture](builder, config))
    config.warn_of_unread_keys()
    return replace(plan, long_rope=long_rope)
