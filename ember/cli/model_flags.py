"""The flags that name a model and say how to run it."""

import argparse
from typing import Any

import ember
from ember.cli.arguments import Parser, at_least, note
from ember.errors import EmberError
from ember.models import FAMILIES
from ember.runtime.backend import PRECISIONS
from ember.runtime.numa import MODES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "a GGUF path, owner/repo:file.gguf, or a hub safetensors id, which is converted once"


def add_threads(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--threads", type=at_least(1), metavar="N", help="default: the physical cores available"
    )


def add_numa(flags: argparse._ActionsContainer) -> None:
    flags.add_argument("--numa", choices=MODES, help="how to place threads on memory nodes")


def add_model_group(parser: Parser, default: str = DEFAULT_MODEL) -> argparse._ArgumentGroup:
    """What `load_model` reads."""
    group = parser.add_argument_group("model")
    group.add_argument("-m", "--model", help=f"{MODEL_HELP} (default: {default})")
    about = "a tokenizer.json to use in place of the file's own"
    group.add_argument("--tokenizer", metavar="FILE", help=about)
    add_precision(group)
    add_threads(group)
    add_numa(group)
    about = "copy Q8_0 weights into memory, which speeds up short prompts"
    group.add_argument("--packed", action="store_true", help=about)
    return group


def add_precision(flags: argparse._ActionsContainer) -> None:
    about = "fast has 8-bit activations, which drown small effects (default: high)"
    flags.add_argument("--precision", type=str.lower, choices=PRECISIONS, help=about)


def load_model(args: argparse.Namespace, **options: Any) -> ember.Model:
    if args.model is None:
        note(f"no --model given, so using {DEFAULT_MODEL}")
    source = DEFAULT_MODEL if args.model is None else args.model
    options.update(precision=args.precision or "high", tokenizer=args.tokenizer, numa=args.numa)
    return ember.load(source, args.threads, packed=args.packed, **options)


def add_arch(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--arch", type=str.lower, choices=FAMILIES, help="fail unless the file is of this family"
    )


def check_arch(arch: str | None, model: ember.Model) -> None:
    if arch not in (None, model.info.architecture):
        raise EmberError(f"--arch is {arch}, but {model.path} is {model.info.architecture}")
