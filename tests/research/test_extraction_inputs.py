"""Samples in the forms that researchers have them, and runs that cannot be trusted."""

import json

import numpy as np
import pytest
from helpers import Probe

import ember
from ember.experiments import ActivationStats, Edits, Zero
from ember.research import extract, steering_vector, validate_run
from ember.research.extraction import shards

MANY = [f"prompt {i}" + " word" * (i % 17) for i in range(150)]
COLUMNS = {"id": ["x", "y"], "prompt": ["the rain", "in the hills"]}


class Frame:
    """What ember needs of a DataFrame, and its trap: a loop gives the columns' names."""

    def __init__(self, columns):
        self.columns, self._cells = list(columns), columns

    def __iter__(self):
        return iter(self.columns)

    def __getitem__(self, name):
        return np.array(self._cells[name], object)


@pytest.mark.parametrize("table", [COLUMNS, Frame(COLUMNS)])
def test_a_table_gives_its_rows_or_an_error(model, tmp_path, table):
    samples = extract(model, table, tmp_path / "out").samples()
    assert [(s["sample_id"], s["prompt"]) for s in samples] == [
        *zip(*COLUMNS.values(), strict=True)
    ]
    for call in (model.run_batch, model.run, lambda t: steering_vector(model, t, ["a", "b"])):
        with pytest.raises(ember.EmberError, match="give one column"):
            call(table)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({"prompt": "one row"}, "put a single row in a list"),
        ({"prompt": ["a"], "id": [1, 2]}, "differ in length"),
        ({0: ["a"]}, "a name of its own"),
        ({"prompt": ["a", float("nan")]}, r"samples\[1\]: the field 'prompt' is missing or empty"),
        ([{"prompt": np.float32("nan")}], "missing or empty"),
        ([{"prompt": b"abc"}], "must be text or a number"),
        ([{"prompt": np.array([1.5, 2])}], "must be text or a number"),
        (b"abc", "must be a path or a list"),
    ],
)
def test_cells_that_are_no_prompts(model, tmp_path, samples, message):
    with pytest.raises(ember.EmberError, match=message):
        extract(model, samples, tmp_path / "out")


def test_bytes_are_not_token_ids(model):
    with pytest.raises(ember.EmberError, match="decode it"):
        steering_vector(model, b"abc", "abd")


def span_of(model, out, prompt, word, **options):
    row = {"prompt": prompt, "word": word}
    [sample] = extract(model, [row], out, token_position="word_mean", **options).samples()
    return sample["source_byte_span"]


@pytest.mark.parametrize(
    ("prompt", "word", "span"),
    [
        ("कमी से कम", "कम", [17, 23]),
        ("cafe\u0301 or cafe", "cafe", [10, 14]),
        ("mi\u200cravam mi", "mi", [11, 13]),
        ("ha-a-a", "a-a", [3, 6]),
    ],
)
def test_marks_and_joiners_belong_to_a_word(model, tmp_path, prompt, word, span):
    assert span_of(model, tmp_path / "out", prompt, word) == span


def test_a_part_of_a_word_is_taken_only_with_a_warning_or_leave(model, tmp_path):
    case = "He read the book", "he"
    with pytest.warns(UserWarning, match="inside a longer one.*word_parts=True"):
        assert span_of(model, tmp_path / "warned", *case) == [9, 11]
    assert span_of(model, tmp_path / "allowed", *case, word_parts=True) == [9, 11]
    with pytest.raises(ember.EmberError, match="only a part of a word"):
        span_of(model, tmp_path / "refused", *case, word_parts=False)


def test_repeated_ids_are_kept_with_a_warning(model, tmp_path):
    with pytest.warns(UserWarning, match=r"1 sample\(s\) have the id of an earlier one"):
        run = extract(model, {"id": [1, 2, 1], "prompt": [*"abc"]}, tmp_path / "out")
    assert len(run["0:after_layer"]) == 3


def test_repeated_flags_add_up(cli, model, tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    flags = "--layers", 0, "--layers", 1, "--sites", "0:key", "--sites", "1:key"
    files = "-m", model.path, "--samples", "in.txt", "--out", "o"
    assert cli("extract", *files, *flags, prefix=())[0] == 0
    assert len(validate_run(tmp_path / "o")["sites"]) == 4


@pytest.fixture
def computed(monkeypatch):
    """The first sample of each shard that is computed. It fails once it has `limit` of them."""

    class Log(list):
        limit = None

    log, compute = Log(), shards.compute_shard

    def counted(task, model, shard):
        if len(log) == log.limit:
            raise KeyboardInterrupt
        log.append(shard[0].first_sample)
        return compute(task, model, shard)

    monkeypatch.setattr(shards, "compute_shard", counted)
    return log


def interrupt(computed, *arguments, **options):
    computed.clear()
    computed.limit = 2
    with pytest.raises(KeyboardInterrupt):
        extract(*arguments, **options)
    computed.clear()
    computed.limit = None


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[200] ^= 1
    path.write_bytes(data)


def drop_hashes(path):
    notes = json.loads(path.read_text())
    del notes["written"]
    path.write_text(json.dumps(notes))


ARRAY = "run/layers/layer_0001.npy"


@pytest.mark.parametrize(
    ("name", "damage", "n_kept"),
    [
        (ARRAY, lambda path: path.write_bytes(path.read_bytes()[:300]), 0),
        (ARRAY, lambda path: path.unlink(), 0),
        (ARRAY, flip_a_bit, 1),
        ("run/tokenization.jsonl", lambda path: path.write_text(""), 2),
        ("done/0", lambda path: path.write_text("{"), 1),
        ("done/0", drop_hashes, 1),  # As 0.4.0 wrote it.
    ],
)
def test_a_resume_does_damaged_shards_again(model, tmp_path, computed, name, damage, n_kept):
    expected, n_shards = extract(model, MANY, tmp_path / "whole"), len(computed)
    interrupt(computed, model, MANY, tmp_path / "out")
    damage(tmp_path / "out.partial" / name)
    run = extract(model, MANY, tmp_path / "out")
    assert len(computed) == n_shards - n_kept
    assert all(run[site].tobytes() == expected[site].tobytes() for site in expected.names)
    assert validate_run(run.path)["status"] == "pass"


def test_a_finished_run_is_checked_before_it_is_reused(model, tmp_path, capsys):
    extract(model, ["a"], tmp_path / "out")
    extract(model, ["a"], tmp_path / "out")
    assert capsys.readouterr().err.count("is reused") == 1
    (tmp_path / "out/layers/layer_0001.npy").unlink()
    with pytest.raises(ember.EmberError, match=r"layer_0001\.npy is missing"):
        extract(model, ["a"], tmp_path / "out")


def test_an_extraction_is_one_call(model, tmp_path):
    stats, probe = ActivationStats(), Probe(["0:heads"])
    extract(model, MANY, tmp_path / "probe", experiment=probe)
    assert {int(n) for event, _ in probe.seen for n in event.sequences} == set(range(len(MANY)))
    extract(model, MANY[:40], tmp_path / "stats", experiment=stats)
    expected = ActivationStats()
    model.run_batch(MANY[:40], logits="none", experiment=expected)
    assert len(stats.records) == len(expected.records) >= 40
    with pytest.warns(UserWarning, match="ended before position 12"):
        extract(model, MANY[:9], tmp_path / "edit", experiment=Edits(Zero("0:key", positions=12)))


def test_an_experiment_without_parameters_is_never_reused_or_resumed(model, tmp_path, computed):
    def times(factor):
        return Probe(["0:after_mlp"], lambda _, values: np.multiply(values, factor, out=values))

    expected = extract(model, MANY, tmp_path / "whole", experiment=times(10))
    with pytest.raises(ember.EmberError, match=r"no parameters\(\)"):
        extract(model, MANY, tmp_path / "whole", experiment=times(0))
    interrupt(computed, model, MANY, tmp_path / "out", experiment=times(0))
    run = extract(model, MANY, tmp_path / "out", experiment=times(10))
    assert run["1:after_layer"].tobytes() == expected["1:after_layer"].tobytes()
