"""Rewrites circuits_gpt2.npz: EAP-IG on real GPT-2, by TransformerLens's hooks, without ember.

In an environment with transformer-lens:

    python tests/frozen/regenerate_circuits_gpt2.py
"""

import sys
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import research_jobs as jobs
from lens_circuits import EdgeHooks

N_KEPT = 300  # of the largest edges, and as many others


def receiver(hook, head):
    layer, kind = hook.split(".")[1], hook.rpartition("hook_")[2]
    others = {"mlp_in": f"m{layer}", "resid_post": "logits"}
    return others.get(kind, f"a{layer}.h{head}<{kind[0]}>")


if __name__ == "__main__":
    hooks = EdgeHooks(jobs.GPT2, **jobs.pairs(8, AutoTokenizer.from_pretrained(jobs.GPT2).encode))
    by_hook, nodes = hooks.scores(jobs.STEPS), [*(f"a{{0}}.h{i}" for i in range(12)), "m{0}"]
    senders = ["input", *(node.format(layer) for layer in range(12) for node in nodes)]
    scores = {
        f"{senders[sender]}->{receiver(hook, head)}": score
        for hook, matrix in by_hook.items()
        for (sender, head), score in np.ndenumerate(matrix.detach().numpy())
    }
    ranked = sorted(scores, key=lambda edge: -abs(scores[edge]))
    kept = ranked[:N_KEPT] + ranked[N_KEPT :: len(ranked) // N_KEPT]
    np.savez_compressed(
        Path(__file__).with_name("circuits_gpt2.npz"),
        edges=np.array(kept, "S"),
        scores=np.array([scores[edge] for edge in kept], np.float32),
        sizes=jobs.SIZES,
        faithfulness=[hooks.faithfulness(by_hook, size) for size in jobs.SIZES],
    )
