"""EAP-IG on TransformerLens's hooks, which has no function for it. For torch_jobs.py.

It does no needless work: the weights are frozen, all pairs are one batch, only the last position
gets logits, and the clean and corrupt runs serve both the scores and every circuit.
"""

from functools import partial

import torch
from transformer_lens.model_bridge import TransformerBridge

EMBEDDING = "blocks.0.hook_in"


class EdgeHooks:
    def __init__(self, repo, clean, corrupt, right, wrong):
        """The prompts and the answers are token ids."""
        self.model = model = TransformerBridge.boot_transformers(repo, device="cpu")
        model.original_model.requires_grad_(False)
        model.set_use_attn_result(True)
        model.set_use_split_qkv_input(True)
        model.set_use_hook_mlp_in(True)
        self.clean, self.corrupt = torch.tensor(clean), torch.tensor(corrupt)
        self.right, self.wrong = right, wrong
        #: For each hook, the numbers of its senders, or how many senders come before it.
        self.senders, self.receivers, count = {EMBEDDING: slice(0, 1)}, {}, 1
        for layer in range(model.cfg.n_layers):
            block, mlp = f"blocks.{layer}", count + model.cfg.n_heads
            self.receivers |= {f"{block}.attn.hook_{letter}_input": count for letter in "qkv"}
            self.receivers[f"{block}.hook_mlp_in"] = mlp
            self.senders[f"{block}.attn.hook_result"] = slice(count, mlp)
            self.senders[f"{block}.mlp.hook_out"] = slice(mlp, count := mlp + 1)
        self.receivers[f"{block}.hook_resid_post"] = self.n_senders = count
        self.run(self.clean, [])

    def run(self, tokens, hooks):
        last = ("unembed.hook_in", lambda x, hook: x[:, -1:])
        logits = self.model.run_with_hooks(tokens, fwd_hooks=[*hooks, last])[:, -1]
        pairs = range(len(tokens))
        return (logits[pairs, self.right] - logits[pairs, self.wrong]).mean()

    def keeping(self, keep):
        """Hooks that show `keep` each sender's numbers, and [senders, pairs, positions, hidden]."""

        def show(own, x, hook):
            keep(own, x.permute(2, 0, 1, 3) if x.ndim == 4 else x[None])

        return [(name, partial(show, own)) for name, own in self.senders.items()]

    def outputs(self, tokens):
        written = torch.empty(self.n_senders, *tokens.shape, self.model.cfg.d_model)
        with torch.no_grad():
            return self.run(tokens, self.keeping(written.__setitem__)).item(), written

    def scores(self, steps):
        """For each receiving hook, [earlier senders, heads or 1]."""
        self.good, self.change = self.outputs(self.clean)
        self.bad, self.written = self.outputs(self.corrupt)
        torch.sub(self.written, self.change, out=self.change)
        sums = {}

        def add(name, gradient):
            sums[name] = sums[name].add_(gradient) if name in sums else gradient.clone()

        def watch(name, x, hook):
            own = x.view_as(x)  # An MLP is shown the stream itself, which other paths read too.
            own.register_hook(partial(add, name))
            return own

        for step in range(steps):
            start = (self.written[0] - step / steps * self.change[0]).requires_grad_()
            hooks = [(name, partial(watch, name)) for name in self.receivers]
            self.run(self.clean, [(EMBEDDING, lambda x, hook, s=start: s), *hooks]).backward()
        flat, scores = self.change.flatten(1), {}
        for name, count in self.receivers.items():
            by_head = sums[name].movedim(2, -1) if sums[name].ndim == 4 else sums[name]
            scores[name] = flat[:count] @ by_head.reshape(flat.shape[1], -1) / steps
        return scores

    @torch.no_grad()
    def faithfulness(self, scores, size):
        least = torch.cat([each.abs().flatten() for each in scores.values()]).topk(size).values[-1]

        def note(own, written):
            torch.sub(self.written[own], written, out=self.change[own])

        def corrupt(outside, x, hook):
            moves = outside.T @ self.change[: len(outside)].flatten(1)
            moves = moves.reshape(-1, *self.change.shape[1:])
            return x + (moves.permute(1, 2, 0, 3) if x.ndim == 4 else moves[0])

        hooks = [(name, partial(corrupt, (x.abs() < least).float())) for name, x in scores.items()]
        value = self.run(self.clean, [*self.keeping(note), *hooks]).item()
        return (value - self.bad) / (self.good - self.bad)
