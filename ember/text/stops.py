"""Ends a text at a stop string, holding back whatever may turn out to begin one."""

from collections.abc import Collection, Iterable
from typing import Literal, cast

from ember.errors import EmberError, is_many

StopReason = Literal["end_of_generation", "stop_string", "max_tokens", "context_full"]


class StopStrings:
    """Stop strings act on a reply's answer. One that holds any of `marks` acts on all its text."""

    def __init__(self, stops: str | Iterable[str], marks: Collection[str] = ()) -> None:
        self.stops = list(stops) if is_many(stops) else [cast(str, stops)]
        for stop in self.stops:
            if not isinstance(stop, str) or not stop:
                raise EmberError(f"a stop string must be text and not empty, not {stop!r}")
        self._anywhere = {stop for stop in self.stops if any(mark in stop for mark in marks)}
        self._held, self._n_shown = "", 0
        self.found = False

    def feed(self, text: str, final: bool = False, answer: slice | None = slice(0, None)) -> str:
        """Return the text that is now safe to show. With `final`, nothing is held back.

        `answer` is its place in all the text so far, or None if it has not begun.
        """
        if self.found:
            return ""
        text = self._held + text
        of_answer = len(text) if answer is None else max(answer.start - self._n_shown, 0)
        firsts = {stop: 0 if stop in self._anywhere else of_answer for stop in self.stops}
        if starts := [at for stop, first in firsts.items() if (at := text.find(stop, first)) >= 0]:
            self.found = True
            return text[: min(starts)]
        possible = (
            at
            for stop, first in firsts.items()
            for at in range(first, len(text))
            if stop.startswith(text[at:])
        )
        safe = len(text) if final else min(possible, default=len(text))
        self._held, self._n_shown = text[safe:], self._n_shown + safe
        return text[:safe]
