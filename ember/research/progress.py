"""The progress bar of long jobs."""

import sys
from typing import NoReturn

from tqdm import tqdm


def progress_bar(shown: bool, what: str, total: int, unit: str, done: int = 0) -> "tqdm[NoReturn]":
    """On stderr. Outside a terminal it writes seldom, so that a log stays short."""
    interval = 0.2 if sys.stderr is not None and sys.stderr.isatty() else 10
    return tqdm(
        desc=what, total=total, initial=done, unit=unit, disable=not shown, mininterval=interval
    )
