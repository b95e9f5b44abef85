"""What tests/frozen/regenerate_lenses.py and the tests of lenses and of .pt files agree on."""

import numpy as np
import tiny
from safetensors.numpy import save_file

FOLDER = tiny.FROZEN / "lenses"
#: Of the GPT-2 that the frozen lenses are for. It is deeper than the other tiny models.
N_LAYERS, WIDTH = 4, 32
_IDS = np.random.RandomState(0).randint(10, 300, 100).tolist()
MAX_TOKENS = 30
#: One is cut, one is too short, and one has a single position that counts.
PROMPTS = [_IDS[:40], _IDS[40:57], _IDS[57:80], _IDS[80:98]]
READ, POSITIONS = _IDS[20:29], [3, 8]


def write_checkpoint(folder, n_layers=N_LAYERS, changed=lambda name, weight: weight):
    config = tiny.ALL_CONFIGS["gpt2"] | {"n_layer": n_layers, "n_embd": WIDTH}
    shapes = {
        name.replace(".h.0.", f".h.{layer}."): [n if n % 96 else n // 96 * WIDTH for n in shape]
        for name, shape in tiny.layout("gpt2")["shapes"].items()
        for layer in range(n_layers)
        if ".h.1." not in name
    }
    weights = {name: changed(name, tiny.weight(name, shape)) for name, shape in shapes.items()}
    tiny.write_checkpoint("gpt2", folder, config)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def values(*shape):
    """Exact in every float type."""
    return (np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape) - 5) / 4
