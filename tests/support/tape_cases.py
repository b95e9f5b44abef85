"""What tests and frozen/regenerate_tape.py must agree on. Imports no ember or torch."""

from functools import cache

import numpy as np
from gradient_cases import seeded

HOLDS = ("norms", "patterns", "mlps")
#: The rule and the holds. `relp` holds the norms itself.
SETTINGS = {
    "free": ("exact", ()),
    **{hold: ("exact", (hold,)) for hold in HOLDS},
    "held": ("exact", HOLDS),
    "relp": ("relp", ()),
    "relp_held": ("relp", HOLDS),
}
REAL = "real_gpt2", "real_smollm2"
INNER_STAGES = "heads", "pattern", "neurons", "expert_weights"
N_SUMS = 5


def settings(name):
    """A recurrent model cannot hold its patterns."""
    if name == "inkling":  # Its many layers take long, and so it has each hold only once.
        return {setting: SETTINGS[setting] for setting in ("free", "held")}
    if not name.startswith(("qwen35", "qwen4")):
        return SETTINGS
    return {
        setting: (rule, tuple(hold for hold in holds if hold != "patterns"))
        for setting, (rule, holds) in SETTINGS.items()
        if setting != "patterns"
    }


@cache
def _noise(name, shape):
    return seeded(name, *shape)


def noise(name, shape):
    """Models share the arrays, since drawing them takes longer than the passes do."""
    return _noise(name, tuple(shape))


def questions(name, shapes):
    """For each question, its seeds and the sites whose gradients it asks for.

    `shapes` has the shape of every site. Each seed has a first axis of seeds. The sites of a
    question decide which ops are fused or skipped, so the three take different ways.
    """
    sites = sorted(shapes)
    last = max(int(site.split(":")[0]) for site in sites if ":" in site)
    n_rows, middle = shapes["after_logits"][0], (last + 1) // 2

    def draw(seeded_sites, count):
        return {site: noise(site, (count, *shapes[site])) for site in seeded_sites}

    # These seeds leave the later layers and the later rows without a gradient.
    is_early = np.arange(n_rows) < n_rows - 3
    inner = [site for stage in INNER_STAGES if (site := f"{middle}:{stage}") in shapes]
    inner_seeds = {
        site: (seed.T * is_early[:, None]).T
        for site, seed in draw([*inner, f"{middle - 1}:after_attention"], 2).items()
    }
    below = [site for site in sites if site.startswith("0:")]
    found = {
        "inner": (inner_seeds, [*below, f"{middle}:before_layer", f"{last}:after_layer"]),
        "stream": (draw([f"{last}:after_layer"], 1 if name in REAL else 3), ["0:before_layer"]),
    }
    if name not in REAL:
        found["every"] = draw(sites, 1), sites
    return found


@cache
def _signs():
    return 2.0 * np.random.RandomState(0).randint(0, 2, (N_SUMS, 400_000)) - 1


def project(gradients):
    """What frozen/ keeps of a site's gradients: sums of them all with random signs, and their RMS.

    The sums are scaled so that an error in them is about the RMS of the elements' errors.
    """
    flat = np.asarray(gradients, np.float64).reshape(-1)
    return np.append(_signs()[:, : flat.size] @ flat, np.linalg.norm(flat)) / np.sqrt(flat.size)
