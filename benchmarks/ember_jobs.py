"""The research jobs in ember. Run as `ember_jobs.py FILE THREADS`, it serves test_research.py."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import research_jobs as jobs

import ember
from ember import research
from ember.backends.cpu.program import NativePass
from ember.experiments import Add, Knockout

HEAVY = 500_000  # One token on the smallest of GPT-2's matrices is a little more.


def short_run(model, prompts):
    yield
    for _ in range(jobs.REPEATS):
        run = model.run(prompts[0], ["*:after_layer"])
    yield run["5:after_layer"][-1]


def activations(model, prompts):
    yield
    yield model.run_batch(prompts, ["*:after_layer"], "none")[-1]["5:after_layer"][-1]


def perplexity(model, prompts):
    yield
    yield model.score_batch(prompts)[-1].logprobs


def long_prompt(model, prompts):
    yield
    yield model.run(prompts[0]).logits[0, :1000]


def lens(model, prompts):
    yield
    best = research.logit_lens(model, prompts[0], "all").top(jobs.GUESSES)
    yield [row.probability for row in best]


def hooked_decode(model, prompts, n_tokens):
    hook = ember.hook("*:after_layer", lambda event, values: values * jobs.HOOK_FACTOR)
    yield
    yield len(model.complete(prompts[0], n_tokens, experiment=hook).tokens)


def rollouts(model, prompts, count, n_tokens):
    chain = ember.SamplerChain(0).temperature(jobs.TEMPERATURE).top_p(jobs.TOP_P)
    yield
    yield len(model.complete_batch(prompts * count, n_tokens, chain))


def resampling(model, prompts, count, n_tokens):
    """No sample may end early, since the peer's do not."""
    chain = ember.SamplerChain(0).logit_bias(dict.fromkeys(model.tokenizer.end_ids, -np.inf))
    chain = chain.temperature(jobs.RESAMPLING_TEMPERATURE).top_p(jobs.TOP_P)
    yield
    yield sum(len(x.tokens) for x in model.complete_batch(prompts, n_tokens, chain, samples=count))


def many_seeds(model, prompts):
    site, rows = f"{model.info.n_layers - 1}:after_layer", jobs.seeds(model.info.hidden_size)
    seeds = np.zeros((len(rows), len(prompts[0]), rows.shape[1]), np.float32)
    seeds[:, -1] = rows
    yield
    gradients = model.linearize(prompts[0]).vjp({site: seeds}, at=["0:before_layer"])
    yield gradients["0:before_layer"][..., :2]


def fit(model, clean, corrupt, right, wrong):
    site = f"{jobs.steered_layer(model.info.n_layers)}:after_layer"
    edits = [Add(site, np.zeros(model.info.hidden_size, np.float32))]
    metric = research.log_probability([[token] for token in wrong])
    yield
    fitted = research.fit(model, clean, edits, metric, jobs.FIT_STEPS, rate=jobs.FIT_RATE)
    yield [*fitted.history, *fitted.edits[0].array]


def head_sweep(model, clean, corrupt, right, wrong):
    metric = research.logit_difference(right, wrong)
    yield
    yield research.patch_sweep(model, clean, corrupt, over="heads", metric=metric).recovered


def knockout_sweep(model, clean, corrupt, right, wrong, queries=-1):
    """As many cells as `head_sweep`: each hides key 1 from the queries in one head."""
    metric, cells = research.logit_difference(right, wrong), model.info
    yield
    variants = [
        Knockout(layer, queries, 1, head)
        for layer, head in np.ndindex(cells.n_layers, cells.n_heads)
    ]
    yield research.sweep(model, clean, variants, metric).change


def knockout_all(model, **pairs):
    """The dearest knockout, which changes every row but the first."""
    return knockout_sweep(model, **pairs, queries=None)


def head_ablation(model, clean, corrupt, right, wrong):
    """The head sweep that changes the same rows as `knockout_all`."""
    metric = research.logit_difference(right, wrong)
    yield
    yield research.ablation_sweep(model, clean, metric=metric, positions=slice(1, None)).change


def kl_sweep(model, clean, corrupt, right, wrong):
    metric = research.kl_divergence()
    yield
    yield research.patch_sweep(model, clean, corrupt, over="heads", metric=metric).recovered


def attribution(model, clean, corrupt, right, wrong):
    metric = research.logit_difference(right, wrong)
    options = {"metric": metric, "rule": "exact", "verify": 0}  # This is the peer's work.
    yield
    for _ in range(jobs.REPEATS):
        sweep = research.attribution_patching(model, clean, corrupt, **options)
    yield sweep.recovered


def circuit(model, clean, corrupt, right, wrong):
    metric = research.logit_difference(right, wrong)
    yield
    found = research.find_circuit(model, clean, corrupt, metric=metric, steps=jobs.STEPS)
    nodes = [*(f"a{{0}}.h{head}" for head in range(model.info.n_heads)), "m{0}"]
    senders = ["input", *(node.format(n) for n in range(model.info.n_layers) for node in nodes)]
    to_logits = [found.scores[f"{sender}->logits"] for sender in senders]
    to_query = [found.scores[f"{sender}->a9.h8<q>"] for sender in senders[: 1 + 9 * len(nodes)]]
    yield [*to_logits, *to_query, *found.faithfulness(jobs.SIZES)]


def validation(model, clean, corrupt, right, wrong):
    """The default five sizes, each beside 20 random circuits."""
    metric = research.logit_difference(right, wrong)
    found = research.find_circuit(model, clean, corrupt, metric=metric, steps=jobs.STEPS)
    yield
    yield found.validate(clean, corrupt, metric=metric).faithfulness


def composition(model):
    yield
    yield np.stack([research.composition_scores(model, kind).values[..., 5, 5] for kind in "qkv"])


def extraction(model, prompts, position, depth=None):
    layers = range(depth or model.info.n_layers)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        yield
        run = research.extract(model, prompts, out, layers=layers, token_position=position)
        yield np.array(run[run.names[:6][-1]][:3])


def products(op, positions):
    return getattr(op, "forward", op).flops(positions) // 2 if op.access == "tile" else 0


def fewest_tiles(job, thread_counts):
    """For each count, the fewest tiles in a wave of at least HEAVY multiply-adds."""
    fewest, run = {}, NativePass.run

    def counting(self, first, last):
        positions = self._arrays[1]
        costs = [
            sum(products(op, positions[: self._count(extent)]) for op, extent in wave)
            for wave in self.schedule.waves[first:last]
        ]
        for threads in thread_counts:
            for cost, count in zip(costs, self.count_tiles(first, last, threads), strict=True):
                if cost >= HEAVY:
                    fewest[threads] = min(count, fewest.get(threads, count))
        run(self, first, last)

    with mock.patch.object(NativePass, "run", counting):
        jobs.timed(job)
    return fewest


def load_the_rest(model):
    """The file's pages, its hash and its vocabulary are read on first use."""
    model.run([300, 301])
    return model.sha256, model.tokenizer.labels([300]), model.tokenizer.end_ids


def measure(name, inputs, tiles_at=()):
    """Each time has a model of its own, so that it includes the compiling of the job's plans."""
    with ember.load(sys.argv[1], int(sys.argv[2])) as model:
        load_the_rest(model)
        job = globals()[name](model, **inputs)
        return fewest_tiles(job, tiles_at) if tiles_at else jobs.timed(job)


if __name__ == "__main__":
    jobs.serve(measure)
