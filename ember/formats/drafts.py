"""Removes unfinished files, also when a signal ends the process."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_drafts: set[Path] = set()
os.register_at_fork(after_in_child=_drafts.clear)  # The drafts remain the parent's.


def _remove(draft: Path) -> None:
    with suppress(OSError):
        draft.unlink()
    _drafts.discard(draft)


def _remove_all_and_end(number: int, _: object) -> None:
    for draft in list(_drafts):
        _remove(draft)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def temporary(draft: Path) -> Iterator[None]:
    """`draft` goes when the block ends, or when SIGTERM or SIGHUP ends the process inside it.

    By default those signals run no `finally`. A handler that the program has set is left alone.
    """
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, _remove_all_and_end)
                    undo.callback(signal.signal, number, signal.SIG_DFL)
        _drafts.add(draft)
        undo.callback(_remove, draft)
        yield
