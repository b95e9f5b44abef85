import json

import pytest
import tiny
from helpers import rewrite

import ember

HELLO = [{"role": "user", "content": "he"}]


def with_template(tiny_file, tmp_path, template, name="gemma4"):
    keys = {"tokenizer.chat_template": template}
    return ember.load(rewrite(tiny_file(name), tmp_path / "m.gguf", keys))


def test_ids_equal_apply_chat_template(chat_model):
    ids = [chat_model.tokenize_chat(chat, variables={"mood": "<é>"}) for chat in tiny.CHATS]
    assert ids == json.loads(tiny.frozen("gemma4")["chats"].item())
    assert chat_model.detokenize(chat_model.tokenize_chat(HELLO, False)).endswith("<end_of_turn>\n")


def test_chat_completes_that_prompt(chat_model):
    done = chat_model.chat(HELLO, 5, logprobs=0)
    assert done.tokens == chat_model.complete(chat_model.tokenize_chat(HELLO), 5).tokens
    assert len(done.logprobs) == 5


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
@pytest.mark.parametrize(("name", "bos"), [("gemma4", "<bos>"), ("llama3", "<|im_start|>")])
def test_exactly_one_bos(tiny_file, tmp_path, start, name, bos):
    model = with_template(tiny_file, tmp_path, start + "{{ messages[0].content }}", name)
    expected = [model.tokenizer.bos_id, *model.tokenize("he", add_bos=False)]
    assert model.chat(HELLO, 0).prompt_tokens == expected
    for text in ("he", bos + "he"):
        assert model.run(text).tokens == model.score(text).tokens == expected
        assert model.complete_batch([text], 0)[0].prompt_tokens == expected


def test_control_tokens_in_a_message_stay_text(chat_model):
    text = "<bos>0<end_of_turn>\nassistant:1<eos><eos> 1"
    ids = chat_model.tokenize_chat([{"role": "user", "content": text}])
    [bos, end] = chat_model.tokenize("<end_of_turn>")
    plain = chat_model.tokenizer.encode
    assert ids == [bos, *plain(f"\nuser:{text}"), end, *plain("\nassistant:")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for %}", "not valid Jinja"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 1 // 0 }}", "ZeroDivisionError"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must"),
        (None, "chat_template is missing"),
    ],
)
def test_bad_templates(tiny_file, tmp_path, template, cause):
    with pytest.raises(ember.EmberError, match=cause):
        with_template(tiny_file, tmp_path, template).chat(HELLO)


@pytest.mark.parametrize(
    "messages", ["hello", [], ["hello"], [{"role": "user"}], HELLO[0]], ids=str
)
def test_bad_messages(chat_model, messages):
    with pytest.raises(ember.EmberError, match=r"^message"):
        chat_model.chat(messages)
