"""Model definitions: one file for each family, and the table that names them. Internal."""

from collections.abc import Callable

from ember.errors import EmberError
from ember.formats.gguf_reader import GGUFFile
from ember.models import gpt2, llama
from ember.models.config import Config
from ember.plan.builder import Builder
from ember.plan.ops import Plan, Value

FAMILIES: dict[str, Callable[[Builder, Config], Value]] = {
    "gpt2": gpt2.define,
    "llama": llama.define,
}


def build_plan(file: GGUFFile) -> Plan:
    """Run the definition of the family that the file names."""
    architecture = file.metadata.text("general.architecture")
    if architecture not in FAMILIES:
        raise EmberError(
            f"{file.path} has the unsupported architecture {architecture!r} "
            f"(ember runs {', '.join(FAMILIES)})"
        )
    config = Config(file, architecture)
    builder = Builder(file, config.info)
    return builder.finish(FAMILIES[architecture](builder, config))
