"""Chooses the subcommand, and turns errors into one line and an exit code."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

from ember.cli import commands
from ember.cli.arguments import naming_flags, note
from ember.errors import EmberError


def _run(argv: list[str]) -> None:
    """Only the command that runs is imported."""
    if argv and not argv[0].startswith("-") and argv[0] in commands.names():
        commands.module_of(argv[0]).main(argv[1:])
    else:
        from ember.cli import generate

        generate.main(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 0 success, 1 failure, 2 bad usage, 130 Ctrl-C, 141 a closed pipe."""
    if argv is None:  # The process is ember's. Tracing a vocabulary's objects takes 0.2 s.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            _run(list(sys.argv[1:] if argv is None else argv))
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
