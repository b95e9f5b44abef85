"""Describe this build, CPU and GPUs, and any model."""

from collections import Counter

import ember
from ember import _cpu
from ember.api.access import parts_of
from ember.backends.capacity import cpu_name
from ember.backends.cpu import kernels as cpu
from ember.cli.arguments import Parser
from ember.cli.flags import models
from ember.errors import EmberError
from ember.extras import require
from ember.formats.hub import cache_folder
from ember.levels import choose_level
from ember.models import FAMILIES
from ember.version import ARITHMETIC_VERSION


def main(argv: list[str]) -> None:
    parser = Parser("ember info", __doc__)
    parser.add_argument("source", nargs="?", metavar="MODEL", help=models.MODEL_HELP)
    parser.add_argument("-m", "--model", help="the same, as a flag")
    models.add_type(parser)
    models.add_precision(parser)
    models.add_hardware(parser, threads=False)
    args = parser.parse_args(argv)
    if args.model and args.source:
        parser.error("name one model: as MODEL or with --model")
    source = args.model or args.source
    if not source and {args.gpu_layers, args.device, args.precision, args.type} != {None}:
        parser.error("--type, --gpu-layers, --device and --precision need a MODEL")
    facts: dict[str, object] = {
        "ember": ember.__version__,
        "arithmetic version": ARITHMETIC_VERSION,
        "CPU": cpu_name(),
        "CPU level": choose_level(),
        "available levels": ", ".join(_cpu.supported_levels()),
        "OpenMP": "yes" if _cpu.OPENMP else "no: ember starts threads of its own",
        "threads": cpu.choose_threads(None),
        "families": ", ".join(FAMILIES),
        "model cache": cache_folder(),
        **_devices(),
    }
    if source:
        facts |= _describe(models.open_model(source, args))
    for label, value in facts.items():
        print(f"{label + ':':20}{value}")


def _devices() -> dict[str, str]:
    try:
        require("pyopencl", "gpu", "a GPU")
        from ember.backends.opencl.driver import all_devices, summary

        found = {f"OpenCL device {i}": summary(each) for i, each in enumerate(all_devices())}
    except EmberError as error:
        return {"OpenCL devices": f"unknown: {error}"}
    return found or {"OpenCL devices": "none: no driver with a device is installed"}


def _describe(model: ember.Model) -> dict[str, object]:
    info, tensors = model.info, parts_of(model).file.tensors.values()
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
        **parts_of(model).backend.describe_placement(),
    }
