"""Which heads make GPT-2 choose " Mary" over " John"? Zero each one in turn.

python examples/ablate_heads.py [GPT2_MODEL]
"""

import sys

import ember

PROMPT = "<|endoftext|>When John and Mary went to the shops, John gave the bag to"


class ZeroHead(ember.Experiment):
    name = "zero-head"

    def __init__(self, layer, head):
        self.layer, self.head = layer, head

    def sites(self, model):
        return [f"{self.layer}:heads"]

    def on_site(self, event, values):
        values[:, self.head] = 0


model = ember.load(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2")
mary, john = model.tokenize(" Mary John")


def lead(experiment=None):
    logits = model.run(PROMPT, experiment=experiment).logits[0]
    return logits[mary] - logits[john]


baseline = lead()
print(f"Mary leads John by {baseline:.2f}. The largest changes when one head is zeroed:")
heads = [(i, j) for i in range(model.info.n_layers) for j in range(model.info.n_heads)]
changes = {head: lead(ZeroHead(*head)) - baseline for head in heads}
for layer, head in sorted(heads, key=lambda head: -abs(changes[head]))[:6]:
    print(f"  {layer:2}.{head:<2} {changes[layer, head]:+.2f}")
