"""The calls whose finished checkpoints ember 0.5.0 wrote into tests/pinned, in version 1.

Run this file with that release to add one. It never rewrites a file.
"""

from pathlib import Path

import ember
from ember import research

PINNED = Path(__file__).parents[1] / "pinned"
CLEAN = [[11, 52, 203, 7, 99], [31, 52, 18, 240, 99]]
CORRUPT = [[11, 64, 203, 7, 99], [31, 52, 170, 240, 99]]
CALLS = {
    "patch-heads": (research.patch_sweep, (CLEAN, CORRUPT), {}),
    "patch-positions": (research.patch_sweep, (CLEAN, CORRUPT, "mlp"), {"direction": "noise"}),
    "ablate-zero": (research.ablation_sweep, (CLEAN,), {"ablation": "zero", "positions": -1}),
    "ablate-mean": (research.ablation_sweep, (CLEAN,), {"ablation": "mean"}),
    "paths": (research.path_patch, (CLEAN, CORRUPT), {"to": "1:mlp_input"}),
}


def first_call(name, **options):
    job, arguments, settings = CALLS[name]
    model, metric = ember.load(PINNED / "llama.gguf"), research.logit_difference(3, 4)
    return job(model, *arguments, metric=metric, **settings, **options)


if __name__ == "__main__":
    assert ember.__version__ == "0.5.0"
    for name in CALLS:
        if not (path := PINNED / f"{name}-1.checkpoint").exists():
            first_call(name, checkpoint=path)
