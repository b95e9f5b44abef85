"""The adapter, through the real lm-evaluation-harness, against its transformers back end.

That needs torch, so it runs only where `.[lm-eval]`, torch, transformers and accelerate are.
"""

import json
import random

import numpy as np
import pytest
from helpers import GPT2, SMOLLM2

import ember
from ember.experiments import ZeroLayerOutput

lm_eval = pytest.importorskip("lm_eval")
torch = pytest.importorskip("torch")

DOCS = [
    {"q": "The capital of France is", "choices": ["Paris", "a river", "Rome"], "gold": 0},
    {"q": "Water freezes when it is", "choices": ["on fire", "very cold"], "gold": 1},
    {"q": "One, two, three,", "choices": ["four", "naïve cat"], "gold": 0},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {  # Longer than max_length, so it takes several windows.
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{ (q + ' ' + choices[0] + '. ') * 9 }}",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_target": " {{ choices[gold] }}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 10, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}
for name, options in {
    "penalized": {"until": [], "max_tokens": 12, "repetition_penalty": 1.5, "num_beams": 1},
    "narrowed": {"until": ["\n"], "max_new_tokens": 6, "temperature": 2.0, "min_p": 1.0},
}.items():
    TASKS[name] = TASKS["generate"] | {"generation_kwargs": options}


def responses(model, folder, **options):
    (folder / "docs.jsonl").write_text("\n".join(map(json.dumps, DOCS)))
    source = {"data_files": {"test": str(folder / "docs.jsonl")}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    tasks = [{"task": name, "doc_to_text": "q", **common, **task} for name, task in TASKS.items()]
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    samples = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, **options)[
        "samples"
    ]
    return {name: [r for doc in samples[name] for r in doc["filtered_resps"]] for name in TASKS}


@pytest.mark.real
@pytest.mark.parametrize("repo", [GPT2, SMOLLM2])
def test_every_kind_of_request(real_file, tmp_path, repo):
    import lm_eval.tasks  # noqa: F401

    from ember.harness import HarnessModel

    model = ember.load(real_file(repo, "f32"))
    ours = responses(HarnessModel(model, max_length=32), tmp_path)
    arguments = {"pretrained": repo, "dtype": "float32", "max_length": 32}
    theirs = responses("hf", tmp_path, model_args=arguments, device="cpu")
    for name in ("generate", "penalized", "narrowed"):
        assert ours[name] == theirs[name]
    assert ours["rolling"] == pytest.approx(theirs["rolling"], rel=1e-4)
    assert ours["choose"] == [
        (pytest.approx(p, abs=1e-3), greedy) for p, greedy in theirs["choose"]
    ]

    zeroed = responses(HarnessModel(model, ZeroLayerOutput("0:mlp"), 32), tmp_path)
    assert all(a < b for a, b in zip(zeroed["rolling"], ours["rolling"], strict=True))


@pytest.mark.real
def test_chat_by_name_and_with_a_cache(real_file, tmp_path):
    import lm_eval.tasks  # noqa: F401

    from ember.harness import HarnessModel

    path, chat = real_file(SMOLLM2, "f32"), {"apply_chat_template": True, "limit": 2}
    chat |= {"system_instruction": "Be brief.", "batch_size": 1, "device": "cpu"}
    cached = chat | {"use_cache": str(tmp_path / "cache")}
    ours = responses("ember", tmp_path, model_args=f"pretrained={path}", **cached)
    theirs = responses("hf", tmp_path, model_args=f"pretrained={SMOLLM2},dtype=float32", **chat)
    for name in ("generate", "penalized", "narrowed"):
        assert ours[name] == theirs[name]
    assert ours["choose"] == [(pytest.approx(p, abs=1e-3), best) for p, best in theirs["choose"]]
    assert responses("ember", tmp_path, model_args=f"pretrained={path}", **cached) == ours
    with pytest.raises(ember.EmberError, match="another model, experiment"):
        responses(HarnessModel(ember.load(path), ZeroLayerOutput("0:mlp")), tmp_path, **cached)


def test_the_harness_seeds_decide_what_is_sampled(model):
    from lm_eval.api.instance import Instance

    from ember.harness import HarnessModel

    options = {"do_sample": True, "temperature": 2.0, "max_gen_toks": 8}
    requests = [Instance("generate_until", {}, ("a", options), 0)] * 2

    def sampled(python=0, numpy=0, of_torch=0):
        random.seed(python), np.random.seed(numpy), torch.manual_seed(of_torch)
        return tuple(HarnessModel(model).generate_until(requests))

    assert sampled() == sampled()
    assert len({*sampled(), *sampled(1), *sampled(0, 1), *sampled(0, 0, 1)}) == 8


def test_a_failure_loses_only_its_own_batch(model, tmp_path, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import CachingLM, hash_args

    from ember import harness

    monkeypatch.setattr(harness, "_BATCH", 2)
    cached = CachingLM(harness.HarnessModel(model), str(tmp_path / "db"))
    requests = [Instance("loglikelihood", {}, ("a", " b" * n), 0) for n in (2, 9000, 1)]
    with pytest.raises(ember.EmberError, match="no room"):
        cached.loglikelihood(requests)
    for request in requests[::2]:
        alone = model.score(request.args[0], continuation=request.args[1]).total
        assert cached.dbdict[hash_args("loglikelihood", request.args)][0] == alone
