"""What tests and frozen/regenerate_gradients.py must agree on. Imports no ember or torch."""

import zlib

import numpy as np
import tiny

RULES = ("exact", "relp")
# The families that also have the cases below. Both are 96 wide.
FULLER = ("gpt2", "llama")
ANSWER = [17, 250, 17, 3]
LONG_IDS = np.random.RandomState(1).randint(0, tiny.VOCAB_SIZE, 300).tolist()  # Over one pass.
REAL_LAYERS = {"real_gpt2": (0, 1, 5, 9, 11), "real_smollm2": (0, 1, 11, 22, 29)}

N_PICKS, N_SUMS = 24, 4


def seeded(name, *shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return random.standard_normal(shape).astype(np.float32)


def sample(site, gradient):
    """What frozen/ keeps of a gradient: picks, sums, its RMS and its largest size.

    Half of the picks are from the last row, since in the last layer the others can all be 0. Each
    sum is of all the elements with random signs, scaled to about the RMS, so none goes unchecked.
    """
    random = np.random.RandomState(zlib.crc32(site.encode()))
    flat, last = (np.asarray(part, np.float64).reshape(-1) for part in (gradient, gradient[-1]))
    picks = [part[random.randint(0, part.size, N_PICKS)] for part in (flat, last)]
    sums = (2 * random.randint(0, 2, (N_SUMS, flat.size)) - 1) @ flat / np.sqrt(flat.size)
    sizes = [np.sqrt(np.mean(flat**2)), np.abs(flat).max()]
    return np.concatenate([*picks, sums, sizes]).astype(np.float32)
