"""One research job on GPT-2, by ember or by a PyTorch tool, in a process of its own.

python research_jobs.py JOB THREADS [N_PROMPTS]      prints seconds, peak memory and a result
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

GPT2 = "openai-community/gpt2"
STORIES = [
    ("When John and Mary went to the shops,{} gave the bag to", " Mary", " John"),
    ("When Tom and James went to the park,{} gave the ball to", " Tom", " James"),
    ("When Dan and Sid went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After Martin and Amy went to the park,{} gave a drink to", " Martin", " Amy"),
]
CASES = [("<|endoftext|>" + text, *names) for text, a, b in STORIES for names in ((a, b), (b, a))]
CLEAN = [text.format(wrong) for text, _, wrong in CASES]
CORRUPT = [text.format(right) for text, right, _ in CASES]
_, RIGHT, WRONG = zip(*CASES, strict=True)
WORDS = (
    "the a one old new small river city teacher garden market letter window story found made "
    "carried opened under beside through before quietly never again and but because"
)
REPEATS = 5  # of a job that takes under a second
STEPS, SIZES = 5, [100, 300, 1000]  # of EAP-IG, and of the circuits that are run
BATCH = 16  # transformers' fastest, of 16 to 256


def short_prompts(count):
    """Of 6 to 18 tokens, with nothing in common."""
    draw = random.Random(0)
    return (" ".join(draw.choices(WORDS.split(), k=draw.randint(6, 18))) for _ in range(count))


def ember_sweep(threads):
    import ember
    from ember.research import logit_difference, patch_sweep

    model = ember.load(GPT2, threads, type="q8_0")
    model.run(CLEAN[0])
    yield
    sweep = patch_sweep(model, CLEAN, CORRUPT, over="heads", metric=logit_difference(RIGHT, WRONG))
    yield sweep.recovered


def transformer_lens_sweep(threads):
    """As its Exploratory Analysis notebook does: one batched pass for each head."""
    import torch
    from transformer_lens.model_bridge import TransformerBridge

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers(GPT2, device="cpu")
    clean, corrupt = (model.to_tokens(texts, prepend_bos=False) for texts in (CLEAN, CORRUPT))
    right, wrong = ([model.to_single_token(word) for word in side] for side in (RIGHT, WRONG))
    model(clean)

    def lead(logits):
        return (logits[range(8), -1, right] - logits[range(8), -1, wrong]).mean().item()

    yield
    logits, cache = model.run_with_cache(clean, names_filter=lambda name: name.endswith("hook_z"))
    good, bad, values = lead(logits), lead(model(corrupt)), np.zeros((12, 12))
    for layer, head in np.ndindex(values.shape):
        name = f"blocks.{layer}.attn.hook_z"

        def patch(z, hook, name=name, head=head):
            z[:, :, head] = cache[name][:, :, head]
            return z

        values[layer, head] = lead(model.run_with_hooks(corrupt, fwd_hooks=[(name, patch)]))
    yield (values - bad) / (good - bad)


def ember_estimate(threads):
    import ember
    from ember.research import attribution_patching, logit_difference

    model, metric = ember.load(GPT2, threads, type="q8_0"), logit_difference(RIGHT, WRONG)
    options = {"metric": metric, "rule": "exact", "verify": 0}  # This is the peer's work.
    attribution_patching(model, CLEAN, CORRUPT, **options)
    yield
    for _ in range(REPEATS):
        sweep = attribution_patching(model, CLEAN, CORRUPT, **options)
    yield sweep.recovered


def transformers_estimate(threads):
    """Frozen weights, one batch each way, and the logits of the last position alone."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    model, heads = AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(False), []
    for block in model.transformer.h:
        block.attn.c_proj.register_forward_pre_hook(lambda _, inputs: heads.append(inputs[0]))
    right, wrong = ([tokenizer.encode(word)[0] for word in side] for side in (RIGHT, WRONG))

    def run(texts, gradients):
        heads.clear()
        embedded = model.transformer.wte(tokenizer(texts, return_tensors="pt")["input_ids"])
        options = {"logits_to_keep": 1, "use_cache": False}
        logits = model(inputs_embeds=embedded.requires_grad_(gradients), **options).logits[:, -1]
        return (logits[range(8), right] - logits[range(8), wrong]).mean(), list(heads)

    def estimate():
        (good, new), (bad, old) = run(CLEAN, False), run(CORRUPT, True)
        terms = zip(new, old, torch.autograd.grad(bad, old), strict=True)
        effects = [((a - b) * slope).reshape(-1, 12, 64).sum((0, 2)) for a, b, slope in terms]
        return (torch.stack(effects) / (good - bad)).detach().numpy()

    estimate()
    yield
    for _ in range(REPEATS):
        recovered = estimate()
    yield recovered


def ember_circuit(threads):
    import ember
    from ember.research import find_circuit, logit_difference

    model = ember.load(GPT2, threads, type="q8_0")
    clean, corrupt = map(model.encode_batch, (CLEAN, CORRUPT))  # The peer's is not timed either.
    metric = logit_difference(*(model.tokenize("".join(side)) for side in (RIGHT, WRONG)))
    model.run(clean[0])
    yield
    circuit = find_circuit(model, clean, corrupt, metric=metric, steps=STEPS)
    nodes = [*(f"a{{0}}.h{head}" for head in range(12)), "m{0}"]
    senders = ["input", *(node.format(layer) for layer in range(12) for node in nodes)]
    to_logits = [circuit.scores[f"{sender}->logits"] for sender in senders]
    to_query = [circuit.scores[f"{sender}->a9.h9<q>"] for sender in senders[: 1 + 9 * 13]]
    yield np.array([*to_logits, *to_query, *circuit.faithfulness(SIZES)])


def transformer_lens_circuit(threads):
    sys.path.append(str(Path(__file__).parent))
    from lens_circuits import EdgeHooks

    hooks = EdgeHooks(GPT2, threads, CLEAN, CORRUPT, RIGHT, WRONG)
    yield
    scores = hooks.scores(STEPS)
    shares = [hooks.faithfulness(scores, size) for size in SIZES]
    to_query = scores["blocks.9.attn.hook_q_input"][:, 9]
    yield np.array([*scores["blocks.11.hook_resid_post"][:, 0], *to_query, *shares])


def ember_extract(threads, count, depth=12):
    import ember
    from ember.research import extract

    model = ember.load(GPT2, threads, type="q8_0")
    model.run(CLEAN[0])
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "prompts.txt")
        with source.open("w") as file:
            file.writelines(f"{prompt}\n" for prompt in short_prompts(count))
        yield
        run = extract(model, source, Path(folder, "out"), layers=range(depth))
        yield np.array(run[run.names[:6][-1]][:3])


def transformers_extract(threads, count):
    """Every layer's output at the last token, in batches sorted by length, with no output head."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    tokenizer, model = AutoTokenizer.from_pretrained(GPT2), AutoModel.from_pretrained(GPT2)
    tokenizer.pad_token = tokenizer.eos_token
    model(**tokenizer(CLEAN, return_tensors="pt"))
    prompts = list(short_prompts(count))
    yield
    order = np.argsort([len(ids) for ids in tokenizer(prompts)["input_ids"]])
    layers = np.empty((12, count, 768), np.float32)
    for rows in np.array_split(order, -(-count // BATCH)):
        batch = tokenizer([prompts[row] for row in rows], return_tensors="pt", padding=True)
        states = model(**batch, output_hidden_states=True, use_cache=False).hidden_states[1:]
        last = batch["attention_mask"].sum(1) - 1
        layers[:, rows] = torch.stack([state[range(len(rows)), last] for state in states])
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "layers.npy"), layers)
    yield layers[5, :3]


if __name__ == "__main__":
    job = globals()[sys.argv[1]](*map(int, sys.argv[2:]))
    next(job)  # Imports, loading and a warm-up are not timed.
    started, used = time.perf_counter(), time.process_time()
    result = next(job)
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}
    # getrusage's peak would start at that of the parent process.
    status = Path("/proc/self/status").read_text().split()
    peak = int(status[status.index("VmHWM:") + 1]) * 1024 / 1e6
    print(json.dumps(times | {"megabytes": peak, "result": result.tolist()}))
