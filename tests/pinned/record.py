"""Records the manifests and the cache beside it again. Only for a new arithmetic version.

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

context = ember.load(Path(__file__).with_name("llama.gguf")).context()
context.decode([5, 6, 7])
context.save(Path(__file__).with_name("llama.cache"))
