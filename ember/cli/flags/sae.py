"""`--sae`, which splices a sparse autoencoder into the model of any command."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ember.errors import EmberError, one_of

if TYPE_CHECKING:
    from ember.formats.sae.sae import SAE, Transcoders


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError("expected true or false")
    return text.lower() == "true"


_OPTIONS: dict[str, Callable[[str], object]] = {
    "site": str.lower,
    "output_site": str.lower,
    "center": _truth,
    "fold_value_biases": _truth,
    "scaling_factor": float,
}


def add_to(flags: argparse._ActionsContainer) -> None:
    about = (
        "splice in a sparse autoencoder or a set of transcoders, from a folder, "
        "owner/repo:folder or SAELens's release:id, to have the site L:features. Options such as "
        "center=true may follow: " + ", ".join(_OPTIONS)
    )
    names = "SOURCE", "OPTION"
    flags.add_argument("--sae", nargs="+", action="append", metavar=names, help=about)


def _options(words: list[str]) -> dict[str, Any]:
    options = {}
    for word in words:
        key, _, value = word.partition("=")
        one_of("an option of --sae", key := key.lower().replace("-", "_"), tuple(_OPTIONS))
        if key in options:
            raise EmberError(f"--sae has {key}= more than once")
        try:
            options[key] = _OPTIONS[key](value)
        except ValueError as error:
            raise EmberError(f"--sae {word}: {error}") from error
    return options


def load_saes(args: argparse.Namespace) -> "list[SAE | Transcoders]":
    if not args.sae:
        return []
    from ember.formats.sae.sae import SAE

    return [SAE.load(source, **_options(words)) for source, *words in args.sae]
