import numpy as np
from numpy.typing import NDArray

def launch_all(set_argument: int, enqueue: int, queue: int, words: NDArray[np.int64]) -> int: ...
