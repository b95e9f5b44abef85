"""Records whichever manifests, caches and extractions beside it are missing. The others stay.

The models have random weights. Between them they use every tensor type, but not every kernel:
tests/kernels runs the rest, on every CPU level.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import ember
from ember.experiments import Add, Edits, Noise, ProjectOut, Replace, Scale, Zero, ZeroLayerOutput
from ember.research import SAE, extract
from ember.research.extraction.samples import Fnv1a

HERE = Path(__file__).parent
sys.argv = ["record.py"]


def record(name, model, experiment=None):
    if not (path := HERE / f"{name}.json").exists():
        chain = ember.SamplerChain(1).temperature(0.8).top_k(40)
        done = model.complete(range(3, 73), 4, chain, experiment=experiment, record=True)
        done.manifest.data["model"]["path"] = model.path.name
        for each in done.manifest.data.get("saes", []) + done.manifest.data.get("adapters", []):
            each["path"] = each["path"].removeprefix(f"{HERE}/")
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
noise = Noise("-1:heads", 0.5, seed=3, positions=-1)
record("llama-combined", model, [ZeroLayerOutput("0:mlp"), noise])


def record_extraction(name, model, samples, **options):
    if (folder := HERE / name).exists():
        return
    extract(model, samples, folder, **options)
    checksums = json.loads((folder / "checksums.json").read_text())
    config = (folder / "config.toml").read_text()
    hashes = [str(Fnv1a(text)) for text in (config, config.replace(f"{HERE}/", ""))]
    for path in (folder / "manifest.json", folder / "config.toml"):  # Paths become relative.
        path.write_text(path.read_text().replace(f"{HERE}/", "").replace(*hashes))
        checksums[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    (folder / "checksums.json").write_text(json.dumps(checksums, indent=2) + "\n")


# Partial RoPE and the exact GELU; capped scores; YaRN and growing queries; LongRoPE.
for name in ("gptneox", "gemma2", "mistral3", "phi3"):
    record(name, ember.load(HERE / f"{name}.gguf", long_rope=name == "phi3"))

samples = [{"prompt": "x y", "label": 1}, {"tokens": list(range(3, 13)), "label": "é"}]
options = {"layers": 1, "token_position": "all", "window": 6, "stride": 4}
record_extraction("extraction-fields", model, samples, **options)

# lora is a PEFT folder with random weights.
record("llama-lora", model.with_adapter(HERE / "lora", 0.7))

# sae-topk and sae-gated have random weights, in SAELens's format.
spliced = model.splice(SAE.load(HERE / "sae-topk")).splice(SAE.load(HERE / "sae-gated"))
record("llama-saes", spliced, [Scale("*:features", 1.5), Zero("0:reconstruction_error")])
record_extraction("extraction-features", spliced, [[5, 6, 7], [8, 9]], sites=["0:features"])

# IQ4_NL, IQ4_XS, MXFP4, Q3_K and Q2_K.
record("llama-types", ember.load(HERE / "llama-types.gguf"))
record("llama-types-fast", ember.load(HERE / "llama-types.gguf", precision="fast"))

# The IQ types that have a grid, and NVFP4 with a factor.
record("llama-coded", ember.load(HERE / "llama-coded.gguf"))
record("llama-coded-fast", ember.load(HERE / "llama-coded.gguf", precision="fast"))

# Quantized experts with a forced routing; unnormalized weights; sinks and clipping.
forced = Replace("1:expert_weights", 0.25, neurons=[0, 2, 3, 6], positions=[4, 70])
for name in ("qwen3moe", "olmoe", "gpt_oss"):
    record(name, ember.load(HERE / f"{name}.gguf"), forced if name == "qwen3moe" else None)

# Recurrent layers: heads that fit no vector; reordered heads and a shared expert.
for name in ("qwen35", "qwen35moe"):
    record(name, model := ember.load(HERE / f"{name}.gguf"))
if not (path := HERE / "qwen35moe.cache").exists():
    context = model.context()
    context.decode([5, 6, 7], experiment=Zero("0:beta", heads=[1], positions=[1]))
    context.save(path)
