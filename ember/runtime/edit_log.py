"""What edits wrote in each sequence, so that its rows can be read again without their experiment.

Embedding rows, such as an image's, are edits too.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ember.backends.capacity import claim_memory
from ember.backends.schedule import Extent, Look
from ember.plan.sites import Site
from ember.plan.values import Floats
from ember.runtime.driver import Listener
from ember.runtime.passes import PassRows

#: One position's row of each site that was changed. Scores and patterns end at that key.
EditedRows = dict[Site, Floats]


class EditLog(Listener):
    """`of[sequence][position]` holds the rows that edits wrote there.

    Like a cache, it is written by position, so a pass that fails leaves nothing to undo.
    """

    def __init__(self) -> None:
        self.of: dict[int, list[EditedRows]] = {}

    def reserve(self, sequence: int, start: int, end: int) -> None:
        """Empty these positions before they are run. Forks share the entries of earlier ones."""
        self.of.setdefault(sequence, [])[start:] = [{} for _ in range(start, end)]

    def truncate(self, sequence: int, length: int) -> None:
        if length:
            del self.of[sequence][length:]
        else:
            self.of.pop(sequence, None)

    def after_edit(self, rows: PassRows, look: Look, before: Floats, after: Floats) -> None:
        if look.extent is not Extent.ALL:  # No later row reads a site after the last layer.
            return
        changed = changed_rows(before, after)
        claim_memory(after[0].nbytes * int(changed.sum()), "the edits that a replay would need")
        for branch, own in rows.by_branch(len(after)):
            for i in np.flatnonzero(changed[own]).tolist():
                position, row = branch.start + i, after[own][i]
                kept = (row[:, : position + 1] if look.shown.by_key else row).copy()
                for span in branch.spans:
                    self.of[span.sequence][position][look.site] = kept


def changed_rows(old: Floats, new: Floats) -> NDArray[np.bool_]:
    """Whether each row has other bits."""
    differs = old.view(np.uint32) != new.view(np.uint32)
    return np.asarray(np.logical_or.reduce(differs.reshape(len(old), -1), axis=1))


class Reapplying(Listener):
    """Writes one sequence's logged rows again, while its tokens are read a second time."""

    def __init__(self, log: Sequence[Mapping[Site, Floats]], positions: range) -> None:
        self._log = log
        self.stops = frozenset(site for position in positions for site in log[position])

    def on_stop(self, rows: PassRows, look: Look, values: Floats) -> bool:
        for row, position in zip(values, rows.rows.positions.tolist(), strict=True):
            if (logged := self._log[position].get(look.site)) is not None:
                row[..., : logged.shape[-1]] = logged
        return True
