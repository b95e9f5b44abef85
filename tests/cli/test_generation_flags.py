import json
from pathlib import Path

import pytest

import ember
from ember.experiments import ZeroLayerOutput


def json_of(cli, *arguments, **options):
    code, out, _ = cli("--json", *arguments, **options)
    assert code == 0
    return [json.loads(line) for line in out.splitlines()]


def test_every_sampler_flag_in_order_and_the_json(cli, model):
    flags = ["--logit-bias", "5=2", "--logit-bias", "0=-inf", "--repeat-penalty", 1.3, "-t", 1.1]
    flags += ["--frequency-penalty", 0.2, "--presence-penalty", 0.1, "--repeat-last-n", 9]
    flags += ["--top-k", 30, "--top-p", 0.8, "--min-p", 0.4, "--min-keep", 3, "--seed", 2]
    chain = ember.SamplerChain(2).logit_bias({5: 2, 0: float("-inf")}).penalties(9, 1.3, 0.2, 0.1)
    chain = chain.temperature(1.1).top_k(30).top_p(0.8, 3).min_p(0.4, 3)
    stop = model.complete("The", 60, chain).text[-3:]
    done = model.complete("The", 60, chain, ["never", stop], logprobs=2)
    [result] = json_of(cli, *flags, "-n", 60, "--stop", "never", f"--stop={stop}", "--logprobs", 2)
    assert (result["text"], result["tokens"], result["seed"]) == (done.text, done.tokens, 2)
    assert (result["stop_reason"], result["logprobs"]) == ("stop_string", done.logprobs.tolist())
    assert result["top_logprobs"][0] == list(map(list, done.top_logprobs[0]))


def test_penalties_apply_to_greedy_generation_too(cli, model):
    expected = model.complete("The", 20, ember.SamplerChain().penalties(64, 9).temperature(0)).text
    assert expected != model.complete("The", 20).text
    assert cli("-t", 0, "--repeat-penalty", 9) == (0, expected + "\n", "")


@pytest.mark.parametrize(
    "saved", [b"\xc3\xa9\n\nb", b"\xc3\xa9\n\nb\n", b"\xef\xbb\xbf\xc3\xa9\r\n\r\nb\r\n"]
)
def test_a_prompt_from_a_file_or_a_pipe_however_it_was_saved(cli, model, saved):
    Path("p.txt").write_bytes(saved)
    for arguments in (["--prompt-file", "p.txt"], ["--prompt-file", "-"], []):
        [result] = json_of(cli, "-n", 0, *arguments, stdin=saved)
        assert result["prompt_tokens"] == model.tokenize("é\n\nb")


def test_a_prompt_file_in_another_encoding_is_named(cli):
    Path("p.txt").write_text("é", "utf-16")
    assert "p.txt is not UTF-8" in cli("--prompt-file", "p.txt")[2]


def test_chat_with_a_system_message(cli, chat_model):
    messages = [{"role": "system", "content": "he"}, {"role": "user", "content": "in"}]
    flags = ["-m", chat_model.path, "-p", "in", "-t", 0, "-n", 6]
    assert cli(*flags, "--system", "he")[1] == chat_model.chat(messages, 6).text + "\n"
    assert cli(*flags, "--chat")[1] == chat_model.chat(messages[1:], 6).text + "\n"
    assert cli(*flags, "--chat", "--dump-logits", "x.npy")[0] == 0


@pytest.mark.parametrize("zeroing", [[], ["--zero-layer-output", "0:mlp"]])
def test_a_conversation_keeps_its_history_and_reuses_the_cache(cli, chat_model, zeroing):
    typed = b"one\r\n\n/stats\n" + b"1" * 800 + b"\ntwo\n/reset\none\n/quit\nnever\n"
    first, second, again = json_of(
        cli, "-m", chat_model.path, "-i", "-t", 0, "-n", 5, *zeroing, stdin=typed
    )
    said = [("user", "one"), ("assistant", first["text"]), ("user", "two")]
    messages = [{"role": role, "content": content} for role, content in said]
    fresh = chat_model.chat(messages, 5, experiment=ZeroLayerOutput("0:mlp") if zeroing else None)
    assert (second["prompt_tokens"], second["tokens"]) == (fresh.prompt_tokens, fresh.tokens)
    assert second["timings"]["prefill_tokens"] <= len(fresh.prompt_tokens) - len(
        first["prompt_tokens"]
    )
    assert (again["tokens"], again["timings"]["prefill_tokens"]) == (first["tokens"], 1)


def test_without_a_template_a_conversation_is_one_running_text(cli, model):
    first, second = json_of(cli, "-i", "-t", 0, "-n", 3, stdin=b"one\ncaf\xe9\ntwo\n")
    assert model.detokenize(second["prompt_tokens"]) == f"one{first['text']}\ntwo"


def test_score(cli, model):
    prefix = ("score", "-m", model.path)
    flags = ["--window", 4, "--stride", 2, "--zero-layer-output", "0:mlp"]
    [result] = json_of(cli, *flags, prefix=prefix, stdin=b"in the rain\n")
    expected = model.score("in the rain", ZeroLayerOutput("0:mlp"), window=4, stride=2)
    assert (result["logprobs"], result["perplexity"]) == (
        expected.logprobs.tolist(),
        expected.perplexity,
    )

    _, row, summary = cli("-p", "in", "--continuation", " the", prefix=prefix)[1].splitlines()
    expected = model.score("in the")
    assert row.split(None, 4)[2:] == [f"{expected.total:.4f}", str(expected.ranks[0]), "' the'"]
    assert summary.startswith("1 tokens")
    assert cli(prefix=prefix)[0] == 2
