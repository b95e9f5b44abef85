"""Which recurrent states a session holds, for each sequence and position."""

from typing import Generic, NamedTuple, TypeVar

States = TypeVar("States")

_LEAST_GAP = 256  # Checkpoints need be no closer than the rows of one pass.


class _Snapshot(NamedTuple, Generic[States]):
    position: int
    states: States
    #: Whether its pass had several rows. The last such ends the prompt, where users often rewind
    #: to.
    after_many: bool


class Snapshots(Generic[States]):
    """A snapshot is all the recurrent states of a sequence after so many positions.

    It never changes, so forks share it. A pass reads one and makes another, which counts only once
    the pass has ended. So a pass can start only at a snapshot or at 0: see runtime/sequences.py.
    """

    def __init__(self, n_bytes: int) -> None:
        #: The size of one snapshot.
        self.n_bytes = n_bytes
        #: Checkpoints are earlier snapshots, kept so that rewinding is cheap. Without them, a
        #: sequence keeps only the snapshots at the start and the end of its latest pass.
        self.keeps_checkpoints = False
        self._held: dict[int, tuple[_Snapshot[States], ...]] = {}

    def most_bytes(self, n_positions: int) -> int:
        """The most memory that one sequence's snapshots can take. See `_checkpoints`."""
        n_checkpoints = 2 * (n_positions // _LEAST_GAP).bit_length() + 1
        return self.n_bytes * (2 + (n_checkpoints if self.keeps_checkpoints else 0))

    def _until(self, sequence: int, position: int) -> tuple[_Snapshot[States], ...]:
        return tuple(each for each in self._held.get(sequence, ()) if each.position <= position)

    def latest(self, sequence: int, position: int) -> int:
        """The last place, up to `position`, where a pass can start."""
        return max((each.position for each in self._until(sequence, position)), default=0)

    def at(self, sequence: int, position: int) -> States:
        [states] = (each.states for each in self._held[sequence] if each.position == position)
        return states

    def start(self, sequence: int, position: int) -> States | None:
        """The states for a pass that starts here, or None for zeros. Later ones are dropped."""
        held = self._until(sequence, position)
        self._held[sequence] = _checkpoints(held) if self.keeps_checkpoints else held[-1:]
        return self.at(sequence, position) if position else None

    def add(self, sequence: int, start: int, end: int, states: States) -> None:
        """Keep the states that a pass from `start` to `end` has made."""
        made = _Snapshot(end, states, end - start > 1)
        self._held[sequence] = (*self._until(sequence, start), made)

    def truncate(self, sequence: int, length: int) -> None:
        if length:
            self._held[sequence] = self._until(sequence, length)
        else:
            self._held.pop(sequence, None)

    def fork(self, source: int, target: int) -> None:
        self._held[target] = self._held.get(source, ())


def _checkpoints(held: tuple[_Snapshot[States], ...]) -> tuple[_Snapshot[States], ...]:
    """The snapshots to keep: the last, the prompt's end, and ever fewer towards the start.

    No gap may be longer than its distance from the end. So rewinding by n positions reads about n
    again at most, or one pass's rows. Over any two gaps the distance doubles, which bounds their
    number.
    """
    prompt_end = max((each.position for each in held if each.after_many), default=0)
    kept = list(held[-1:])
    for i in reversed(range(len(held) - 1)):
        gap = kept[-1].position - (held[i - 1].position if i else 0)
        distance = kept[0].position - kept[-1].position
        if gap > max(_LEAST_GAP, distance) or held[i].position == prompt_end:
            kept.append(held[i])
    return tuple(reversed(kept))
