"""The prompts and kinds of result that the tests of tables, figures and pages share."""

import tiny

from ember.research import logit_difference

AWKWARD = ["<img src=x>", '"></script><script>alert(1)//', r"$\bad{$", "=1+1", "{{7*7}}", "12"]
AWKWARD_IDS = list(range(tiny.VOCAB_SIZE - len(AWKWARD), tiny.VOCAB_SIZE))
PROMPT = [70, *AWKWARD_IDS]
CLEAN = [PROMPT, [71, *reversed(AWKWARD_IDS)]]
CORRUPTED = 2
CORRUPT = [[*ids[:CORRUPTED], 80, *ids[CORRUPTED + 1 :]] for ids in CLEAN]
METRIC = logit_difference(90, 91)

KINDS = """
    sweep heads residual estimates ablation paths attribution head_scores circuit survey vector
    strengths lens patterns saliency own run completion score gradients runs scores comparison
    two_models
""".split()  # noqa: SIM905
