"""Whether the gaps between clean and corrupt prompts can serve as the unit of an effect."""

import numpy as np

from ember.plan.values import Doubles

# Pairs that go against the others may cancel less than this share of the others' gaps. At the
# limit, a ratio of means is three times what it would be over the gaps' sizes.
_MOST_CANCELLED = 0.5
_MOST_NAMED = 10


def _named(gaps: Doubles, chosen: Doubles) -> str:
    numbers = np.flatnonzero(chosen)
    names = ", ".join(f"pair {number} ({gaps[number]:+.3g})" for number in numbers[:_MOST_NAMED])
    n_more = len(numbers) - _MOST_NAMED
    return f"{names} and {n_more} more" if n_more > 0 else names


def cancellation(metric: str, clean: Doubles, corrupt: Doubles) -> str | None:
    """Why a share of the mean gap would mislead, or None if it would not."""
    gaps = clean - corrupt
    rising, falling = np.maximum(gaps, 0), np.maximum(-gaps, 0)
    smaller, larger = sorted([rising.sum(), falling.sum()])
    if not (smaller > 0 and smaller >= _MOST_CANCELLED * larger):
        return None
    return (
        f"the pairs' gaps cancel, so a share of their mean is meaningless: the clean {metric} is "
        f"below the corrupt one in {_named(gaps, falling)}, but above it in "
        f"{_named(gaps, rising)}. Give each pair its own answers, or leave out one of these groups"
    )
