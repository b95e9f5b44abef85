"""One table of prompts, chats and answers goes through every entry point."""

import json
import pickle
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import tiny
from helpers import rewrite

import ember
from ember import research
from ember.experiments import Scale, Zero
from ember.research import log_probability, logit_difference

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n\n{% endif %}"
)
ASKED = [{"role": "System", "content": "one"}, {"role": "user", "content": "on air"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "rain in"}]
TURNS = "[system] one\n\n[user] on air\n\n[assistant]"


class Case(NamedTuple):
    prompt: object
    answers: tuple[str, str]
    #: What the model reads of the prompt alone, and then before the answers, and the answers.
    alone: str
    before: str
    read: tuple[str, str]


CASES = {
    "bare": Case("rain in", ("the", "a"), "rain in", "rain in", (" the", " a")),
    "spaced": Case("rain in", (" the", " a"), "rain in", "rain in", (" the", " a")),
    "trailing": Case("rain in ", ("the", "a"), "rain in ", "rain in", (" the", " a")),
    "bracket": Case("rain in (", ("he", "a"), "rain in (", "rain in (", ("he", "a")),
    "number": Case("rain in 4", ("4", "2"), "rain in 4", "rain in 4", ("4", "2")),
    "asked": Case(ASKED, ("he", "a"), f"{TURNS}\n\n", f"{TURNS}\n\n", ("he", "a")),
    "begun": Case(BEGUN, ("the", "a"), f"{TURNS} rain in", f"{TURNS} rain in", (" the", " a")),
}


class Setting(NamedTuple):
    model: ember.Model
    flags: tuple
    #: The ids of a text by the `tokenizers` library alone, with the BOS if there should be one.
    ids: object


@pytest.fixture(
    scope="module", params=[("llama", None), ("llama", True), ("llama2_linear", None)], ids=str
)
def setting(request, tiny_file, tmp_path_factory):
    name, bos = request.param
    path = tmp_path_factory.mktemp("door") / "m.gguf"
    rewrite(tiny_file(name), path, {"tokenizer.chat_template": TEMPLATE})
    tokenizer, names = tiny.make_tokenizer(name)
    first = [tokenizer.token_to_id(names["bos_token"])] if bos else []
    flags = ("-m", path, *(["--bos"] if bos else []))
    return Setting(
        ember.load(path, bos=bos), flags, cache(lambda s: first + tokenizer.encode(s).ids)
    )


def expected(setting, case):
    before = setting.ids(case.before)
    both = [setting.ids(case.before + answer) for answer in case.read]
    assert all(each[:-1] == before for each in both)
    return before, both[0][-1], both[1][-1]


def first_prompt(result):
    return result.origin.main_prompts[0]


def measured(result):
    [entry] = result.origin.arguments.metrics["metric"]["by_prompt"]
    return first_prompt(result), *entry["right"], *entry["wrong"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_function_reads_a_prompt_alike(setting, case, tmp_path):
    model, prompt = setting.model, case.prompt
    vector = research.ControlVector({0: [1.0] * model.info.hidden_size})
    research.extract(model, [prompt], tmp_path / "out", layers=[0])
    found = {
        "encode": model.encode(prompt),
        "encode_batch": model.encode_batch([prompt])[0],
        "run": model.run(prompt).tokens,
        "run_batch": model.run_batch([prompt])[0].tokens,
        "complete": model.complete(prompt, 1).prompt_tokens,
        "complete_batch": model.complete_batch([prompt], 1)[0].prompt_tokens,
        "score": model.score(prompt).tokens,
        "score_batch": model.score_batch([prompt])[0].tokens,
        "pickled": pickle.loads(pickle.dumps(model)).encode(prompt),
        "opener": model.opener()().encode(prompt),
        "linearize": model.linearize(prompt).tokens,
        "lens": research.logit_lens(model, prompt).tokens,
        "fit_lens": first_prompt(research.fit_lens(model, [prompt], 0, skip_first=0)),
        "patterns": first_prompt(research.attention_patterns(model, prompt, [(0, 0)])),
        "steering": research.strength_sweep(model, prompt, vector, [1], 1)[1].prompt_tokens,
        "extract": json.loads((tmp_path / "out/tokenization.jsonl").read_text())["token_ids"],
    }
    if not isinstance(prompt, str):
        found["chat"] = model.chat(prompt, 1).prompt_tokens
        found["tokenize_chat"] = model.tokenize_chat(prompt)
    assert found == dict.fromkeys(found, setting.ids(case.alone))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_function_joins_an_answer_alike(setting, case):
    model, prompt, metric = setting.model, case.prompt, logit_difference(*case.answers)
    before, right, wrong = wanted = expected(setting, case)
    if isinstance(prompt, str):
        other = prompt.replace("rain", "rein")
    else:
        other = [prompt[0], {"role": "user", "content": "on aor"}, *prompt[2:]]
    one, pair = {"metric": metric, "layers": [0]}, (model, prompt, other)
    results = {
        "sweep": research.sweep(model, [prompt], [Zero("0:heads")], metric=metric),
        "ablation": research.ablation_sweep(model, prompt, **one),
        "attribution": research.direct_attribution(model, prompt, metric),
        "saliency": research.saliency(model, prompt, metric),
        "fit": research.fit(model, prompt, Scale("0:heads", [1.0]), metric, 1),
        "patch": research.patch_sweep(*pair, **one),
        "estimates": research.attribution_patching(*pair, **one),
        "paths": research.path_patch(*pair, to="logits", **one),
        "circuit": research.find_circuit(*pair, metric=metric),
    }
    assert {job: measured(each) for job, each in results.items()} == dict.fromkeys(results, wanted)

    logits = model.run(before).logits[0]
    gradients = model.gradients(prompt, metric, ["0:heads"])
    assert gradients.tokens == before
    assert metric(model, prompt) == gradients.value == logits[right] - logits[wrong]
    score = model.score(prompt, continuation=case.answers[0])
    [in_batch] = model.score_batch([prompt], continuations=case.answers[:1])
    assert (score.tokens, score.start) == (in_batch.tokens, in_batch.start)
    assert (score.tokens, score.start) == ([*before, right], len(before))
    assert log_probability(case.answers[0])(model, prompt) == score.total


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_command_reads_them_alike(setting, case, cli):
    def saved(*arguments):
        code, _, err = cli(*arguments, *setting.flags, "--save", "r.json", prefix=())
        assert code == 0, err
        return research.load_result("r.json")

    given, (right, wrong) = ("-p", case.prompt), case.answers
    if not isinstance(case.prompt, str):
        Path("chat.json").write_text(json.dumps(case.prompt))
        given = "--messages", "chat.json"
    row = dict.fromkeys(("prompt", "clean", "corrupt"), case.prompt)
    Path("rows.jsonl").write_text(json.dumps(row | {"right": right, "wrong": wrong}))
    rows, wanted = ("--input", "rows.jsonl"), expected(setting, case)

    out = cli(*setting.flags, *given, "-n", 1, "--json", prefix=())[1]
    code, _, err = cli(
        "extract",
        *setting.flags,
        "--samples",
        "rows.jsonl",
        "--layers",
        0,
        "--out",
        "out",
        prefix=(),
    )
    assert code == 0, err
    [tokens] = Path("out").rglob("tokenization.jsonl")
    found = {
        "generate": json.loads(out)["prompt_tokens"],
        "extract": json.loads(tokens.read_text())["token_ids"],
        "score": saved("score", *given).tokens,
        "lens": saved("lens", *given).tokens,
        "steer": first_prompt(
            saved("steer", *given, "--positive", "a t", "--negative", "a a", "-n", 1)
        ),
    }
    assert found == dict.fromkeys(found, setting.ids(case.alone))

    assert saved("score", *given, "--continuation", right).tokens == [*wanted[0], wanted[1]]
    for command in (("ablate", "--layers", 0), ("attribute",), ("saliency",)):
        assert measured(saved(*command, *rows)) == wanted, command
    if isinstance(case.prompt, str):
        flags = "--right", right, "--wrong", wrong, "--layers", 0
        pair = "--clean", case.prompt, "--corrupt", case.prompt.replace("rain", "rein")
        for command in ("patch", "attribution-patch"):
            assert measured(saved(command, *pair, *flags)) == wanted, command
