"""Lists of kernel launches, written once and completed for each pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ember.backends.opencl.device import DeviceKernel


class Late(NamedTuple):
    """A number that is known only for a pass. It is `function(the pass's shape, *arguments)`."""

    function: Callable[..., int]
    arguments: tuple[Any, ...] = ()


Number = int | Late


class Launch(NamedTuple):
    kernel: DeviceKernel
    groups: tuple[Number, Number, Number]
    buffers: Sequence[Number]  # handles
    numbers: Sequence[Number]  # the fields of the kernel's struct, in order

    def words(self) -> list[Number]:
        """The launch in the form that _launch.pyx reads."""
        counts = len(self.buffers), len(self.numbers)
        return [*self.kernel, *self.groups, *counts, *self.buffers, *self.numbers]


class LaunchList:
    """The launches of a lowered plan. Wave i has the words from starts[i] to starts[i + 1]."""

    def __init__(self, waves: Iterable[Iterable[Launch]]) -> None:
        words: list[Number] = []
        self.starts = [0]
        for launches in waves:
            words += (word for launch in launches for word in launch.words())
            self.starts.append(len(words))
        late = {at: word for at, word in enumerate(words) if isinstance(word, Late)}
        numbers = {word: i for i, word in enumerate(dict.fromkeys(late.values()))}
        self._fixed = np.array([0 if isinstance(w, Late) else w for w in words], np.int64)
        self._late = list(numbers)
        self._places = np.array(list(late), np.intp)
        self._which = np.array([numbers[word] for word in late.values()], np.intp)

    def words(self, shape: object) -> NDArray[np.int64]:
        late = np.array([function(shape, *given) for function, given in self._late], np.int64)
        words = self._fixed.copy()
        words[self._places] = late[self._which]
        return words


def at_once(launches: Iterable[Launch]) -> NDArray[np.int64]:
    """The words of launches that have no `Late` numbers, ready to run."""
    return np.array([word for launch in launches for word in launch.words()], np.int64)


def float_bits(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))
