"""A process that times fits of a Jacobian lens for test_lenses.py: lens_jobs.py MODEL THREADS."""

import sys
import time

import numpy as np
from research_jobs import serve


def with_ember(source, threads):
    import ember
    from ember import research

    model = ember.load(source, threads)
    return lambda prompts: research.fit_lens(model, prompts).matrices


def with_transformer_lens(source, threads):
    import torch
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis import JacobianLens

    torch.set_num_threads(threads)
    model = TransformerBridge.boot_transformers(source, device="cpu")
    model.to_tokens = lambda ids: torch.tensor([ids])

    def fit(prompts):
        lens = JacobianLens.fit(model, prompts, corpus="benchmark", show_progress=False)
        return torch.stack(list(lens.jacobians.values())).numpy()

    return fit


def measure(name, inputs, out):
    """Loading is not timed. A fit is hundreds of passes, so it needs no warm-up."""
    fit = (with_ember if name == "ember" else with_transformer_lens)(sys.argv[1], int(sys.argv[2]))
    started, used = time.perf_counter(), time.process_time()
    matrices = fit(inputs["prompts"])
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}
    np.save(out, matrices)
    return times


if __name__ == "__main__":
    serve(measure)
