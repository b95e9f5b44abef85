"""`ember info`: this build, this CPU and, if one is named, a model."""

from collections import Counter

import ember
from ember import _cpu
from ember.cli.arguments import Parser
from ember.cli.model_flags import MODEL_HELP
from ember.formats.sources import cache_folder
from ember.levels import choose_level
from ember.models import FAMILIES
from ember.runtime import cpu
from ember.version import ARITHMETIC_VERSION


def main(argv: list[str]) -> None:
    parser = Parser("ember info", "Describe this build and CPU, and a model if one is named.")
    parser.add_argument("source", nargs="?", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("-m", "--model", help="the same, as a flag")
    args = parser.parse_args(argv)
    facts: dict[str, object] = {
        "ember": ember.__version__,
        "arithmetic version": ARITHMETIC_VERSION,
        "CPU level": choose_level(),
        "available levels": ", ".join(_cpu.supported_levels()),
        "OpenMP": "yes" if _cpu.OPENMP else "no: ember starts threads of its own",
        "threads": cpu.choose_threads(None),
        "families": ", ".join(FAMILIES),
        "model cache": cache_folder(),
    }
    if source := args.model or args.source:
        facts |= _describe(ember.load(source))
    for label, value in facts.items():
        print(f"{label + ':':20}{value}")


def _describe(model: ember.Model) -> dict[str, object]:
    info, tensors = model.info, model._parts.file.tensors.values()
    types = Counter(tensor.type.name for tensor in tensors)
    return {
        "file": model.path,
        "name": info.name,
        "architecture": info.architecture,
        "layers": info.n_layers,
        "hidden size": info.hidden_size,
        "heads": info.n_heads,
        "vocabulary": info.vocab_size,
        "context": info.context_length,
        "tensors": ", ".join(f"{count} {name}" for name, count in types.most_common()),
        "weights": f"{sum(tensor.data.size for tensor in tensors) / 1e6:.1f} MB",
    }
