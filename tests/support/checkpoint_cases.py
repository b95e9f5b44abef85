"""The calls whose checkpoints are pinned. Each has two items, of which the file has the first."""

from pathlib import Path

from result_cases import CLEAN, CORRUPT, METRIC

import ember
from ember import research

PINNED = Path(__file__).parents[1] / "pinned"


def pinned_call(job, **options):
    model = ember.load(PINNED / "llama.gguf")
    if job == "survey_features":
        model = model.splice(research.SAE.load(PINNED / "sae-topk"))
        return research.survey_features(model, CLEAN, features=[0, 1, 2], **options)
    return getattr(research, job)(model, CLEAN, CORRUPT, metric=METRIC, **options)
