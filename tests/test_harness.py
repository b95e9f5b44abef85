"""The adapter, through the real lm-evaluation-harness, against its transformers back end.

That needs torch, so it runs only where `.[lm-eval]`, torch, transformers and accelerate are.
"""

import json
import random

import numpy as np
import pytest
from helpers import GPT2, SMOLLM2, rewrite
from thinking import FAMILIES, saying, write_thinker

import ember
from ember.experiments import ZeroLayerOutput

lm_eval = pytest.importorskip("lm_eval")
torch = pytest.importorskip("torch")

HI = [{"role": "user", "content": "Hi"}]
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


def generated(model, reply, prompt, **options):
    from lm_eval.api.instance import Instance

    from ember.harness import HarnessModel

    harness = HarnessModel(model, saying(model, reply), **options)
    text = harness.apply_chat_template(prompt) if isinstance(prompt, list) else prompt
    request = Instance("generate_until", {}, (text, {"until": ["\n\n"], "max_gen_toks": 99}), 0)
    return harness.generate_until([request])[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_stop_strings_act_on_the_answer(tiny_file, tmp_path, name):
    model = ember.load(write_thinker(tiny_file(), tmp_path / "m.gguf", name))
    reply = FAMILIES[name].reply.format("one\n\ntwo", "yes\n\nno")
    for options in ({}, {"enable_thinking": True}, {"think_end_token": "</think>"}):
        assert generated(model, reply, HI, **options) == "yes"
        assert generated(model, reply.partition("two")[0], HI, **options) == ""


def test_a_thought_may_end_in_any_text_or_token(model):
    [end] = model.encode("<|im_start|>")
    for mark in ("<|im_start|>", end, str(end)):
        assert generated(model, "a\n\nb<|im_start|> yes\n\nno", "Q", think_end_token=mark) == "yes"


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("qwen35", "\n</think>\n\n"),
        ("qwen3", "<think>\n\n</think>\n\n"),
        ("gpt-oss", "<|channel|>final<|message|>"),
    ],
)
def test_a_choice_is_scored_as_the_answer(tiny_file, tmp_path, name, way):
    from lm_eval.api.instance import Instance

    from ember.harness import HarnessModel

    model = ember.load(write_thinker(tiny_file(), tmp_path / "m.gguf", name))
    harness = HarnessModel(model)
    context = harness.apply_chat_template(HI)
    [(total, _)] = harness.loglikelihood([Instance("loglikelihood", {}, (context, "4"), 0)])
    whole = model.score(f"{context}{way}4")
    n_scored = 1 + len(way) - len(way.rstrip())  # The harness counts last spaces as the answer's.
    assert total == pytest.approx(whole.logprobs[-n_scored:].sum(), rel=1e-12)


def test_a_system_message_that_the_template_refuses_joins_the_users(tiny_file, tmp_path):
    from ember.harness import HarnessModel

    template = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}"
    template += "{{ m.role }}:{{ m.content }}{% endfor %}"
    path = rewrite(tiny_file(), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    assert HarnessModel(ember.load(path)).apply_chat_template(messages) == "user:Be brief.\n\nHi"


def test_a_cache_that_a_users_code_filled_is_not_reused(model, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import CachingLM

    from ember.harness import HarnessModel

    def cached():
        hook = ember.hook("0:after_mlp", lambda _, values: values * 2)
        return CachingLM(HarnessModel(model, hook), str(tmp_path / "db"))

    cached().loglikelihood([Instance("loglikelihood", {}, ("a", " b"), 0)])
    with pytest.raises(ember.EmberError, match="whether your code has changed"):
        cached()


@pytest.mark.parametrize("bos", [True, False])
def test_a_context_that_is_cut_keeps_its_bos(model, bos):
    from lm_eval.api.instance import Instance

    from ember.harness import HarnessModel

    harness, digits = HarnessModel(model, max_length=4, add_bos_token=bos), "123456789"
    with pytest.warns(UserWarning, match="was cut"):
        [(total, _)] = harness.loglikelihood([Instance("loglikelihood", {}, (digits, "0"), 0)])
    kept = model.tokenizer.encode("789" if bos else "6789", add_bos=bos)
    assert total == model.score(kept, continuation="0").total
