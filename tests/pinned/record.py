"""Records the manifests beside it again. Do so only when the arithmetic version is raised.

The three models have random weights. Between them they use every kernel and tensor type.
"""

import sys
from pathlib import Path

import ember
from ember.experiments import ZeroLayerOutput

sys.argv = ["record.py"]
for path in Path(__file__).parent.glob("*.gguf"):
    chain = ember.SamplerChain(1).temperature(0.8).top_k(40)
    zero = ZeroLayerOutput("0:attention") if path.stem == "llama" else None
    done = ember.load(path).complete(range(3, 73), 4, chain, experiment=zero, record=True)
    done.manifest.data["model"]["path"] = path.name
    done.manifest.save(path.with_suffix(".json"))
