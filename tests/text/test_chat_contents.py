"""Messages in the forms that chat APIs use. Each expected text is what transformers renders for the
form that the template reads; llama.cpp's server likewise joins parts with a line end."""

import json

import pytest
import tiny
from helpers import rewrite

import ember
from ember.cli.main import main

TEXT_ONLY = "{% for m in messages %}{{ m.role }}:{{ m.content | trim }}<end_of_turn>{% endfor %}"
TEXT_ONLY += "{% if add_generation_prompt %}assistant:{% endif %}"
PARTS_ONLY = "{% for m in messages %}{% for p in m.content %}{{ p.text }}|{% endfor %}{% endfor %}"
# Only the user's may be parts.
MIXED = (
    "{% for m in messages %}{% if m.role == 'user' and m.content is not string %}"
    "{{ m.content | map(attribute='text') | join('+') }}{% else %}{{ m.content }}{% endif %};"
    "{% endfor %}"
)
DROPS_THOUGHTS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content.split('<eos>')[-1] }}"
    "{% else %}{{ m.content }}{% endif %}<end_of_turn>{% endfor %}"
)


@pytest.fixture
def with_template(tiny_file, tmp_path):
    def load(template, **named):
        keys = {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
        keys["tokenizer.chat_template"] = template
        return ember.load(rewrite(tiny_file("gemma4"), tmp_path / "m.gguf", keys))

    return load


def said(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (TEXT_ONLY, [said("user", "Hi")], "user:Hi<end_of_turn>"),
        (TEXT_ONLY, [user(["Hi"])], "user:Hi<end_of_turn>"),
        (TEXT_ONLY, [said("user", "a", "b")], "user:a\nb<end_of_turn>"),
        (TEXT_ONLY, [said("tool", "4")], "tool:4<end_of_turn>"),
        (TEXT_ONLY, [{"role": "tool", "content": {"t": 4}}], "tool:{'t': 4}<end_of_turn>"),
        (TEXT_ONLY, [{"role": "tool", "content": ["a"]}], "tool:['a']<end_of_turn>"),
        (PARTS_ONLY, [user("Hi"), assistant("Yo")], "Hi|Yo|"),
        (PARTS_ONLY, [said("user", "a", "b")], "a|b|"),
        (MIXED, [said("system", "a", "b"), said("user", "c", "d")], "a\nb;c+d;"),
        ("{{ tools is not none }} {{ documents is none }}", [user("")], "False True"),
        ("{{ 'name' in messages[0] }}", [user("") | {"name": None}], "False"),
        ("{{ messages[0].thinking }}", [user("") | {"reasoning_content": "hm"}], "hm"),
    ],
)
def test_what_a_template_is_given(with_template, template, messages, expected):
    model = with_template(template)
    assert model.tokenize_chat(messages, False) == model.tokenize(expected)


def test_a_part_that_the_template_would_print_is_refused(with_template):
    with pytest.raises(ember.EmberError, match="message 0 has a part that is not text"):
        with_template(TEXT_ONLY).tokenize_chat([user([{"type": "image_url", "image_url": "x"}])])


def test_a_template_sees_the_marks_that_it_splits_an_answer_on(with_template):
    model = with_template(DROPS_THOUGHTS)
    [bos, end], plain = model.tokenize("<end_of_turn>"), model.tokenizer.encode
    ids = model.tokenize_chat([user("a<eos>b"), assistant("hm<eos>Yo<end_of_turn>")], False)
    assert ids == [bos, *plain("a<eos>b"), end, *plain("Yo<end_of_turn>"), end]


def test_roles_are_read_in_any_letter_case(with_template):
    default = "{% if messages[0].role != 'system' %}system:Be kind<end_of_turn>{% endif %}"
    model = with_template(default + TEXT_ONLY)
    typed = {"System": "a", "USER ": "b", "Anna": "c", "Assistant": "d"}
    ids = model.tokenize_chat([{"role": role, "content": text} for role, text in typed.items()])
    end = "<end_of_turn>"
    assert ids == model.tokenize(f"system:a{end}user:b{end}Anna:c{end}assistant:d")


def test_other_names_of_a_role_are_read_and_a_slip_is_refused(with_template):
    model = with_template(TEXT_ONLY)

    def shown(*roles):
        ids = model.tokenize_chat([{"role": role, "content": "a"} for role in roles])
        return model.detokenize(ids).removeprefix("<bos>")

    for reply in ("gpt", "AI", "model"):  # It is continued, as the assistant's is.
        assert shown("Human", reply) == "user:a<end_of_turn>assistant:a"
    for name in ("user2", "UserA", "narrator", "tool_response"):
        assert shown(name) == f"{name}:a<end_of_turn>assistant:"
    for slip, meant in {"asistant": "assistant", "uesr": "user", "Systems": "system"}.items():
        with pytest.raises(ember.EmberError, match=f"role '{slip}': write '{meant}'"):
            shown(slip)


@pytest.mark.parametrize("role", ["system", "narrator"])
def test_a_message_that_the_template_passes_over_is_refused(with_template, role):
    model = with_template("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(ember.EmberError, match=f"drops message 0, whose role is '{role}'"):
        model.tokenize_chat([{"role": role, "content": "a"}, user("a")])


def test_a_control_token_in_a_key_stays_text(with_template):
    model = with_template("{% for key in messages[0].content %}{{ key }}{% endfor %}")
    ids = model.tokenize_chat([{"role": "tool", "content": {"<eos>": 1}}])
    assert ids[1:] == model.tokenizer.encode("<eos>")


def test_tools_choose_the_tool_template(with_template):
    model = with_template("plain", tool_use="{{ tools[0].name }}")
    assert model.tokenize_chat([user("")]) == model.tokenize("plain")
    variables = {"tools": [{"name": "add"}]}
    assert model.tokenize_chat([user("")], variables=variables) == model.tokenize("add")


LISTED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": json.dumps({"bos_token": "<bos>", "chat_template": LISTED})},
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
        {"tokenizer_config.json": '{"bos_token": "<bos>"}'}
        | {"chat_template.json": json.dumps({"chat_template": LISTED})},
    ],
)
def test_templates_are_converted_wherever_a_checkpoint_keeps_them(tmp_path, files):
    folder = tiny.write_checkpoint("gemma4", tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    assert main(["convert", str(folder), "--output", str(tmp_path / "m.gguf")]) == 0
    model = ember.load(tmp_path / "m.gguf")
    for tools, expected in ((None, "plain"), ([], "tools")):
        assert model.tokenize_chat([user("")], variables={"tools": tools}) == model.tokenize(
            expected
        )


@pytest.mark.parametrize(
    ("template", "last", "expected"),
    [
        (TEXT_ONLY, assistant("It is bl"), "user:a<end_of_turn>assistant:It is bl"),
        (TEXT_ONLY, assistant("It is "), "user:a<end_of_turn>assistant:It is"),
        (TEXT_ONLY, assistant(""), "user:a<end_of_turn>assistant:"),
        (TEXT_ONLY.replace(":{", ": {"), assistant(""), "user: a<end_of_turn>assistant: "),
        (PARTS_ONLY, said("assistant", "It", "is "), "a|It|is "),
    ],
)
def test_continuing_an_answer(with_template, template, last, expected):
    model = with_template(template)
    done = model.chat([user("a"), last], 1, continue_final_message=True)
    assert done.prompt_tokens == model.tokenize(expected)


def test_a_last_answer_can_be_closed(with_template):
    model, messages = with_template(TEXT_ONLY), [user("a"), assistant("b")]
    closed = model.tokenize("user:a<end_of_turn>assistant:b<end_of_turn>assistant:")
    assert model.tokenize_chat(messages, True) == closed
    assert model.tokenize_chat(messages, continue_final_message=False) == closed
    with pytest.raises(ember.EmberError, match="not both"):
        model.tokenize_chat(messages, True, continue_final_message=True)


def test_an_answer_that_the_template_drops_cannot_be_continued(with_template):
    with pytest.raises(ember.EmberError, match="drops it"):
        with_template("x").tokenize_chat([assistant("b")], continue_final_message=True)
