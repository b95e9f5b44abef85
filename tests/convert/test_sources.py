"""What a model argument means. The hub is replaced by a folder."""

import shutil

import huggingface_hub
import pytest
import tiny
from helpers import rewrite

import ember
from ember.convert.cache import CONVERTER_VERSION


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def download(repo, name):
        return str((tmp_path / "hub" / repo / name).resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda repo, **_: download(repo, ""))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: [])
    monkeypatch.setenv("EMBER_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tiny.write_checkpoint("llama", tmp_path / "hub/owner/llama")


def test_a_safetensors_id_is_converted_once_and_then_works_offline(hub, tiny_file, capsys):
    expected = tiny_file("llama", "f32").read_bytes()
    capsys.readouterr()
    assert ember.load("owner/llama").path.read_bytes() == expected
    out, err = capsys.readouterr()
    assert out == ""
    assert "converting llama to GGUF" in err
    assert "100%" in err
    shutil.rmtree(hub)
    assert ember.load("owner/llama").path.read_bytes() == expected
    assert capsys.readouterr() == ("", "")


def test_a_folder_is_converted_once_and_again_when_it_changes(hub, tiny_file, capsys):
    first = ember.load(hub).path
    assert first.read_bytes() == tiny_file("llama", "f32").read_bytes()
    assert ember.load(hub, type="q8_0").path.read_bytes() == tiny_file().read_bytes()
    (hub / "notes.json").write_text("{}")
    capsys.readouterr()
    assert ember.load("hub/owner/llama").path == first
    assert capsys.readouterr() == ("", "")
    tiny.write_checkpoint("gpt2", hub)
    assert ember.load(hub).info.architecture == "gpt2"
    assert ember.load(first).info.architecture == "llama"


@pytest.mark.parametrize(
    ("name", "kind", "start"),
    [
        ("gpt2", "f32", "f2a59fd1"),
        ("llama", "f32", "20515c37"),
        ("qwen3", "f32", "26d13f7c"),
        ("gemma3", "f32", "7d97825b"),
        ("gemma4", "f32", "52ca6550"),
        ("gptneox", "f32", "ae040c9b"),
        ("olmo3", "f32", "927a3a13"),
        ("phi3", "f32", "2c2e0f8e"),
        ("gpt_oss", "f32", "ee355ee7"),
        ("qwen35", "f32", "b290b927"),
        ("llama", "q8_0", "d74af67f"),
    ],
)
def test_other_bytes_need_another_converter_version(tiny_file, name, kind, start):
    """Without a new version, users would keep their cached files. Raise it, and then the hashes."""
    assert (CONVERTER_VERSION, ember.load(tiny_file(name, kind)).sha256[:8]) == (2, start)


def test_a_gguf_on_the_hub_whole_or_split(hub, tiny_file):
    shutil.copy(tiny_file("gpt2"), hub / "g.gguf")
    rewrite(tiny_file("qwen2"), hub / "q.gguf", split_max_tensors=20)
    assert ember.load("owner/llama:g.gguf").info.architecture == "gpt2"
    assert ember.load("owner/llama:q-00001-of-00002.gguf").info.architecture == "qwen2"


def test_an_existing_path_wins_over_the_hub(hub, tiny_file, tmp_path):
    (tmp_path / "owner").mkdir()
    shutil.copy(tiny_file("gpt2"), "owner/llama")
    assert ember.load("owner/llama").info.architecture == "gpt2"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("models/typo.gguf", "cannot read models/typo.gguf: No such file"),
        ("owner/nothing", "owner/nothing.* is not a local path, and fetching it .* failed"),
        ("owner/llama:nothing.gguf", "nothing.gguf is not a local path"),
        ("owner/llama:Q4_K_M", "has no GGUF model"),
        ("hub/owner", "config.json"),
        ("x" * 5000, "too long"),
        ("", "a path or a hub id"),
        (None, "a path or a hub id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_sources(hub, source, cause):
    with pytest.raises(ember.EmberError, match=cause):
        ember.load(source)
