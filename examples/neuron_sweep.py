"""Which neurons of one MLP does GPT-2 need to choose " an" over " a"? Zeroes each in turn."""

import ember
from ember import research
from ember.experiments import Zero

model = ember.load("openai-community/gpt2")
prompt = "I climbed up the pear tree and picked a pear. I climbed up the apple tree and picked"
metric = research.logit_difference(" an", " a")
[n_neurons] = model.site_shape("-2:neurons")
variants = [Zero("-2:neurons", neurons=n, positions=-1) for n in range(n_neurons)]
sweep = research.sweep(model, prompt, variants, metric, progress=True)

print(f"logit difference {sweep.baseline[0]:.3f}")
for neuron in sweep.change.argsort()[:5]:
    print(f"without neuron {neuron:4}: {sweep.change[neuron]:+.3f}")
