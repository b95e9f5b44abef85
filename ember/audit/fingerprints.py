"""Short summaries of an array of float32 values."""

import numpy as np
from numpy.typing import NDArray

from ember._summary import summarize


def summary(values: NDArray[np.float32]) -> dict[str, float]:
    """ember 0.1's three figures, by its names. The fingerprint reads only every 64th value."""
    figures = summarize(np.ascontiguousarray(values, np.float32))
    return dict(zip(("l2_norm", "abs_max", "fingerprint"), figures, strict=True))
