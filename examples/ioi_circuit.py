"""How does GPT-2 know that it is Mary who gets the bag? Find the circuit of Wang et al. (2022).

python examples/ioi_circuit.py [GPT2_MODEL]      draws ioi_circuit.png, and needs matplotlib
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import ember
from ember.research import direct_attribution, head_scores, logit_difference, patch_sweep

STORIES = [
    ("When John and Mary went to the shops,{} gave the bag to", " Mary", " John"),
    ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]
cases = [(text, *names) for text, a, b in STORIES for names in ((a, b), (b, a))]
clean = [text.format(giver) for text, _, giver in cases]
corrupt = [text.format(receiver) for text, receiver, _ in cases]
metric = logit_difference([case[1] for case in cases], [case[2] for case in cases])

model = ember.load(sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2", bos=True)
stream = patch_sweep(model, clean, corrupt, over="residual", metric=metric)
by_head = patch_sweep(model, clean, corrupt, over="heads", metric=metric)
heads = by_head.recovered
direct = direct_attribution(model, clean, metric).heads.mean(axis=0)
scores = head_scores(model)


def role(head):
    if abs(direct[head]) > 0.5:
        return "name mover" if direct[head] > 0 else "negative name mover"
    if scores.induction[head] > 0.5:
        return "induction"
    if scores.duplicate_token[head] > 0.5:
        return "duplicate token"
    return "S-inhibition"  # What is left: these act through the name movers' queries.


print(f"Mary leads John by {stream.clean[0]:.2f}. The heads that matter most:")
strongest = np.abs(heads) >= np.sort(np.abs(heads), axis=None)[-10]
circuit = {}
for head in map(tuple, np.argwhere(strongest | (np.abs(direct) > 0.5))):
    circuit.setdefault(role(head), []).append(head)
    print(f"  {head[0]:2}.{head[1]:<2} {heads[head]:+.2f}  {role(head)}")

figure = Figure((11.5, 5.2), dpi=100, layout="constrained")
left, right = figure.subplots(1, 2)
stream.plot(ax=left, title="Where the answer is: the residual", skip_first=True)
by_head.plot(ax=right, title="What moves it: each head", caption=False)
for (name, members), marker in zip(circuit.items(), "o^sDX", strict=False):
    layers, columns = zip(*members, strict=True)
    right.scatter(columns, layers, s=45, c="white", marker=marker, edgecolors="black", label=name)
right.legend(loc="upper right", fontsize=8)
figure.savefig("ioi_circuit.png")
