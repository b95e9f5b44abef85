"""The research jobs as lean loops over transformers, or in TransformerLens.

Run as `torch_jobs.py MODEL DTYPE THREADS`, it serves test_research.py. MODEL is a repository, or
the JSON of a config, which gets random weights.
"""

import json
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import research_jobs as jobs
import torch
from transformers import AutoConfig, AutoModelForCausalLM

BATCH = 16  # transformers' fastest for short prompts, of 16 to 256
SEEDED_ROWS = 1024  # in one backward pass; fewer are slower in bfloat16, and as fast in float32


@cache
def loaded():
    name, dtype = sys.argv[1], getattr(torch, sys.argv[2])
    if name.startswith("{"):
        config = AutoConfig.for_model(**json.loads(name))
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.eval().requires_grad_(False)


def blocks_of(model):
    return getattr(model.base_model, "h", None) or model.base_model.layers


def last_logits(model, **inputs):
    return model(**inputs, logits_to_keep=1, use_cache=False).logits[:, -1].float()


def states_of(model, ids, **inputs):
    return model.base_model(ids, **inputs, output_hidden_states=True, use_cache=False).hidden_states


def lead(logits, right, wrong):
    pairs = range(len(logits))
    return (logits[pairs, right] - logits[pairs, wrong]).mean()


def short_run(prompts):
    model, ids = loaded(), torch.tensor(prompts)
    yield
    for _ in range(jobs.REPEATS):
        run = model(ids, output_hidden_states=True, logits_to_keep=1, use_cache=False)
    yield run.hidden_states[6][0, -1].float()


def activations(prompts):
    model, ids = loaded(), torch.tensor(prompts)
    yield
    yield states_of(model, ids)[6][-1, -1].float()


def perplexity(prompts):
    model, ids = loaded(), torch.tensor(prompts)
    yield
    logits = model(ids[:, :-1], use_cache=False).logits.float()
    yield logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[-1]


def long_prompt(prompts):
    model, ids = loaded(), torch.tensor(prompts)
    yield
    yield last_logits(model, input_ids=ids)[0, :1000]


def lens(prompts):
    model, ids = loaded(), torch.tensor(prompts)
    norm = getattr(model.base_model, "ln_f", None) or model.base_model.norm
    yield
    *earlier, normed = states_of(model, ids)
    logits = model.lm_head(torch.cat([norm(torch.cat(earlier)), normed])).float()
    yield logits.softmax(-1).topk(jobs.GUESSES).values


def hooked_decode(prompts, n_tokens):
    model, ids, kept = loaded(), torch.tensor(prompts), None
    with ExitStack() as hooks:
        for block in blocks_of(model):
            hooks.enter_context(block.register_forward_hook(lambda *x: x[2] * jobs.HOOK_FACTOR))
        yield
        for _ in range(n_tokens):
            step = model(ids, past_key_values=kept, logits_to_keep=1)
            ids, kept = step.logits.argmax(-1), step.past_key_values
        yield n_tokens


def rollouts(prompts, count, n_tokens):
    model, ids = loaded(), torch.tensor(prompts * count)
    sampling = {"do_sample": True, "temperature": jobs.TEMPERATURE, "top_p": jobs.TOP_P, "top_k": 0}
    yield
    yield len(model.generate(ids, max_new_tokens=n_tokens, pad_token_id=0, **sampling))


def resampling(prompts, count, n_tokens):
    """Each prefix is read once and its cache is repeated, which `generate` would not do."""
    model, total = loaded(), 0
    yield
    for prompt in prompts:
        step = model(torch.tensor([prompt]), logits_to_keep=1)
        kept, logits = step.past_key_values, step.logits[:, -1].expand(count, -1)
        kept.batch_repeat_interleave(count)
        for left in reversed(range(n_tokens)):
            shares, ids = (logits.float() / jobs.RESAMPLING_TEMPERATURE).softmax(-1).sort(-1, True)
            shares[shares.cumsum(-1) - shares >= jobs.TOP_P] = 0
            sums = shares.cumsum(-1)
            drawn = ids.gather(-1, torch.searchsorted(sums, torch.rand(count, 1) * sums[:, -1:]))
            total += len(drawn)
            if left:
                logits = model(drawn, past_key_values=kept).logits[:, -1]
    yield total


def many_seeds(prompts):
    """One forward pass, and backward passes that vmap runs for several seeds at once.

    This is as fast as a batch of copies of the prompt, or faster, and 1.1 to 4 times as fast as
    a pass for each seed. Eager attention is the faster here, since vmap loops over the fused one.
    """
    model, ids, streams = loaded(), torch.tensor(prompts), []
    seeds = torch.from_numpy(jobs.seeds(model.config.hidden_size)).to(model.dtype)
    with ExitStack() as stack:
        stack.callback(model.set_attn_implementation, model.config._attn_implementation)
        model.set_attn_implementation("eager")
        last = blocks_of(model)[-1]
        stack.enter_context(last.register_forward_hook(lambda *x: streams.append(x[2])))
        yield
        embedded = model.get_input_embeddings()(ids).requires_grad_()
        model.base_model(inputs_embeds=embedded, use_cache=False)
        row, options = streams[0][0, -1], {"retain_graph": True, "is_grads_batched": True}
        chunks = seeds.split(SEEDED_ROWS // ids.shape[1])
        gradients = [torch.autograd.grad(row, embedded, each, **options)[0] for each in chunks]
        yield torch.cat(gradients)[..., :2].float()


def fit(clean, corrupt, right, wrong):
    """Steers towards the wrong name, which leaves much to learn. The vector stays in float32."""
    model, ids, history = loaded(), torch.tensor(clean), []
    vector = torch.zeros(model.config.hidden_size, requires_grad=True)
    adam, blocks = torch.optim.Adam([vector], jobs.FIT_RATE, maximize=True), blocks_of(model)

    def measured():
        value = last_logits(model, input_ids=ids).log_softmax(-1)[range(len(ids)), wrong].mean()
        history.append(value.item())
        return value

    steered = blocks[jobs.steered_layer(len(blocks))]
    with steered.register_forward_hook(lambda *x: x[2] + vector.to(model.dtype)):
        yield
        for _ in range(jobs.FIT_STEPS):
            adam.zero_grad()
            measured().backward()
            adam.step()
        measured()
        yield history + vector.tolist()


def attribution(clean, corrupt, right, wrong):
    """One batch each way, and the logits of the last position alone."""
    model, heads = loaded(), []
    by_head = model.config.num_attention_heads, -1

    def run(ids, gradients):
        heads.clear()
        embedded = model.get_input_embeddings()(torch.tensor(ids)).requires_grad_(gradients)
        return lead(last_logits(model, inputs_embeds=embedded), right, wrong), list(heads)

    with ExitStack() as hooks:
        for block in blocks_of(model):
            out = block.attn.c_proj if hasattr(block, "attn") else block.self_attn.o_proj
            hooks.enter_context(out.register_forward_pre_hook(lambda _, x: heads.append(x[0])))
        yield
        for _ in range(jobs.REPEATS):
            (good, new), (bad, old) = run(clean, False), run(corrupt, True)
            terms = zip(new, old, torch.autograd.grad(bad, old), strict=True)
            effects = [((a - b) * g).unflatten(-1, by_head).sum((0, 1, 3)) for a, b, g in terms]
        yield (torch.stack(effects) / (good - bad)).detach().float()


def extraction(prompts, position):
    """In batches sorted by length, with no output head. It neither syncs nor hashes its file."""
    model, rows = loaded(), [None] * len(prompts)
    yield
    order = np.argsort(list(map(len, prompts)))
    for numbers in np.array_split(order, -(-len(prompts) // BATCH)):
        each = [torch.tensor(prompts[number]) for number in numbers]
        states = torch.stack(states_of(model, torch.nn.utils.rnn.pad_sequence(each, True))[1:])
        for at, number in enumerate(numbers):
            own = states[:, at, : len(prompts[number])]
            rows[number] = own if position == "all" else own[:, -1:].clone()
    layers = torch.cat(rows, 1).float().numpy()
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "layers.npy"), layers)
        yield layers[5, :3]


def head_sweep(clean, corrupt, right, wrong):
    """As TransformerLens's Exploratory Analysis notebook does: one batched pass for each head."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(sys.argv[1], device="cpu")
    clean, corrupt = torch.tensor(clean), torch.tensor(corrupt)

    def value(logits):
        return lead(logits[:, -1], right, wrong).item()

    with torch.no_grad():
        model(clean)
        yield
        logits, kept = model.run_with_cache(clean, names_filter=lambda x: x.endswith("hook_z"))
        good, bad = value(logits), value(model(corrupt))
        values = np.zeros((model.cfg.n_layers, model.cfg.n_heads))
        for layer, head in np.ndindex(values.shape):
            name = f"blocks.{layer}.attn.hook_z"

            def patch(z, hook, name=name, head=head):
                z[:, :, head] = kept[name][:, :, head]
                return z

            values[layer, head] = value(model.run_with_hooks(corrupt, fwd_hooks=[(name, patch)]))
        yield (values - bad) / (good - bad)


def circuit(clean, corrupt, right, wrong):
    from lens_circuits import EdgeHooks

    hooks = EdgeHooks(sys.argv[1], clean, corrupt, right, wrong)
    yield
    scores = hooks.scores(jobs.STEPS)
    shares = [hooks.faithfulness(scores, size) for size in jobs.SIZES]
    to_query = scores["blocks.9.attn.hook_q_input"][:, 8]
    yield [*scores["blocks.11.hook_resid_post"][:, 0], *to_query, *shares]


def composition():
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(sys.argv[1], device="cpu")
    model.enable_compatibility_mode()
    with torch.no_grad():
        yield
        scores = [model.all_composition_scores(kind) for kind in "QKV"]
        yield torch.stack([getattr(each, "scores", each) for each in scores])[..., 5, 5]


def measure(name, inputs):
    return jobs.timed(globals()[name](**inputs))


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[3]))
    jobs.serve(measure)
