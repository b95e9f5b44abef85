"""Ends a text at a stop string, holding back whatever may turn out to begin one."""

from collections.abc import Iterable
from typing import cast

from ember.errors import EmberError, is_many


class StopStrings:
    def __init__(self, stops: str | Iterable[str]) -> None:
        self.stops = list(stops) if is_many(stops) else [cast(str, stops)]
        for stop in self.stops:
            if not isinstance(stop, str) or not stop:
                raise EmberError(f"a stop string must be text and not empty, not {stop!r}")
        self._held = ""
        self.found = False

    def feed(self, text: str, final: bool = False) -> str:
        """Return the text that is now safe to show. With `final`, nothing is held back."""
        if self.found:
            return ""
        text = self._held + text
        if starts := [at for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(starts)]
        safe = len(text) if final else self._possible_start(text)
        self._held = text[safe:]
        return text[:safe]

    def _possible_start(self, text: str) -> int:
        for at in range(len(text)):
            if any(stop.startswith(text[at:]) for stop in self.stops):
                return at
        return len(text)
