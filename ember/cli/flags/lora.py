"""`--lora` and `--lora-scaled`, which add adapters to the model of any command."""

import argparse
from typing import Any

import ember
from ember.errors import EmberError, finite_number


class _AddAdapter(argparse.Action):
    """Both flags fill `args.lora` with [source, strength] pairs, in the order given."""

    def __call__(
        self, _: object, args: argparse.Namespace, words: Any, flag: object = None
    ) -> None:
        source, *given = words
        try:
            strength = finite_number("STRENGTH", float(given[0]) if given else 1.0)
        except (ValueError, EmberError) as error:
            raise argparse.ArgumentError(self, str(error)) from error
        args.lora = [*(args.lora or []), [source, strength]]


def add_to(flags: argparse._ActionsContainer, model: str = "the model") -> None:
    about = f"add a LoRA adapter to {model}: a GGUF file or a PEFT folder, local or on the hub"
    flags.add_argument("--lora", nargs=1, action=_AddAdapter, metavar="SOURCE", help=about)
    about = "the same, with its effect multiplied; both may be repeated"
    names = "SOURCE", "STRENGTH"
    flags.add_argument(
        "--lora-scaled", nargs=2, action=_AddAdapter, dest="lora", metavar=names, help=about
    )
    about = "allow adapters that name another base model"
    flags.add_argument("--lora-any-base", action="store_true", help=about)


def with_adapters(model: ember.Model, args: argparse.Namespace) -> ember.Model:
    pairs = args.lora or []  # A config file may have put anything here.
    if not isinstance(pairs, list) or any(type(p) is not list or len(p) != 2 for p in pairs):
        raise EmberError(f'lora must be a list such as [["folder", 1.0]], not {pairs!r:.200}')
    for source, strength in pairs:
        model = model.with_adapter(source, strength, any_base=args.lora_any_base)
    return model
