"""Records the manifest and the result of version 2 that are missing here. It never rewrites one."""

import sys
from pathlib import Path

import ember
from ember.experiments import Noise
from ember.research import SAE

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "support"))
from result_cases import CLEAN  # noqa: E402

# The file asks for no BOS.
if not (path := HERE / "llama-version-2.json").exists():
    model = ember.load(HERE / "llama.gguf", bos=True).with_adapter(HERE / "lora", 0.7)
    noise = Noise("-1:heads", 0.5, seed=3, positions=-1)
    model.complete("the rain", 4, experiment=noise, record=True).manifest.save(path)

# Each of the two draws has a seed of its own.
if not (path := HERE / "results" / "version-2.json").exists():
    model = ember.load(HERE / "llama.gguf").with_adapter(HERE / "lora", 0.7)
    model = model.splice(SAE.load(HERE / "sae-topk"))
    model.complete_batch([CLEAN[0]] * 2, 3, ember.SamplerChain(1).temperature(1.5)).save(path)
