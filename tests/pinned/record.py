"""Records whichever manifests and caches beside it are missing. Those that exist must stay.

The three models have random weights. Between them they use every tensor type, but not every kernel:
tests/kernels runs the rest, on every CPU level.
"""

import sys
from pathlib import Path

import numpy as np

import ember
from ember.experiments import Add, Edits, ProjectOut, Replace, Scale, Zero, ZeroLayerOutput

HERE = Path(__file__).parent
sys.argv = ["record.py"]


def record(name, model, experiment=None):
    if not (path := HERE / f"{name}.json").exists():
        chain = ember.SamplerChain(1).temperature(0.8).top_k(40)
        done = model.complete(range(3, 73), 4, chain, experiment=experiment, record=True)
        done.manifest.data["model"]["path"] = model.path.name
        done.manifest.save(path)


for precision, suffix in (("high", ""), ("fast", "-fast")):
    for name in ("gpt2", "gemma4", "llama"):
        model = ember.load(HERE / f"{name}.gguf", precision=precision)
        record(name + suffix, model, ZeroLayerOutput("0:attention") if name == "llama" else None)
    if not (path := HERE / f"llama{suffix}.cache").exists():
        context = model.context()
        context.decode([5, 6, 7])
        context.save(path)

model = ember.load(HERE / "llama.gguf")
vector = np.arange(model.info.hidden_size) / 64 - 1
edits = [
    Zero("0:heads", heads=[1], positions=[3]),
    Scale("*:neurons", 0.3, phase="decode"),
    Add("0:mid_layer", vector),
    ProjectOut("0:after_layer", vector),
    Replace("0:after_mlp", 0.25, neurons=[2]),
]
record("llama-edits", model, Edits(edits))
