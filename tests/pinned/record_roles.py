"""Records the manifest and the result with roles that are missing here. It never rewrites one."""

from pathlib import Path

import numpy as np

import ember
from ember import Role
from ember.experiments import Add, Cap, Knockout, ProjectOut

HERE = Path(__file__).parent
CHAT = [{"role": "user", "content": "the rain"}, {"role": "assistant", "content": "<think>\nin"}]

model = ember.load(HERE / "thinker.gguf")
direction = np.arange(model.info.hidden_size) % 5 - 2
edits = [
    Knockout("*", Role("assistant"), Role("user", -1)),
    Cap("0:after_layer", direction, 0.0, positions=slice(3, None)),
    Add("0:mid_layer", direction, relative=0.3, positions=Role("assistant", part="thought")),
    ProjectOut("0:after_mlp", direction, fraction=0.5, positions=slice(-3, None)),
]
if not (path := HERE / "thinker-roles.json").exists():
    model.chat(CHAT, 4, experiment=edits, record=True).manifest.save(path)
if not (path := HERE / "results" / "samples.json").exists():
    model.complete_batch([CHAT], 3, ember.SamplerChain(1), experiment=edits, samples=2).save(path)
