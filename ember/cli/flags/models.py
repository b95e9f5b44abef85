"""The flags that name a model and say how to run it."""

import argparse
from functools import reduce
from typing import Any

import ember
from ember.backends.cpu.numa import MODES
from ember.backends.protocol import PRECISIONS
from ember.cli.arguments import Parser, at_least, checked, note
from ember.cli.flags import lora, sae
from ember.convert.sources import TYPES
from ember.errors import EmberError
from ember.models import FAMILIES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_TYPE = "q8_0"
_LOADING = ("threads", "precision", "type", "bos", "tokenizer", "numa", "packed", "long_rope")
MODEL_HELP = (
    "a GGUF path, or on the hub owner/repo:file.gguf, owner/repo:Q4_K_M or a URL; or a checkpoint, "
    "as owner/repo or a folder, which is converted once; @revision may follow the repo; or a "
    "model that Ollama has pulled, such as qwen3:0.6b"
)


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


def add_type(flags: argparse._ActionsContainer) -> None:
    about = "what a checkpoint is converted to (default: auto, the type that it was published in)"
    flags.add_argument("--type", choices=TYPES, help=about)


def add_bos(flags: argparse._ActionsContainer) -> None:
    about = "whether every text and chat begins with the BOS token (default: as the file says)"
    flags.add_argument("--bos", action=argparse.BooleanOptionalAction, help=about)


def add_precision(flags: argparse._ActionsContainer) -> None:
    about = "fast has 8-bit activations, which drown small effects (default: high)"
    flags.add_argument("--precision", choices=PRECISIONS, help=about)


def add_hardware(
    flags: argparse._ActionsContainer, *, threads: bool = True, numa: bool = False
) -> None:
    """The flags that say where a model runs. None of them changes a result."""
    add = flags.add_argument
    if threads:
        about = "default: OMP_NUM_THREADS, or the cores"
        add("--threads", type=at_least(1), metavar="N", help=about)
    if numa:
        add("--numa", choices=MODES, help="how to place threads on memory nodes")
    about = "run the last N layers on a GPU, with the same bits; or all, or auto for those that fit"
    add("-ngl", "--gpu-layers", type=checked(_gpu_layers), metavar="N", help=about)
    about = "part of a name that `ember info` lists, or its number there (default: a GPU)"
    add("--device", type=_device, metavar="NAME", help=about)


def gpu_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.device is not None and args.gpu_layers is None:
        raise EmberError("--device needs --gpu-layers: give a number, all or auto")
    return {"n_gpu_layers": args.gpu_layers, "device": args.device}


def add_model_group(
    parser: Parser, default: str = f"{DEFAULT_MODEL}:{_DEFAULT_TYPE.upper()}"
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", help=f"{MODEL_HELP} (default: {default})")
    add_type(group)
    about = "a tokenizer.json to use in place of the file's own"
    group.add_argument("--tokenizer", metavar="FILE", help=about)
    add_bos(group)
    add_precision(group)
    add_hardware(group, numa=True)
    about = "copy quantized weights into memory, which can speed up short prompts"
    group.add_argument("--packed", action="store_true", help=about)
    about = "give a LongRoPE model, such as Phi-4-mini, its long factors and its whole context"
    group.add_argument("--long-rope", action="store_true", help=about)
    lora.add_to(group)
    sae.add_to(group)
    return group


def open_model(source: str, args: argparse.Namespace, **options: Any) -> ember.Model:
    """Calls `ember.load` with whichever of these flags the command has, and checks --arch."""
    given = {name: value for name in _LOADING if (value := vars(args).get(name)) is not None}
    model = ember.load(source, **given | gpu_options(args) | options)
    if (arch := vars(args).get("arch")) not in (None, model.info.architecture):
        raise EmberError(f"--arch is {arch}, but {model.path} is {model.info.architecture}")
    return model


def load_model(args: argparse.Namespace, **options: Any) -> ember.Model:
    """The model of `add_model_group`, with its adapters and SAEs."""
    source, kind = args.model, args.type
    if source is None:
        source, kind = DEFAULT_MODEL, kind or _DEFAULT_TYPE
        note(f"no --model given, so using {source}:{kind.upper()}")
    saes = sae.load_saes(args)  # SAEs come first, since a model may take minutes to download.
    model = lora.with_adapters(open_model(source, args, type=kind, **options), args)
    return reduce(ember.Model.splice, saes, model)


def add_arch(flags: argparse._ActionsContainer) -> None:
    about = f"fail unless the file is of this family: {', '.join(FAMILIES)}"
    flags.add_argument("--arch", choices=FAMILIES, metavar="FAMILY", help=about)
