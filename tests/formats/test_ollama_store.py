"""Models that Ollama has pulled, in a folder that is laid out as its own."""

import json
import pickle
import shutil

import pytest
import samples
import tiny
from helpers import assert_same_bits, rewrite
from local_ollama import LIBRARY, pull

import ember
from ember import EmberError, research
from ember.api.access import reader_of
from ember.formats import ollama_store

ADAPTER = tiny.FROZEN / "adapter-llama.gguf"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    monkeypatch.setenv("EMBER_CACHE", str(tmp_path / "cache"))  # It notes where files were.
    monkeypatch.chdir(tmp_path)
    return tmp_path / "store"


@pytest.fixture(scope="module")
def other(tiny_file):
    return ember.load(tiny_file("gpt2"))


def logits(model):
    return model.run(tiny.IDS[:9]).logits


def test_names(store, model, other):
    pull(store, f"{LIBRARY}/m.2/latest", model=model.path, params="{}", license="MIT", draft="")
    pull(store, f"{LIBRARY}/m.2/1b-q4_K_M", model=other.path)
    pull(store, "localhost:5000/me/m/v1", model=other.path)
    for name in ("m.2", "M.2:Latest", "ollama://m.2", f"{LIBRARY}/m.2"):
        assert ember.load(name).sha256 == model.sha256
    for name in ("m.2:1b-q4_k_m", "localhost:5000/me/m:v1"):
        assert ember.load(name).sha256 == other.sha256
    shutil.copy(other.path, "m.2")  # An existing path wins.
    assert ember.load("m.2").sha256 == other.sha256 != ember.load("ollama://m.2").sha256
    with pytest.raises(EmberError, match="runs as it is stored"):
        ember.load("m.2:latest", type="q8_0")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("qwen3", r"no qwen3:latest in .*store\. It has qwen3:0\.6b\. Run `ollama pull qwen3:lat"),
        ("qwen3:8b", r"It has qwen3:0\.6b\. "),
        ("gema3:1b", r"No such file.*It has gemma3:1b\. "),
        ("ollama://me/qwen3:0.6b", r"no me/qwen3:0\.6b"),
        ("ollama://../qwen3", "is not a name of Ollama's"),
        ("own.gguf", "No such file or directory$"),
    ],
)
def test_a_name_that_is_not_pulled(store, model, name, cause):
    for each in ("qwen3/0.6b", "gemma3/1b", "own.gguf/latest"):
        pull(store, f"{LIBRARY}/{each}", model=model.path)
    with pytest.raises(EmberError, match=cause):
        ember.load(name)


def test_the_users_folder_and_the_services(tmp_path, monkeypatch, model, other):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama_store, "_SERVICE_FOLDER", service := tmp_path / "service")
    for name, file in (("own", model), ("same", model), ("both", model)):
        pull(tmp_path / ".ollama/models", f"{LIBRARY}/{name}/latest", model=file.path)
    for name, file in (("served", other), ("same", model), ("both", other)):
        pull(service, f"{LIBRARY}/{name}/latest", model=file.path)
    found = [ember.load(name).sha256 for name in ("own", "same", "served")]
    assert found == [model.sha256, model.sha256, other.sha256]
    with pytest.raises(EmberError, match=r"and another in .*service.*set OLLAMA_MODELS"):
        ember.load("both")


def test_what_ember_cannot_run_as_ollama_would(store, model, other):
    for cause, config, layers in (
        ("runs on a remote server", {"remote_host": "https://ollama.com:443"}, {}),
        ("stored as safetensors", {}, {"tensor": "", "json": "{}"}),
        ("layer of the kind 'steering'", {}, {"model": model.path, "steering": ""}),
        ("2 model files", {}, {"model": [model.path, other.path]}),
        ("not a GGUF file", {}, {"model": model.path, "adapter": "algg"}),
    ):
        manifest = pull(store, f"{LIBRARY}/m/latest", config, **layers)
        with pytest.raises(EmberError, match=cause):
            ember.load("m")
    (store / "blobs" / f"sha256-{model.sha256}").unlink()
    with pytest.raises(EmberError, match=r"lacks the file .*ollama pull m:latest"):
        ember.load("m")
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": str(model.path)}
    for layers in ([layer], [3], "many"):
        manifest.write_text(json.dumps({"layers": layers}))
        with pytest.raises(EmberError, match="damaged"):
            ember.load("m")


def test_an_adapter_is_applied_and_replayed_once(store, model, cli, tmp_path):
    pull(store, f"{LIBRARY}/tuned/latest", model=model.path, adapter=ADAPTER)
    tuned, expected = ember.load("tuned"), model.with_adapter(ADAPTER)
    assert_same_bits(logits(tuned), logits(expected))
    manifest = tuned.run(tiny.IDS[:9], record=True).manifest
    assert "ollama_name" not in manifest.data["model"]  # That name is not the file's alone.
    assert research.replay(manifest).ok
    assert research.replay(manifest, "tuned").ok
    assert not research.replay(model.run(tiny.IDS[:9], record=True).manifest, "tuned").ok

    (tmp_path / "rows.jsonl").write_text('{"prompt": "the rain"}\n')
    research.extract(tuned, "rows.jsonl", "first", layers=1)
    again = "extract", "--config", "first/config.toml", "-m", "tuned", "--out", "second"
    assert cli(*again, prefix=())[0] == 0
    assert len(json.loads((tmp_path / "second/manifest.json").read_text())["adapters"]) == 1


def test_a_projector_comes_along_if_ember_runs_it(store, seeing_files, seeing, tmp_path):
    pull(store, f"{LIBRARY}/sees/latest", model=seeing_files[0], projector=seeing_files[1])
    prompt = [ember.Image(samples.noise_picture(20, 20)), "the"]
    assert_same_bits(ember.load("sees").run(prompt).logits, seeing.run(prompt).logits)
    unknown = rewrite(seeing_files[1], tmp_path / "p.gguf", {"clip.projector_type": "mlp"})
    pull(store, f"{LIBRARY}/llava/latest", model=seeing_files[0], projector=unknown)
    with pytest.raises(EmberError, match="needs the model's projector"):
        ember.load("llava").run(prompt)
    with pytest.raises(EmberError, match="unsupported projector type 'mlp'"):
        ember.load("llava", mmproj="llava")


def test_a_format_that_only_ollama_has(store, model, cli):
    pull(store, f"{LIBRARY}/base/latest", model=model.path, template="{{ .Prompt }}")
    pull(store, f"{LIBRARY}/go/latest", model=model.path, template="Q: {{ .Prompt }}")
    pull(store, f"{LIBRARY}/built/in", {"renderer": "gemma4"}, model=model.path)
    assert cli("-i", "-n", 1, prefix=("-m", "base"), stdin=b"Hi\n")[0] == 0
    for name in ("go", "built:in"):
        code, _, err = cli("-i", "-n", 1, prefix=("-m", name), stdin=b"Hi\n")
        assert (code, "--chat-template-file" in err) == (1, True)
        assert ember.load(name).complete("Hi", 1).tokens


def test_a_base_model_of_gemma_3_is_not_taken_for_a_chat_model(store, tiny_file, tmp_path):
    path = rewrite(tiny_file("gemma3"), tmp_path / "m.gguf", {"gemma3.mm.tokens_per_image": 256})
    pull(store, f"{LIBRARY}/base/latest", model=path, template="{{ .Prompt }}")
    pull(store, f"{LIBRARY}/tuned/latest", model=path, template="{{ .Messages }}")
    assert [reader_of(ember.load(name)).is_for_chats for name in ("base", "tuned")] == [False, True]


def test_a_chat_is_not_run_without_what_ollama_would_add(store, model, tmp_path):
    template = (
        "{% if messages[0].role != 'system' %}system: Be kind.{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    )
    path = rewrite(model.path, tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    pull(store, f"{LIBRARY}/usual/latest", model=path, system="Be kind.")
    pull(store, f"{LIBRARY}/mario/latest", model=path, system="Be Mario.")
    pull(store, f"{LIBRARY}/shots/latest", model=path, messages=json.dumps(HELLO))
    plain, mario = ember.load(path), pickle.loads(pickle.dumps(ember.load("mario")))
    assert ember.load("usual").tokenize_chat(HELLO) == plain.tokenize_chat(HELLO)
    with pytest.raises(EmberError, match=r"the system prompt 'Be Mario\.'"):
        mario.tokenize_chat(HELLO)
    own = [{"role": "system", "content": "Be Luigi."}, *HELLO]
    assert mario.tokenize_chat(own) == plain.tokenize_chat(own)
    with pytest.raises(EmberError, match="with stored messages"):
        ember.load("shots").tokenize_chat(own)


def test_a_record_names_the_model_and_finds_it_by_its_hash(store, model, other, monkeypatch, cli):
    for tag in ("latest", "1b"):
        pull(store, f"{LIBRARY}/m/{tag}", model=model.path)
    assert cli("-p", "the", "-n", 2, "--write-run-manifest", "run.json", prefix=("-m", "m"))[0] == 0
    research.logit_lens(ember.load("m"), "the rain").save("lens.json")
    assert ember.Manifest.load("run.json").data["model"]["ollama_name"] == "m:1b"
    assert research.load_result("lens.json").origin.model.flags() == ["--model", "ollama://m:1b"]

    pull(store, f"{LIBRARY}/m/1b", model=other.path)  # The name moves on, and so does the folder.
    monkeypatch.setenv("OLLAMA_MODELS", str(moved := store.rename(store.with_name("moved"))))
    assert [cli("replay", file, prefix=())[0] for file in ("run.json", "lens.json")] == [0, 0]
    assert cli("replay", "run.json", "-m", "m:1b", prefix=())[0] != 0
    (moved / "blobs" / f"sha256-{model.sha256}").unlink()
    assert "ollama pull m:1b" in cli("replay", "run.json", prefix=())[2]
