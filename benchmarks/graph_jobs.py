"""Makes and prunes one attribution graph of GPT-2, and prints its time and memory as JSON.

The time leaves out loading. The memory is the peak of the whole process.

python graph_jobs.py ember MODEL THREADS [TRANSCODERS]
python graph_jobs.py tracer BATCH_SIZE THREADS TRANSCODERS
"""

import json
import sys
import threading
import time
from pathlib import Path

import research_jobs as jobs

PROMPT = jobs.CLEAN[0]


def ember(path, threads, folder=None):
    import ember
    from ember import research

    model = ember.load(path, threads)
    model = model.splice(research.SAE.load(folder)) if folder else model
    yield
    graph = research.attribution_graph(model, PROMPT)
    yield [len(graph.nodes), len(graph._weights), graph.unpruned_completeness]


def tracer(batch_size, threads, folder):
    import torch
    from circuit_tracer import ReplacementModel, attribute
    from circuit_tracer.graph import compute_graph_scores, prune_graph
    from circuit_tracer.transcoder.cross_layer_transcoder import load_clt
    from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    hooks, options = (
        ("mlp.hook_in", "hook_mlp_out"),
        {"dtype": torch.float32, "lazy_encoder": False},
    )
    if paths := {
        n: str(x) for n in range(12) if (x := Path(folder, f"layer_{n}.safetensors")).exists()
    }:
        coders = load_transcoder_set(paths, "random", *hooks, **options)
    else:
        coders = load_clt(folder, *hooks, scan="random", **options)
    given = {"hf_model": AutoModelForCausalLM, "tokenizer": AutoTokenizer}
    given = {name: kind.from_pretrained(jobs.GPT2) for name, kind in given.items()}
    model = ReplacementModel.from_pretrained_and_transcoders("gpt2", coders, **given)
    del given
    # So that its embeddings include the position vectors, as ember's do.
    with torch.no_grad():
        ids, prepare = model.ensure_tokenized(PROMPT), model.setup_attribution

        def with_positions(tokens):
            context = prepare(tokens)
            context.token_vectors = context.token_vectors + model.W_pos[: len(tokens)]
            return context

        model.setup_attribution = with_positions
    yield
    graph = attribute(ids, model, batch_size=int(batch_size))
    nodes, edges, _ = prune_graph(graph)
    yield [nodes.sum().item(), edges.sum().item(), compute_graph_scores(graph)[1]]


def watch(peaks):
    """The memory that is the process's own, and not pages of a mapped file."""
    while True:
        status = Path("/proc/self/status").read_text().split()
        peaks[0] = max(peaks[0], int(status[status.index("RssAnon:") + 1]) * 1024 / 1e6)
        time.sleep(0.02)


if __name__ == "__main__":
    (tool, first, threads, *folder), answers, sys.stdout = sys.argv[1:], sys.stdout, sys.stderr
    threading.Thread(target=watch, args=[own := [0]], daemon=True).start()
    found = jobs.timed(globals()[tool](first, int(threads), *folder))
    print(json.dumps(found | {"own_megabytes": own[0]}), file=answers)
