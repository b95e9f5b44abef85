"""How an answer follows a prompt. The figures are GPT-2's and SmolLM2's at Q8_0."""

import json
import random
from pathlib import Path

import pytest
from helpers import GPT2, SMOLLM2, log_softmax, rewrite

import ember
from ember import research
from ember.experiments import PerPrompt, Zero
from ember.research import log_probability, logit_difference, probability_difference
from ember.text.chat import TEMPLATE_KEY

FRANCE = "The capital of France is"
WAR = "The war lasted from the year 1732 to the year 17"


@pytest.fixture(scope="module")
def gpt2(real_file):
    return ember.load(real_file(GPT2))


@pytest.fixture(scope="module")
def smollm2(real_file):
    return ember.load(real_file(SMOLLM2))


def after(model, prompt, token):
    """The log-probability of one token, given by its exact text, with no rule in between."""
    [id_] = model.tokenizer.encode(token)
    return log_softmax(model.run(prompt).logits[0])[id_]


@pytest.mark.real
@pytest.mark.parametrize(
    ("prompt", "answer", "read"),
    [
        (FRANCE, "Paris", "The capital of France is| Paris"),
        ("It is ", "Paris", "It is| Paris"),
        ("It is ", " Paris", "It is| Paris"),
        ("The keys", "is", "The keys| is"),
        ("She saw a", "cat", "She saw a| cat"),
        ("hello wor", "ld", "hello| world"),
        ("in Wash", "ington", "in| Washington"),
        ("the year 17", "45", "the year 17|45"),
        ("on the 25", "th", "on the 25|th"),
        ("It is", "45", "It is| 45"),
        ("It is 3.", "14", "It is 3.|14"),
        ("1, 2, 3,", "4", "1, 2, 3,| 4"),
        ("2 + 2 =", "4", "2 + 2 =| 4"),
        ("2+2=", "4", "2+2=|4"),
        ("It costs $", "5", "It costs $|5"),
        ("Answer:", "Yes", "Answer:| Yes"),
        ("It is (", "A", "It is (|A"),
        ("It is (A)", "and", "It is (A)| and"),
        ('He said "', "No", 'He said "|No'),
        ('He said "no"', "and", 'He said "no"| and'),
        ("a well-", "known", "a well-|known"),
        ("Italy - Rome. France -", "Paris", "Italy - Rome. France -| Paris"),
        ("10 20 30", "40", "10 20 30| 40"),
        ("It is", "-5", "It is| -5"),
        ("It is", "(A)", "It is| (A)"),
        ("print", "(x)", "print|(x)"),
        ("two wug", "s", "two w|ugs"),
        ("the 1990", "s", "the 1990|s"),
        ("**Answer:**", "Yes", "**Answer:**| Yes"),
        ("the students'", "books", "the students'| books"),
        ("hot:cold big:", "small", "hot:cold big:|small"),
        ("Mr Kowalski", "is", "Mr Kowalski| is"),
        ("Der Hund", "schläft", "Der Hund| schläft"),
        ("Mr Dursley", "ran", "Mr Dursley| ran"),
        ("Yes", ".", "Yes|."),
        ("One\n\n", "Two", "One\n\n|Two"),
        ("if x:\n    ", "return", "if x:\n   | return"),
        ("<|endoftext|>", "The", "<|endoftext|>|The"),
        ("北京是", "首都", "北京是|首都"),
    ],
)
def test_an_answer_gets_the_space_that_its_text_needs(gpt2, prompt, answer, read):
    score, (before, _, rest) = gpt2.score(prompt, continuation=answer), read.rpartition("|")
    assert score.tokens == gpt2.tokenize(before + rest)
    assert gpt2.detokenize(score.tokens[score.start :]) == rest
    assert log_probability(answer)(gpt2, prompt) == score.total


@pytest.mark.real
@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("This is", "land"),
        ("so I", "ran"),
        ("The Eiff", "el"),
        ("a tokeni", "zation"),
        ("x = np.", "array"),
        ("The U.", "S"),
        ("is -", "5"),
    ],
)
def test_two_readings_are_refused_and_each_can_be_asked_for(gpt2, cli, prompt, answer):
    with pytest.raises(ember.EmberError, match=r"two readings.*write its space.*--exact-answers"):
        gpt2.score(prompt, continuation=answer)
    spaced = gpt2.score(prompt, continuation=f" {answer}")
    assert spaced.tokens == gpt2.tokenize(f"{prompt} {answer}")
    flags = "-p", prompt, "--continuation", answer, "--exact-answers", "--json"
    out = cli("score", "-m", gpt2.path, *flags, prefix=())[1]
    assert json.loads(out)["tokens"] == gpt2.tokenize(prompt + answer)


@pytest.mark.real
def test_an_answer_in_doubt_is_read_as_the_one_that_it_is_compared_with(gpt2):
    for prompt, right, wrong in (("so I", "ran", "run"), ("This is", "land", " sea")):
        expected = after(gpt2, prompt, f" {right}") - after(gpt2, prompt, f" {wrong.strip()}")
        assert logit_difference(right, wrong)(gpt2, prompt) == pytest.approx(expected, abs=1e-4)


@pytest.mark.real
def test_the_values_of_bare_answers(gpt2, cli):
    def baseline(*flags):
        small = "--over", "mlp", "--layers", 11, "--positions", -1, "--save", "r.json"
        code, _, err = cli("ablate", "-m", gpt2.path, *small, *flags, prefix=())
        assert code == 0, err
        return research.load_result("r.json").baseline[0]

    paris = pytest.approx(after(gpt2, FRANCE, " Paris"))
    assert paris.expected == pytest.approx(-3.53, abs=0.01)
    assert log_probability("Paris")(gpt2, FRANCE) == paris
    assert log_probability("Paris")(gpt2.run(FRANCE)) == paris
    assert log_probability("Paris")(gpt2, f"{FRANCE} ") == paris
    Path("rows.jsonl").write_text(json.dumps({"prompt": gpt2.tokenize(FRANCE), "right": 6342}))
    assert baseline("--input", "rows.jsonl", "--metric", "log-probability") == paris
    gap = after(gpt2, WAR, "45") - after(gpt2, WAR, "12")
    assert baseline("-p", WAR, "--right", 45, "--wrong", 12) == pytest.approx(gap, abs=1e-4)

    Path("prompt.txt").write_text(f"{FRANCE} \r\n\r\n")
    flags = "--prompt-file", "prompt.txt", "--continuation", "Paris", "--json"
    assert json.loads(cli("score", "-m", gpt2.path, *flags, prefix=())[1])["total"] == paris


@pytest.mark.real
def test_a_prompt_keeps_its_digits(gpt2):
    """GPT-2 has a token for " 1700", which must not swallow the prompt's "17"."""
    expected = after(gpt2, WAR, "45") - after(gpt2, WAR, "00")
    assert logit_difference("45", "00")(gpt2, WAR) == pytest.approx(expected, abs=1e-4)
    expected = pytest.approx(after(gpt2, WAR, "00"))
    assert log_probability("00")(gpt2, WAR) == gpt2.score(WAR, continuation="00").total == expected
    years = [f"{year:02}" for year in range(100)]
    assert probability_difference(years[33:], years[:33])(gpt2, WAR) > 0.8


@pytest.mark.real
def test_a_digit_is_read_after_its_space(smollm2):
    expected = after(smollm2, "2 + 2 = ", "4") - after(smollm2, "2 + 2 = ", "5")
    for prompt, space in (("2 + 2 =", ""), ("2 + 2 =", " "), ("2 + 2 = ", "")):
        found = logit_difference(f"{space}4", f"{space}5")(smollm2, prompt)
        assert found == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ember.EmberError, match="end the prompt with the space"):
        logit_difference("4", "5")(smollm2.run("2 + 2 ="))


@pytest.mark.real
def test_a_begun_reply_is_continued(smollm2):
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    begun = [*asked, {"role": "assistant", "content": "The capital is"}]
    assert log_probability(" Paris")(smollm2, begun) == pytest.approx(-0.03, abs=0.01)
    assert smollm2.chat(begun, 1).text == smollm2.complete(begun, 1).text == " Paris"

    opening = smollm2.tokenize_chat(asked)
    sides = [[*asked, {"role": "assistant", "content": text}] for text in ("(A", "(B")]
    by_hand = [opening + smollm2.tokenize(text) for text in ("(A", "(B")]
    found, expected = (research.steering_vector(smollm2, *each, 3) for each in (sides, by_hand))
    assert found.directions[3].tobytes() == expected.directions[3].tobytes()


def test_a_word_that_is_listed_with_and_without_its_space_is_two_tokens(model):
    expected = after(model, "rain in", " a") - after(model, "rain in", "a")
    assert logit_difference(" a", "a")(model, "rain in") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("space", ["", " "])
def test_a_reply_is_spaced_as_its_template_writes_replies(tiny_file, tmp_path, space):
    template = (
        f"{{% for m in messages %}}{{{{ m.role }}}}:{space}{{{{ m.content }}}}.{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    model = ember.load(rewrite(tiny_file(), tmp_path / "m.gguf", {TEMPLATE_KEY: template}))
    score = model.score([{"role": "user", "content": "why"}], continuation="the rain")
    assert model.detokenize(score.tokens[: score.start]) == f"user:{space}why.assistant:"
    assert model.detokenize(score.tokens[score.start :]) == f"{space}the rain"


def test_sentencepiece_puts_no_space_of_its_own_before_an_answer(tiny_file):
    model = ember.load(tiny_file("llama2_linear"))
    logits, tokens = model.run("in (").logits[0], model.tokenizer._vocabulary.tokens
    for right, wrong in (("a", "t"), ("1", "2")):
        expected = logits[tokens.index(right)] - logits[tokens.index(wrong)]
        assert logit_difference(right, wrong)(model, "in (") == expected


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma3", "llama2_linear"])
def test_any_join_has_the_tokens_of_the_whole_text(tiny_file, name):
    model, draw = ember.load(tiny_file(name)), random.Random(name).choices
    pieces = [" ", " ", "the", "in", "e", "a", "12", "3", "\n", ".", "(", "é", "中"]
    for length in range(1, 80):
        prompt, answer = "x y" + "".join(draw(pieces, k=length)), "".join(draw(pieces, k=3))
        prompt += "." * prompt[-1].isdigit()
        read = model._parts.reader.one(prompt, answer, exact=True)
        assert read.ids == model.tokenize(prompt + answer)
        before = model.detokenize(read.ids[: read.prompt_length])
        assert model.detokenize(model.tokenize(prompt)).startswith(before.rstrip("\ufffd"))
        assert model.detokenize(read.ids[read.prompt_length :]).strip().endswith(answer.strip())


def test_what_cannot_be_told_is_refused(model, cli):
    with pytest.raises(ember.EmberError, match="space, which belongs to the answer's token ' the'"):
        log_probability("the")(model.run("rain in "))
    with pytest.raises(ember.EmberError, match="whether a space comes before 'the'"):
        log_probability("the")(model.run("rain in").logits, model=model)

    def baselines(answer):
        variants, metric = [Zero("0:heads")], log_probability(answer)
        return research.sweep(model, ["a b", "c d"], variants, metric=metric).baseline.tolist()

    with pytest.raises(ember.EmberError, match=r"PerPrompt\(ids\).*\[ids\]"):
        baselines([5, 6])
    first, second = (model.score(p, continuation=[t]).total for p, t in (("a b", 5), ("c d", 6)))
    assert baselines(PerPrompt([5, 6])) == [first, second]
    assert baselines([[5, 6]])[0] == model.score("a b", continuation=[5, 6]).total

    Path("rows.csv").write_text("tokens,right,wrong\n5 6,1,2\n")
    ablate = "ablate", "-m", model.path
    assert "could be an id or a text" in cli(*ablate, "--input", "rows.csv", prefix=())[2]
    flags = "-p", "a", "--right", "b", "--metric", "kl"
    assert "--right is not read by --metric kl" in cli(*ablate, *flags, prefix=())[2]
