"""Saves a result of every job into results/, unless that file is already there."""

import sys
from functools import partial
from pathlib import Path

import ember
from ember.research import (
    SAE,
    ablation_sweep,
    attribution_graph,
    fit_lens,
    load_lens,
    logit_lens,
    survey_features,
)

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "support"))
from job_cases import JOB_CASES  # noqa: E402
from result_cases import CASES, CLEAN, METRIC  # noqa: E402

model = ember.load(HERE / "gpt2.gguf")
jobs = {name: partial(case, model) for name, case in CASES.items()}
jobs |= {name: partial(JOB_CASES[name], model) for name in ("composition", "validation", "fit")}
jobs["fitted-lens"] = partial(fit_lens, model, CLEAN, skip_first=2)
jobs["graph"] = partial(attribution_graph, model, CLEAN[0], max_nodes=12, verify=2)
jobs["lens-through"] = lambda: logit_lens(
    model, CLEAN[0], lens=load_lens(HERE / "results/fitted-lens.json")
)
jobs |= {f"{name}-with-intervals": jobs[name] for name in ("circuit", "head-scores")}
tuned = ember.load(HERE / "llama.gguf").with_adapter(HERE / "lora", 0.7)
tuned = tuned.splice(SAE.load(HERE / "sae-topk"))
jobs["features"] = partial(ablation_sweep, tuned, CLEAN, "features", metric=METRIC)
jobs["survey"] = partial(survey_features, tuned, CLEAN, n_examples=1)
for name, job in jobs.items():
    if not (path := HERE / "results" / f"{name}.json").exists():
        job().save(path)
        path.write_text(path.read_text().replace(f"{HERE}/", ""))  # Paths become relative.
