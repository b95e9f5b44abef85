"""Rewrites circuits.npz from PyTorch. It does not import ember.

Every head's query, key and value is given its own copy of the stream, and every edge a number, its
corruption, from 0 to 1. EAP's scores are the gradient of the metric with respect to those numbers.
Where a layer's heads pass through one norm, each receiver norms its own sum of them.

In the environment of regenerate.py:

    python tests/frozen/regenerate_circuits.py
"""

import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from regenerate import make_tiny, save

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
import circuit_cases as cases


class SplitModel:
    """A model of transformers, with hooks that give each receiver an input of its own."""

    def __init__(self, model):
        self.model, self.is_gpt2 = model, model.config.model_type == "gpt2"
        self.n_heads = model.config.num_attention_heads
        self.n_kv_heads = getattr(model.config, "num_key_value_heads", self.n_heads)
        self.body = model.base_model
        self.is_neox = model.config.model_type == "gpt_neox"
        self.is_lfm = model.config.model_type.startswith("lfm")

    def run(self, ids, move=None, embedding=None):
        """The logits, and each sender's output.

        `move(a receiver's name, the outputs so far)` says what to add to each for that receiver.
        """
        self.written, self.moves, self.norms = {}, move or (lambda name, written: {}), {}
        layers = self.body.h if self.is_gpt2 else self.body.layers

        def start(_, inputs):
            self.written["input"] = inputs[0] if embedding is None else embedding
            return self.written["input"], *inputs[1:]

        with ExitStack() as self.hooks:
            self.before(layers[0], start)
            for number, layer in enumerate(layers):
                self.split(number, layer)
            last = "ln_f" if self.is_gpt2 else "final_layer_norm" if self.is_neox else "norm"
            last = "embedding_norm" if self.is_lfm else last
            self.receiver(getattr(self.body, last), "logits")
            return self.model(torch.tensor([ids]), use_cache=False).logits[0], self.written

    def move(self, name, written):
        """What a receiver reads beside the stream."""
        moves, total = self.moves(name, written), 0
        for layer, norm in self.norms.items():
            if heads := [sender for sender in moves if sender.startswith(layer)]:
                plain = sum(written[head] for head in heads)
                moved = plain + sum(moves.pop(head) for head in heads)
                total = total + norm.forward(moved) - norm.forward(plain)
        return total + sum(moves.values())

    def before(self, module, hook):
        self.hooks.enter_context(module.register_forward_pre_hook(hook))

    def after(self, module, hook):
        self.hooks.enter_context(module.register_forward_hook(hook))

    def receiver(self, norm, name, beside=()):
        """It does not read the senders whose names start with `beside`."""

        def moved(_, inputs):
            earlier = {k: v for k, v in self.written.items() if not k.startswith(beside)}
            return inputs[0] + self.move(name, earlier)

        self.before(norm, moved)

    def split(self, number, layer):
        mlp = layer.feed_forward if self.is_lfm else layer.mlp
        earlier, last = {}, getattr(layer, "post_feedforward_layernorm", mlp)
        n_heads = 1 if hasattr(layer, "conv") else self.n_heads
        if self.is_lfm:
            norm, mlp_norm = layer.operator_norm, layer.ffn_norm
            if hasattr(layer, "conv"):  # One head, whose key, query and value are B, C and x.
                projections, out = {layer.conv.in_proj: "kqv"}, layer.conv.out_proj
            else:
                projections = {getattr(layer.self_attn, f"{x}_proj"): x for x in "qkv"}
                out = layer.self_attn.out_proj
            matrix = out.weight.T
        elif self.is_gpt2:
            norm, mlp_norm, out = layer.ln_1, layer.ln_2, layer.attn.c_proj
            projections, matrix = {layer.attn.c_attn: "qkv"}, out.weight
        else:
            norm = getattr(layer, "input_layernorm", None)
            mlp_norm = layer.post_attention_layernorm
            if last is not layer.mlp:  # Gemma and OLMo 2.
                self.norms[f"a{number}."] = mlp_norm
                mlp_norm = getattr(layer, "pre_feedforward_layernorm", layer.mlp)
            attention = layer.attention if self.is_neox else layer.self_attn
            fused = "query_key_value" if self.is_neox else "qkv_proj"
            if hasattr(attention, fused):
                projections = {getattr(attention, fused): "qkv"}
            else:
                projections = {getattr(attention, f"{letter}_proj"): letter for letter in "qkv"}
            out = attention.dense if self.is_neox else attention.o_proj
            matrix = out.weight.T
            if self.model.config.model_type.startswith("olmo"):  # One norm for all heads.
                projections = {attention.q_norm: "q", attention.k_norm: "k", attention.v_proj: "v"}
                earlier = {attention.q_norm: attention.q_proj, attention.k_norm: attention.k_proj}
        streams = []

        def project(module, inputs, output):
            names = [name for x in projections[module] for name in self.inputs(number, x, n_heads)]
            if self.is_neox:  # Each head's query, key and value lie together.
                names = [
                    name for head in range(self.n_heads) for name in names[head :: self.n_heads]
                ]
            heads = []
            for i, name in enumerate(names):  # Unlike a call, forward runs no hook.
                whole = streams[0] + self.move(name, self.written)
                for step in filter(None, [norm, earlier.get(module), module]):
                    whole = step.forward(whole)
                heads.append(whole.chunk(len(names), dim=-1)[i])
            return torch.cat(heads, dim=-1)

        def write(_, inputs):
            pairs = zip(inputs[0].chunk(n_heads, -1), matrix.chunk(n_heads), strict=True)
            self.written.update({f"a{number}.h{i}": z @ rows for i, (z, rows) in enumerate(pairs)})

        def write_mlp(_, inputs, output):  # gpt-oss returns its routing too.
            self.written[f"m{number}"] = output[0] if isinstance(output, tuple) else output

        self.before(norm or layer, lambda _, inputs: streams.append(inputs[0]))
        for module in projections:
            self.after(module, project)
        self.before(out, write)
        is_parallel = getattr(layer, "use_parallel_residual", False)
        self.receiver(mlp_norm, f"m{number}", f"a{number}." if is_parallel else ())
        self.after(last, write_mlp)

    def inputs(self, number, letter, n_heads):
        count = n_heads if letter == "q" else min(self.n_kv_heads, n_heads)
        kind = "h" if count == n_heads else "kv"
        return [f"a{number}.{kind}{head}<{letter}>" for head in range(count)]


def measure(metric, pair, logits, clean_logits):
    clean, _, right, wrong = pair
    if metric == "difference":
        return logits[-1, right] - logits[-1, wrong]
    if metric == "kl":
        target = clean_logits[-1].log_softmax(-1)
        return (target.exp() * (target - logits[-1].log_softmax(-1))).sum()
    if metric == "loss":
        return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(clean[1:]))
    return logits[-2:].log_softmax(-1)[[0, 1], [right, wrong]].sum()  # An answer of two tokens.


class PairRuns:
    def __init__(self, split, metric, pair):
        self.split = split
        after = [pair[2]] if metric == "answer" else []
        self.ids = pair[0] + after
        clean_logits, self.clean = split.run(self.ids)
        corrupt_logits, self.corrupt = split.run(pair[1] + after)
        self.measure = lambda logits: measure(metric, pair, logits, clean_logits)
        self.baselines = self.measure(clean_logits).item(), self.measure(corrupt_logits).item()

    def gradients(self, share):
        """By edge, where the embedding is `share` of the way from the corrupt to the clean one."""
        amounts = {}

        def move(name, written):
            moves = {}
            for sender in written:
                amount = amounts[f"{sender}->{name}"] = torch.zeros((), requires_grad=True)
                moves[sender] = amount * (self.corrupt[sender] - self.clean[sender])
            return moves

        start = torch.lerp(self.corrupt["input"], self.clean["input"], share)
        self.measure(self.split.run(self.ids, move, start)[0]).backward()
        return {edge: amount.grad.item() for edge, amount in amounts.items()}

    def value_of(self, circuit):
        """The clean prompt, in which each edge outside the circuit carries the corrupt output."""

        def move(name, written):
            return {
                sender: (f"{sender}->{name}" not in circuit) * (self.corrupt[sender] - output)
                for sender, output in written.items()
            }

        return self.measure(self.split.run(self.ids, move)[0]).item()


def freeze(name, metric, steps):
    split = SplitModel(make_tiny(name).requires_grad_(False))
    runs = [PairRuns(split, metric, pair) for pair in cases.PAIRS]
    shares = [step / steps for step in range(steps)] if steps else [1.0]
    each = [run.gradients(share) for run in runs for share in shares]
    edges, scores = list(each[0]), np.mean([list(own.values()) for own in each], axis=0)
    ranked = [edges[i] for i in np.argsort(-np.abs(scores))]
    circuits = [set(ranked[:size]) for size in cases.SIZES]
    return {
        "edges": np.array(edges, "S"),
        "scores": scores,
        "baselines": np.array([run.baselines for run in runs]).T,
        "values": np.array([[run.value_of(circuit) for run in runs] for circuit in circuits]),
    }


if __name__ == "__main__":
    arrays = {}
    for case in cases.CASES:
        arrays |= {cases.key(case, part): array for part, array in freeze(*case).items()}
    save("circuits", arrays)
