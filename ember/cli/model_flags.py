"""The flags that name a model and say how to run it."""

import argparse
from functools import reduce
from typing import Any

import ember
from ember.backends.cpu.numa import MODES
from ember.backends.protocol import PRECISIONS
from ember.cli import lora_flags, sae_flags
from ember.cli.arguments import Parser, at_least, checked, note
from ember.convert.sources import TYPES
from ember.errors import EmberError
from ember.models import FAMILIES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_TYPE = "q8_0"
MODEL_HELP = (
    "a GGUF path, or on the hub owner/repo:file.gguf, owner/repo:Q4_K_M or a URL; or a checkpoint, "
    "as owner/repo or a folder, which is converted once; @revision may follow the repo"
)


def add_type(flags: argparse._ActionsContainer) -> None:
    about = "what a checkpoint is converted to (default: auto, the type that it was published in)"
    flags.add_argument("--type", type=str.lower, choices=TYPES, help=about)


def add_bos(flags: argparse._ActionsContainer) -> None:
    about = "whether every text and chat begins with the BOS token (default: as the file says)"
    flags.add_argument("--bos", action=argparse.BooleanOptionalAction, help=about)


def add_threads(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--threads", type=at_least(1), metavar="N", help="default: OMP_NUM_THREADS, or the cores"
    )


def add_numa(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--numa", choices=MODES, help="how to place threads on memory nodes")


def _gpu_layers(text: str) -> int | str:
    word = text.strip().lower()
    if word in ("all", "-1"):
        return -1
    if word != "auto" and not word.isdecimal():
        raise ValueError(f"expected a number of layers, all or auto, not {text!r}")
    return word if word == "auto" else int(word)


def _device(text: str) -> int | str:
    # Numbers such as 4090 are parts of names, and no machine has a hundred devices.
    return int(text) if text.isdecimal() and len(text) < 3 else text


def add_gpu(flags: argparse._ActionsContainer) -> None:
    """What `gpu_options` reads."""
    about = "run the last N layers on a GPU, with the same bits; or all, or auto for those that fit"
    flags.add_argument("-ngl", "--gpu-layers", type=checked(_gpu_layers), metavar="N", help=about)
    about = "part of a name that `ember info` lists, or its number there (default: a GPU)"
    flags.add_argument("--device", type=_device, metavar="NAME", help=about)


def gpu_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.device is not None and args.gpu_layers is None:
        raise EmberError("--device needs --gpu-layers: give a number, all or auto")
    return {"n_gpu_layers": args.gpu_layers, "device": args.device}


def add_model_group(
    parser: Parser, default: str = f"{DEFAULT_MODEL}:{_DEFAULT_TYPE.upper()}"
) -> argparse._ArgumentGroup:
    """What `load_model` reads."""
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", help=f"{MODEL_HELP} (default: {default})")
    add_type(group)
    about = "a tokenizer.json to use in place of the file's own"
    group.add_argument("--tokenizer", metavar="FILE", help=about)
    add_bos(group)
    add_precision(group)
    add_threads(group)
    add_numa(group)
    about = "copy quantized weights into memory, which can speed up short prompts"
    group.add_argument("--packed", action="store_true", help=about)
    about = "give a LongRoPE model, such as Phi-4-mini, its long factors and its whole context"
    group.add_argument("--long-rope", action="store_true", help=about)
    add_gpu(group)
    lora_flags.add_to(group)
    sae_flags.add_flag(group)
    return group


def add_precision(flags: argparse._ActionsContainer) -> None:
    about = "fast has 8-bit activations, which drown small effects (default: high)"
    flags.add_argument("--precision", type=str.lower, choices=PRECISIONS, help=about)


def load_model(args: argparse.Namespace, **options: Any) -> ember.Model:
    source, kind = args.model, args.type
    if source is None:
        source, kind = DEFAULT_MODEL, kind or _DEFAULT_TYPE
        note(f"no --model given, so using {source}:{kind.upper()}")
    options.update(precision=args.precision or "high", tokenizer=args.tokenizer, numa=args.numa)
    options.update(gpu_options(args), type=kind, packed=args.packed, long_rope=args.long_rope)
    options["bos"] = args.bos
    saes = sae_flags.load_saes(args)  # First, since a model may take minutes to download.
    model = lora_flags.with_adapters(ember.load(source, args.threads, **options), args)
    return reduce(ember.Model.splice, saes, model)


def add_arch(flags: argparse._ActionsContainer) -> None:
    about = f"fail unless the file is of this family: {', '.join(FAMILIES)}"
    flags.add_argument("--arch", type=str.lower, choices=FAMILIES, metavar="FAMILY", help=about)


def check_arch(arch: str | None, model: ember.Model) -> None:
    if arch not in (None, model.info.architecture):
        raise EmberError(f"--arch is {arch}, but {model.path} is {model.info.architecture}")
