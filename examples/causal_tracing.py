"""Causal tracing (Meng et al., arXiv 2202.05262): which states restore a fact after noise?"""

import ember
from ember import research
from ember.experiments import Noise, Patch

model = ember.load("openai-community/gpt2")
prompt = "<|endoftext|>The capital of Malaysia is the city of"
metric = research.log_probability(" Kuala Lumpur")
noise = Noise("0:before_layer", 0.4, seed=1, positions=model.find(prompt, "Malaysia"))
clean, labels = model.run(prompt, "*:after_layer"), model.token_labels(prompt)
variants = [Patch(s, clean, positions=at) for at in range(len(labels)) for s in clean.captures]
sweep = research.sweep(model, prompt, variants, metric, experiment=noise)

print(f"clean {metric(model, prompt):.2f}, with noise {sweep.baseline[0]:.2f}; gained by layer:")
for label, gains in zip(labels, sweep.change.reshape(len(labels), -1), strict=True):
    print(f"{label:>14}", *(f"{gain:5.1f}" for gain in gains))
