import errno
import signal
import subprocess
import sys
import threading
import tomllib

import numpy as np
import pytest
from helpers import Probe, assert_same_bits

import ember
from ember.backends.cpu.backend import NativeSession
from ember.backends.lowering import lower
from ember.experiments import Edits, Zero
from ember.research import Extraction, extract, validate_run
from ember.research.extraction import shards
from ember.research.extraction.samples import Fnv1a
from ember.research.extraction.staging import StagingDir, staging_for

PROMPTS = ["the rain in the hills", "é", "one two three four five six seven"]
MANY = [f"prompt {i}" + " word" * (i % 17) for i in range(300)]


def arrays_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.npy")}


def test_a_shard_is_written_while_the_next_is_computed(model, tmp_path, monkeypatch):
    """The first shard's writing waits for the second shard, which then fails."""
    expected = arrays_of(extract(model, MANY, tmp_path / "whole").path)
    second, started, write = threading.Event(), [], StagingDir.write
    compute_shard = shards.compute_shard

    def computing(task, model, work):
        started.append(work[0].first_row)
        if len(started) == 2:
            second.set()
            raise KeyboardInterrupt
        return compute_shard(task, model, work)

    monkeypatch.setattr(shards, "compute_shard", computing)
    monkeypatch.setattr(StagingDir, "write", lambda *given: second.wait(60) and write(*given))
    with pytest.raises(KeyboardInterrupt):
        extract(model, MANY, tmp_path / "out")
    assert arrays_of(extract(model, MANY, tmp_path / "out").path) == expected
    assert started.count(0) == 1


def test_the_hash_is_fnv1a():
    assert [str(Fnv1a(text))[8:] for text in ("", "foobar")] == [
        "cbf29ce484222325",
        "85944171f73967e8",
    ]


def test_the_originals_run_directory(model, tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text('{"id": "a", "text": "x y"}\n\n{"text": "zz"}\n')
    run = extract(
        model, source, tmp_path / "out", prompt_template="{{text}}: {text}", write_logits=True
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out"]
    for row, prompt in enumerate(["x y: x y", "zz: zz"]):
        alone = model.run(prompt, ["1:after_layer"])
        assert_same_bits(
            np.load(run.path / "layers/layer_0001.npy")[row], alone["1:after_layer"][-1]
        )
        assert_same_bits(np.load(run.path / "logits.npy")[row], alone.logits[0])
    first, second = run.samples()
    assert (first["sample_id"], second["sample_id"], second["input_index"]) == ("a", "2", 2)
    assert second["token_ids"] == model.tokenize("zz: zz")
    lines = "".join(f"{row['sample_id']}\t{Fnv1a(row['prompt'])}\n" for row in (first, second))
    assert run.manifest["sample_order_hash"] == str(Fnv1a(lines))
    assert run.manifest["tensor_contract"]["layers"][1] == {
        "layer_index": 1,
        "layer_name": "layer_0001",
        "path": "layers/layer_0001.npy",
        "shape": [2, 96],
    }
    assert tomllib.loads((run.path / "config.toml").read_text())["layers"] == [0, 1]
    report = validate_run(run.path, require_layers=True)
    assert (report["sample_count"], report["layer_count"], report["logits_present"]) == (2, 2, True)


@pytest.mark.parametrize("position", ["all", "prompt_final", "full_prompt_mean"])
def test_every_site_has_the_bits_of_a_run(tiny_file, tmp_path, position):
    model, edits = ember.load(tiny_file("gemma4")), Edits(Zero("0:heads", heads=[1]))
    options = {"sites": model.sites, "token_position": position, "experiment": edits}
    run = extract(model, PROMPTS, tmp_path / "out", write_logits=True, **options)
    assert run.manifest["experiment"]["firings"] == edits.firings == [3]
    validate_run(run.path)
    for prompt, sample in zip(PROMPTS, run.samples(), strict=True):
        alone, n = model.run(prompt, model.sites, "all", edits), sample["token_count"]
        assert_same_bits(np.array(run["logits"][sample["sample_index"]]), alone.logits[-1])
        for site, values in alone.captures.items():
            if position == "full_prompt_mean":
                without_bos = values[n - len(model.tokenize(prompt, add_bos=False)) :]
                values = without_bos.mean(0, np.float64, keepdims=True).astype(np.float32)
            expected = values if position == "all" else values[-1:]
            actual = np.array(run[site][sample["first_row"] :][: len(expected)])
            unseen = -np.inf if site.stage == "scores" else 0
            assert (actual[..., expected.shape[-1] :] == unseen).all()
            assert_same_bits(actual[..., : expected.shape[-1]].copy(), expected)


@pytest.mark.parametrize(
    ("word", "occurrence", "span"),
    [
        ("he", 1, [7, 9]),
        ("he", 2, [14, 16]),
        ("he", "last", [14, 16]),
        ("he", "n", [14, 16]),
        ("é", None, [4, 6]),
        ("un", None, [18, 20]),
    ],
)
def test_words(model, tmp_path, word, occurrence, span):
    prompt = "the é he and he runs"
    options = {"token_position": "word_mean", "occurrence": occurrence, "sites": ["before_logits"]}
    options["word_parts"] = word == "un"
    run = extract(model, [{"prompt": prompt, "word": word, "n": 2}], tmp_path / "out", **options)
    [sample] = run.samples()
    assert sample["source_byte_span"] == span
    chosen = sample["selected_token_positions"]
    assert model.detokenize(sample["token_ids"][chosen[0] : chosen[-1] + 1]).strip() == word
    rows = model.run(prompt, ["before_logits"], "all")["before_logits"][chosen]
    assert_same_bits(np.array(run["before_logits"][0]), rows.mean(0, np.float64).astype(np.float32))


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("x,zebra", {}, "'zebra' is not in"),
        ("x a,a", {"occurrence": 2}, "occurs 1 time"),
        (",a", {}, "'prompt' is missing"),
        ("a " * 800 + ",a", {}, "do not fit the context of 700"),
        ("a " * 30 + ",a", {"max_seq_len": 20}, "do not fit the context of 20"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_found_before_any_work(model, tmp_path, row, options, message):
    source, probe = tmp_path / "in.csv", Probe(["0:heads"])
    source.write_text("prompt,word\n" + "b a a,a\n" * 50 + row)
    with pytest.raises(ember.EmberError, match=f"in.csv, line 52: .*{message}"):
        options = {"token_position": "word_mean", "occurrence": 1, "experiment": probe} | options
        extract(model, source, tmp_path / "out", **options)
    assert not probe.seen
    assert list(tmp_path.iterdir()) == [source]


def test_it_batches_and_stops_at_the_deepest_layer(model, tmp_path, monkeypatch):
    passes, begin = [], NativeSession.begin

    def watched(self, plan, request, rows):
        [segment] = lower(plan, request).schedule.segments
        passes.append({task.op.layer for wave in segment.waves for task in wave})
        return begin(self, plan, request, rows)

    monkeypatch.setattr(NativeSession, "begin", watched)
    extract(model, PROMPTS, tmp_path / "out", layers=[0])
    assert passes == [{None, 0}]


KILLED = """
import os, signal, sys, ember.research
from ember.research.extraction.staging import StagingDir
write, calls = StagingDir.write, []
def dying(*arguments):
    written = write(*arguments)
    calls.append(1)
    if len(calls) == 5:  # Halfway through the third shard.
        os.kill(os.getpid(), signal.SIGKILL)
    return written
StagingDir.write = dying
ember.research.extract(ember.load(sys.argv[1]), *sys.argv[2:])
"""


def test_a_killed_run_resumes_to_the_same_bytes(model, tmp_path, monkeypatch):
    source, out = tmp_path / "in.txt", tmp_path / "out"
    source.write_text("\n".join(MANY))
    computed, compute = [], shards.compute_shard
    monkeypatch.setattr(shards, "compute_shard", lambda *a: computed.append(1) or compute(*a))
    expected, n_shards = extract(model, source, tmp_path / "whole"), len(computed)

    killed = subprocess.run([sys.executable, "-Pc", KILLED, model.path, source, out])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(ember.EmberError, match="unfinished"):
        validate_run(out)
    with pytest.raises(ember.EmberError, match="differs in arrays"):
        extract(model, source, out, layers=[0])
    computed.clear()
    extract(model, source, out)
    assert len(computed) == n_shards - 2 > 0
    assert arrays_of(out) == arrays_of(expected.path)
    assert not (tmp_path / "out.partial").exists()
    validate_run(out)

    computed.clear()
    assert extract(model, source, out).path == out
    assert not computed


def test_a_full_disk_loses_no_shard(model, tmp_path, monkeypatch):
    write = StagingDir.write

    def full(self, name, first_row, rows):
        if first_row:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, name, first_row, rows)

    with monkeypatch.context() as patch, pytest.raises(ember.EmberError, match=r"No space.*kept"):
        patch.setattr(StagingDir, "write", full)
        extract(model, MANY, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out.partial/done").iterdir()] == ["0"]
    extract(model, MANY, tmp_path / "out")
    assert arrays_of(tmp_path / "out") == arrays_of(extract(model, MANY, tmp_path / "whole").path)


def test_other_peoples_files_are_safe(model, tmp_path):
    extract(model, PROMPTS, tmp_path / "run")
    (tmp_path / "x.partial").mkdir()
    (tmp_path / "x.partial/notes.txt").touch()
    with staging_for(tmp_path / "busy"):
        for out, message in {
            "run": "holds another extraction",
            ".": "already in use",
            "x": "is in the way",
            "busy": "another process",
        }.items():
            with pytest.raises(ember.EmberError, match=message):
                extract(model, ["other"], tmp_path / out)
    assert validate_run(tmp_path / "run")["sample_count"] == 3
    assert (tmp_path / "x.partial/notes.txt").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            "layers/layer_0001.npy",
            lambda b: b[:-1] + bytes([b[-1] ^ 1]),
            "layer_0001.npy has changed",
        ),
        ("layers/layer_0001.npy", lambda b: b[:-4], "cannot be read"),
        ("samples.jsonl", lambda b: b.replace(b"rain", b"ruin"), "line 1 .* wrong prompt_hash"),
        ("positions.jsonl", lambda b: b"".join(b.splitlines(True)[:2]), "ends after 2 rows"),
        ("tokenization.jsonl", lambda b: b"".join(b.splitlines(True)[::-1]), "line 1 .* wrong"),
        ("tokenization.jsonl", lambda b: b"[1]\n", "line 1, is not a JSON object"),
        ("manifest.json", lambda b: b.replace(b'"samples.jsonl', b'"../x'), "leads outside"),
        ("manifest.json", lambda b: b.replace(b'version": 2', b'version": 3'), "schema_version 3"),
        ("checksums.json", lambda b: b"{}", "no checksum"),
    ],
)
def test_validation_finds_damage(model, tmp_path, name, damage, message):
    path = extract(model, PROMPTS, tmp_path / "out").path / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ember.EmberError, match=message):
        validate_run(tmp_path / "out")


@pytest.mark.parametrize("name", ["run/notes.txt", "rows/samples.jsonl", "job.json", ".notes"])
def test_a_folder_that_ember_did_not_mark_is_left_alone(model, tmp_path, name):
    (mine := tmp_path / "out.partial" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(ember.EmberError, match="is in the way"):
        extract(model, PROMPTS, tmp_path / "out")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]
    assert mine.read_text() == "mine"


def test_files_that_are_put_in_embers_folder_are_not_deleted(model, tmp_path):
    names = ["notes.txt", "rows/notes.txt", "done/1st.txt", "run/sites/probe.npy"]
    with staging_for(tmp_path / "out") as staging:
        for name in names:
            (staging.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging.folder / name).write_text("mine")
    validate_run(extract(model, PROMPTS, tmp_path / "out").path)
    left = {str(path.relative_to(staging.folder)) for path in staging.folder.rglob("*.*")}
    assert left == {".ember", *names[:3]}
    assert (tmp_path / "out/sites/probe.npy").read_text() == "mine"


def test_prompts_can_be_left_out(model, tmp_path):
    rows = [{"prompt": "the rain in the hills", "word": "rain"}, {"prompt": "a b", "word": "b"}]
    options = {
        "sites": ["0:heads"],
        "token_position": "word_mean",
        "prompt_template": "Say {prompt}",
    }
    run = extract(model, rows, tmp_path, prompt_hashes_only=True, run_id="a", **options)
    stored = b"".join(path.read_bytes() for path in run.path.glob("*.*"))
    assert not any(word in stored for word in (b"hills", b"rain", b"Say"))
    for sample in run.samples():
        spelling = "prompt", "token_ids", "offsets", "source_value", "source_byte_span"
        assert [sample[key] for key in spelling] == [None] * 5
    assert arrays_of(run.path) == arrays_of(extract(model, rows, tmp_path / "b", **options).path)
    assert Extraction(tmp_path / "a").names == ["0:heads"]
    assert validate_run(tmp_path / "a")["sites"] == ["0:heads"]
    with pytest.raises(ember.EmberError, match="no layers"):
        validate_run(tmp_path / "a", require_layers=True)


@pytest.mark.parametrize(
    ("row", "position"),
    [
        ({"prompt": "x"}, "prompt_final"),
        ({"prompt": "x"}, "full_prompt_mean"),
        ({"prompt": "x y", "word": "x"}, "word_final_subtoken"),
        ({"prompt": "xz y", "word": "xz"}, "word_mean"),
    ],
)
def test_position_0_is_no_vector_of_a_word_or_a_prompt(model, tmp_path, row, position):
    options, site = {"token_position": position, "layers": 1}, "1:after_layer"
    with pytest.raises(ember.EmberError, match=r"samples\[0\].*bos=True.*first_position="):
        extract(model, [row], tmp_path / "refused", **options)
    ids, n = model.tokenize(row["prompt"]), len(row.get("word", "x"))
    run = extract(ember.load(model.path, bos=True), [row], tmp_path / "bos", **options)
    rows = model.run([model.tokenizer.bos_id, *ids], [site])[site][1 : n + 1]
    assert_same_bits(np.array(run[site][0]), rows.mean(0, np.float64).astype("f4"))
    run = extract(model, [row], tmp_path / "asked", first_position="included", **options)
    rows = model.run(ids, [site])[site][:n]
    assert_same_bits(np.array(run[site][0]), rows.mean(0, np.float64).astype("f4"))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_words_rows_alone_have_the_same_bits(tiny_file, tmp_path, backend):
    model, edits = ember.load(tiny_file("gemma4"), backend=backend), Edits(Zero("0:heads", heads=1))
    sites = [site for site in model.sites if site.layer is not None and all(model.site_shape(site))]
    rows = [{"prompt": f"{'a ' * n}xyz b", "word": "xyz"} for n in (0, 300, 2)]
    for experiment in (None, edits):
        options = {"sites": sites, "token_position": "word_mean", "experiment": experiment}
        run = extract(model, rows, tmp_path / str(bool(experiment)), **options)
        for i, sample in enumerate(run.samples()):
            alone = model.run(sample["prompt"], sites, experiment=experiment)
            for site in sites:
                mean = alone[site][sample["selected_token_positions"]].mean(0, np.float64)
                np.testing.assert_allclose(
                    run[site][i], mean.astype("f4"), 0, 1e-5 * (backend != "native")
                )
