import gguf
import pytest
import samples
from helpers import rewrite

import ember

MARKS = ["<image>", "<fake_token_around_image>", "<global-img>"]
MARKS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}!{% endfor %}"
)


@pytest.fixture(scope="session")
def seeing_files(tiny_file, tmp_path_factory):
    """The tiny llama with SmolVLM's marks as its last tokens, and a projector for it."""
    folder, fields = tmp_path_factory.mktemp("vision"), gguf.GGUFReader(tiny_file()).fields
    keys = {"tokenizer.chat_template": TEMPLATE}
    for key, ending in (("tokens", MARKS), ("token_type", [3] * len(MARKS))):
        keys[f"tokenizer.ggml.{key}"] = (
            fields[f"tokenizer.ggml.{key}"].contents()[: -len(MARKS)] + ending
        )
    return rewrite(tiny_file(), folder / "m.gguf", keys), samples.tiny_vision(
        folder / "mmproj.gguf"
    )


@pytest.fixture(scope="session")
def seeing(seeing_files):
    return ember.load(seeing_files[0], mmproj=seeing_files[1])


@pytest.fixture(scope="session")
def hearing(chat_model, tmp_path_factory):
    path = samples.tiny_audio(tmp_path_factory.mktemp("audio") / "mmproj.gguf")
    return ember.load(chat_model.path, mmproj=path)
