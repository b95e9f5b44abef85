"""Records the checkpoints of version 2 that are missing here. It never rewrites one."""

import sys
from contextlib import suppress
from pathlib import Path

from ember.research.runner import runner

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "support"))
from checkpoint_cases import pinned_call  # noqa: E402


def only_the_first(*arguments, computed=runner._computed):
    if path.read_text().count("\n") > 1:
        raise KeyboardInterrupt
    return computed(*arguments)


runner._computed = only_the_first
for job in ("find_circuit", "survey_features", "patch_sweep"):
    if not (path := HERE / f"{job}-2.checkpoint").exists():
        with suppress(KeyboardInterrupt):
            pinned_call(job, checkpoint=path, memory=1)
