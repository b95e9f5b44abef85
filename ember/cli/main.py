"""Chooses the subcommand, and turns errors into one line and an exit code."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pkgutil import resolve_name

from ember.cli.arguments import SUBCOMMANDS, naming_flags, note
from ember.errors import EmberError


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 success, 1 failure, 2 bad usage, 130 Ctrl-C, 141 a closed pipe."""
    if argv is None:  # The process is ember's. Tracing a vocabulary's objects takes 0.2 s.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = "generate:main"
    if arguments and arguments[0] in SUBCOMMANDS:
        command, _ = SUBCOMMANDS[arguments.pop(0)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            resolve_name(f"ember.cli.{command}")(arguments)
        print(end="", flush=True)
    except EmberError as error:
        print("ember: error:", *naming_flags(str(error)).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except OSError as error:
        # Otherwise Python's own last flush fails again, noisily.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        if isinstance(error, BrokenPipeError):
            return 141
        print(f"ember: error: {error}", file=sys.stderr)
        return 1
    return 0
