"""A replay fails on a change to any stored value, but for those of the machine or the time."""

import copy
import json
import random
from pathlib import Path

import pytest
from result_cases import BACKGROUND, CASES, CLEAN

import ember
from ember.records.documents import is_altered, with_checksum
from ember.research import SAE, load_result, replay, survey_features

PINNED = Path(__file__).parents[1] / "pinned"
# The list in docs/audit.md.
UNCHECKED = {
    *("created_at_unix", "prefill_seconds", "decode_seconds", "path", "ember_version", "source"),
    *("compiler", "cpu_level", "cpu_features_detected", "threads", "device"),
    *("rayon_current_num_threads", "rayon_num_threads_env"),
}
JOBS = CASES | {
    "survey": lambda m: survey_features(m, CLEAN, n_examples=1, add_bos=False),
    "run": lambda m: m.run("the rain", experiment=BACKGROUND, record=True).manifest,
    "completion": lambda m: (
        m.complete("in", 2, ember.SamplerChain(1).top_k(9), ["zz"], record=True).manifest
    ),
}


@pytest.fixture(scope="module")
def models():
    tuned = ember.load(PINNED / "llama.gguf", threads=1).with_adapter(PINNED / "lora")
    return ember.load(PINNED / "gpt2.gguf", threads=1), tuned.splice(SAE.load(PINNED / "sae-topk"))


def leaves(value, draw, keys=()):
    """The keys that lead to each leaf. One entry that is drawn stands for a list or a table."""
    if not (value and isinstance(value, dict | list)):
        yield keys
        return
    inner = list(value) if isinstance(value, dict) else list(range(len(value)))
    if isinstance(value, list) or keys[-1:] in (("tokens",), ("gguf_metadata",), ("tensor_crc32",)):
        inner = [draw.choice(inner)]
    for key in inner:
        if key not in UNCHECKED:
            yield from leaves(value[key], draw, (*keys, key))


def another(leaf):
    if isinstance(leaf, str):  # A hash or a base64 text stays valid.
        return ("1" if leaf[:1] == "0" else "0") + leaf[1:]
    return (
        (not leaf) if isinstance(leaf, bool) else leaf + 1 if isinstance(leaf, int | float) else 1
    )


def changed(document, keys, deletes):
    holder = document = copy.copy(document)
    for key in keys[:-1]:
        holder[key] = copy.copy(holder[key])
        holder = holder[key]
    if deletes:
        del holder[keys[-1]]
    else:
        holder[keys[-1]] = another(holder[keys[-1]])
    return document


def passes(document, path, model):
    path.write_text(json.dumps(document))
    try:
        return replay(path, model).ok
    except ember.EmberError:
        return False


@pytest.mark.filterwarnings("ignore:the SAE")
@pytest.mark.parametrize("job", JOBS)
def test_no_leaf_can_be_changed_or_deleted(job, models, tmp_path):
    model, path, draw = models[job in ("survey", "run")], tmp_path / "r.json", random.Random(job)
    JOBS[job](model).save(path)
    document = json.loads(path.read_text())
    assert passes(document, path, model)
    every = [keys for keys in leaves(document, draw) if keys != ("content_sha256",)]
    for keys in every:
        assert is_altered(changed(document, keys, True)), keys
        assert is_altered(changed(document, keys, False)), keys
    for keys in [("content_sha256",), draw.choice(every)]:
        assert not passes(changed(document, keys, draw.random() < 0.5), path, model), keys

    # What was computed is computed again, so a new checksum hides no change to it.
    computed = [keys for keys in every if keys[0] in ("values", "result") and "timings" not in keys]
    for keys in draw.sample(computed, 4):
        is_optional = keys[-1] in ("thought", "answer")  # Version 1 lacks them.
        forged = with_checksum(changed(document, keys, draw.random() < 0.5 and not is_optional))
        assert not passes(forged, path, model), keys


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("survey", lambda d: d["values"]["doubts"].clear(), "values.doubts"),
        ("runs", lambda d: d["values"]["items"][0].update(chunks=[[0, 3]]), "items[0].chunks"),
        ("runs", lambda d: d["values"]["items"][1].update(chunks=[]), "items[1].chunks"),
        ("survey", lambda d: d["saes"][0].update(n_features=9), "saes[0].n_features"),
        ("patch", lambda d: d["model"]["info"].update(name="x"), "model.info"),
        ("patch", lambda d: d["model"]["gguf_metadata"].popitem(), "model.gguf_metadata"),
        ("patch", lambda d: d["tokenizer"].update(sha256="0" * 64), "tokenizer.sha256"),
        ("patch", lambda d: d["model"].update(file_size_bytes=1), "model.file_size_bytes"),
    ],
)
def test_a_file_without_a_checksum_is_checked_too(name, change, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(PINNED)
    change(document := json.loads(Path(f"results/{name}.json").read_text()))
    (tmp_path / "r.json").write_text(json.dumps(document))
    assert cause in replay(tmp_path / "r.json").causes[0]


def test_chunks_that_are_cut_elsewhere_fail_even_after_loading(models, tmp_path):
    models[0].run_batch([["the", " rain"]]).save(path := tmp_path / "r.json")
    assert replay(path).ok
    [item] = (document := json.loads(path.read_text()))["values"]["items"]
    item["chunks"] = [[0, len(item["tokens"])]]
    path.write_text(json.dumps(document))
    for given in (path, load_result(path)):
        assert "has been changed since it was made" in replay(given, sample=1).causes[0]


def test_another_machine_time_or_json_writer_changes_nothing(models, tmp_path):
    JOBS["completion"](models[0]).save(path := tmp_path / "r.json")
    document = json.loads(path.read_text())
    document["runtime"] |= {"threads": 64, "cpu_level": "neon", "ember_version": "9"}
    document["execution"]["temperature"] = 1  # It was 1.0.
    assert passes(dict(reversed(document.items())) | {"created_at_unix": 5}, path, None)
