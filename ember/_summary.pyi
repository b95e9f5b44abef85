import numpy as np
from numpy.typing import NDArray

def summarize(values: NDArray[np.float32] | memoryview) -> tuple[float, float, int]: ...
