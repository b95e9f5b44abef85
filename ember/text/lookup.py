"""Guesses how a text goes on, from where its last few tokens stood before."""

from collections.abc import Sequence

_KEY = 3  # tokens that must match before anything is guessed
_FURTHEST_BACK = 32
# (tokens matched, tokens guessed). With the one known token, a guess fills the matmul's tiles.
_GUESSES = (16, 11), (10, 7), (_KEY, 3)


class Lookup:
    """An index of one history. Between guesses, that history may only grow."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}  # Where the token after each key last stood.
        self._n_indexed = _KEY
        self._distance = 0  # How far back the text lies that the last guess was copied from.

    def guess(self, history: Sequence[int], limit: int) -> list[int]:
        """Up to `limit` tokens, copied from after the earlier text that best matches the end.

        A wrong guess wastes a row, so the longer the match so far, the longer the guess.
        """
        end = len(history)
        for at in range(self._n_indexed, end):
            self._after[tuple(history[at - _KEY : at])] = at
        self._n_indexed = max(self._n_indexed, end)
        latest = end - self._after.get(tuple(history[-_KEY:]), end)
        matched, self._distance = max((_matched(history, d), d) for d in (latest, self._distance))
        count = next((count for least, count in _GUESSES if matched >= least), 0)
        return [
            int(history[end - self._distance + i % self._distance])
            for i in range(min(count, limit))
        ]


def _matched(history: Sequence[int], distance: int) -> int:
    """How many of the last tokens equal those `distance` before them."""
    reach = min(len(history) - distance, _FURTHEST_BACK) if distance else 0
    return next((i for i in range(reach) if history[-1 - i] != history[-1 - i - distance]), reach)
