"""Spans of a prompt: its BOS, its messages, its words and its windows."""

import random

import numpy as np
import pytest
from helpers import GPT2, assert_same_bits, rewrite

import ember
from ember import research
from ember.api.access import reader_of
from ember.text.chat import TEMPLATE_KEY
from ember.text.windows import Windows

CHAT = [
    {"role": "system", "content": " on a train "},
    {"role": "user", "content": "the user"},
    {"role": "assistant", "content": "the end"},
]


@pytest.fixture(scope="module")
def gpt2(real_file):
    return ember.load(real_file(GPT2))


def test_the_models_bos_goes_before_text_and_never_before_ids(tiny_file, tmp_path):
    plain, model = ember.load(tiny_file()), ember.load(tiny_file(), bos=True)
    bos, ids = model.tokenizer.bos_id, plain.encode("a b")
    assert bos not in ids
    assert model.encode("a b") == model.encode(["a", ids[1:]]) == [bos, *ids]
    assert model.encode("<|im_start|>a b") == [bos, *ids]
    assert model.encode(ids) == model.tokenize("a b", add_bos=False) == ids
    model.tokenizer = plain.tokenizer
    assert (model.encode("a b"), plain.encode("a b")) == ([bos, *ids], ids)

    gemma = ember.load(tiny_file("gemma3"))
    assert ember.load(gemma.path, bos=False).encode("a b") == gemma.encode("a b")[1:]
    without = rewrite(tiny_file(), tmp_path / "m.gguf", {"tokenizer.ggml.bos_token_id": None})
    with pytest.raises(ember.EmberError, match="has no BOS token"):
        ember.load(without, bos=True)


def test_the_bos_is_recorded_and_replayed(tiny_file, tmp_path):
    ember.load(tiny_file(), bos=True).run("a b", record=True).manifest.save(tmp_path / "run.json")
    assert ember.Manifest.load(tmp_path / "run.json").data["tokenizer"]["bos"] is True
    assert research.replay(tmp_path / "run.json")


@pytest.mark.real
def test_a_steering_vector_is_never_made_of_the_first_position(gpt2):
    with pytest.raises(ember.EmberError, match=r"positive\[0\]: 'Love' is at position 0.*bos=True"):
        research.steering_vector(gpt2, ["Love"], ["Hate"])
    found = research.steering_vector(ember.load(gpt2.path, bos=True), ["Love"], ["Hate"])
    love, hate = (
        gpt2.run(f"<|endoftext|>{word}", ["6:after_layer"])["6:after_layer"][-1]
        for word in ("Love", "Hate")
    )
    assert_same_bits(found.directions[6], love - hate)


def test_steering_in_a_chat_contrasts_chats(chat_model, cli, tmp_path):
    (tmp_path / "chat.json").write_text('[{"role": "user", "content": "the rain"}]')
    flags = "--positive", "in", "--negative", "on", "--save-vector", "v.gguf", "--layers", 1
    given = "-m", chat_model.path, "--messages", "chat.json", "-n", 1
    assert cli("steer", *given, *flags, prefix=())[0] == 0
    one, other = (
        chat_model.run([{"role": "user", "content": text}], ["1:after_layer"])["1:after_layer"][-1]
        for text in ("in", "on")
    )
    assert_same_bits(research.ControlVector.load("v.gguf").directions[1], one - other)


@pytest.mark.parametrize("items", [["a b", "c d"], ("a b", "c d"), [[5, 6], np.array([7, 8])]])
def test_a_call_for_one_prompt_refuses_several(model, items):
    metric = research.log_probability([[5]])
    for call in (
        model.run,
        model.score,
        model.complete,
        model.token_labels,
        lambda items: model.score_batch([items]),
        lambda items: model.gradients(items, metric, ["0:heads"]),
        lambda items: metric(model, items),
        lambda items: research.logit_lens(model, items),
        lambda items: research.saliency(model, items, metric),
        lambda items: research.attention_patterns(model, items, [(0, 0)]),
        lambda items: research.compare(model, model, items),
    ):
        with pytest.raises(ember.EmberError, match="could be 2 prompts, or the chunks of one"):
            call(items)
    [first, second] = model.encode_batch(items)
    assert model.encode_batch([items]) == [first + second]


def test_a_reply_is_continued_unless_it_is_closed(chat_model):
    def end(**options):
        return chat_model.detokenize(chat_model.tokenize_chat(CHAT, **options)).split("the end")[1]

    assert end() == end(continue_final_message=True) == ""
    assert end(add_generation_prompt=False) == "<end_of_turn>\n"
    assert end(variables={"add_generation_prompt": False}) == "<end_of_turn>\n"
    assert end(continue_final_message=False) == "<end_of_turn>\nassistant:"
    with pytest.raises(ember.EmberError, match="give it once"):
        end(add_generation_prompt=True, variables={"add_generation_prompt": False})


def test_the_parts_of_a_chat_and_its_answer(chat_model):
    read = reader_of(chat_model).one(CHAT, "a")
    spelled = [
        (name, chat_model.detokenize(read.ids[at] for at in own)) for name, own in read.parts
    ]
    assert spelled == [
        ("system", "on a train"),
        ("user", "the user"),
        ("assistant", "the end"),
        ("answer", " a"),
    ]
    assert read.select(-1) == [read.parts[2].positions[-1]]


def test_the_parts_of_replies_whose_thoughts_the_template_drops(tiny_file, tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}]"
        "{{ m.content if loop.last else m.content.split('|')[-1] }}.{% endfor %}"
    )
    model = ember.load(rewrite(tiny_file(), tmp_path / "m.gguf", {TEMPLATE_KEY: template}))
    turn = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "hm|so"}]
    read = reader_of(model).one(turn * 2)
    spelled = [model.detokenize(read.ids[at] for at in own) for _, own in read.parts]
    assert spelled == ["why", "so", "why", "hm|so"]


def test_a_chats_messages_are_searched_before_its_template(chat_model):
    labels = chat_model.token_labels(CHAT)
    [*_, last] = found = chat_model.find(CHAT, "user")
    assert "".join(labels[at] for at in found) == "user"
    assert labels[last + 1] == "<end_of_turn>"
    assert labels[chat_model.find(CHAT, "assistant")[-1] + 1] == ":"


@pytest.mark.real
def test_only_whole_words_are_found(gpt2):
    assert gpt2.find('He said "no". No, no', "no") == [3, 7]
    assert gpt2.find("John's dog", "'s") == [1]
    for prompt, part, position in (("He read the book", "he", 2), ("a Zyxable one", "able", 3)):
        with pytest.raises(ember.EmberError, match=r"only a part of a word.*word_parts=True"):
            gpt2.find(prompt, part)
        assert gpt2.find(prompt, part, word_parts=True) == [position]
    assert gpt2.find("北京是首都", "是") == [gpt2.token_labels("北京是首都").index("是")]


def test_sentencepieces_own_space_counts_as_a_words(tiny_file):
    model = ember.load(tiny_file("llama2_linear"))
    assert model.token_labels("the the") == ["<s>", " the", " the"]
    assert model.find("the the", " the") == model.find(model.encode("the the"), " the") == [1, 2]


def test_windows_give_each_position_once_with_what_came_before_it():
    draw = random.Random(0).randint
    for _ in range(300):
        ids, size, has_bos = list(range(100, 100 + draw(1, 30))), draw(2, 9), bool(draw(0, 1))
        stride = draw(0, size) or None
        windows = list(Windows.of(size, stride, 9).over(ids, has_bos))
        assert [at for window in windows for at in window.new] == list(range(len(ids)))
        for start, own, new in windows:
            assert len(own) <= size
            assert [own[at - start] for at in new] == ids[new.start : new.stop]
            assert own[0] == (ids[0] if has_bos else ids[start])
            assert not start or new.start > start or (stride == size and not has_bos)
