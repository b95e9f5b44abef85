"""The progress bar of long jobs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_UNASKED_AFTER = 2.0  # Seconds. A job that ends sooner shows nothing unless it is asked to.


@contextmanager
def progress_bar(
    shown: bool | None, what: str, total: int, unit: str, done: int = 0
) -> Iterator[Callable[[int], object]]:
    """Yields the function that advances a bar on stderr.

    With None, the bar is shown only in a terminal or a notebook. Anywhere else a bar is written
    seldom, so that a log stays short.
    """
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_watched = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched if shown is None else shown):
        yield lambda steps: None
        return
    from tqdm import tqdm

    interval, delay = 0.2 if is_watched else 10, 0 if shown else _UNASKED_AFTER
    with tqdm(None, what, total, initial=done, unit=unit, mininterval=interval, delay=delay) as bar:
        yield bar.update
