"""Samples in the forms that researchers have them, and runs that cannot be trusted."""

import numpy as np
import pytest
from helpers import Probe

import ember
from ember.experiments import ActivationStats, Edits, Scale, Zero
from ember.research import extract, steering_vector, validate_run
from ember.research.extraction import shards

MANY = [f"prompt {i}" + " word" * (i % 17) for i in range(14)]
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
        (
            {"prompt": ["a b", float("nan")]},
            r"samples\[1\]: the field 'prompt' is missing or empty",
        ),
        ([{"prompt": np.float32("nan")}], "missing or empty"),
        ([{"prompt": b"abc"}], "must be text or a number"),
        ([{"prompt": np.array([1.5, 2])}], "must be text or a number"),
        (b"abc", "must be a path or a list"),
        ({"prompt": ["[5, 6]"]}, "may be token ids or text"),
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


def test_a_part_of_a_word_is_taken_only_if_asked_for(model, tmp_path):
    case = "He read the book", "he"
    with pytest.raises(ember.EmberError, match=r"only a part of a word.*word_parts=True"):
        span_of(model, tmp_path / "refused", *case)
    assert span_of(model, tmp_path / "allowed", *case, word_parts=True) == [9, 11]
    assert span_of(model, tmp_path / "quoted", 'Say "no".', "no") == [5, 7]


def test_a_word_that_occurs_twice_needs_an_occurrence(model, tmp_path):
    with pytest.raises(ember.EmberError, match="'a' occurs 2 times: give the occurrence"):
        span_of(model, tmp_path / "out", "x a b a", "a")


def test_repeated_ids_are_refused_unless_the_rows_are_numbered(model, tmp_path):
    samples = {"id": [2, 1, 1], "prompt": ["x y", "y z", "z x"]}
    with pytest.raises(ember.EmberError, match="2 samples have the id '1'"):
        extract(model, samples, tmp_path / "out")
    run = extract(model, samples, tmp_path / "out", sample_id_field="")
    assert [sample["sample_id"] for sample in run.samples()] == ["0", "1", "2"]
    assert run.field("id") == [2, 1, 1]


def test_the_items_of_an_array_on_one_line_have_ids_of_their_own(model, tmp_path):
    (tmp_path / "in.json").write_text('["x y", "y z"]')
    run = extract(model, tmp_path / "in.json", tmp_path / "out")
    assert [sample["sample_id"] for sample in run.samples()] == ["0", "1"]


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        ("the, rain ", "{a} {b}", "the rain"),
        ("the, rain ", "{a}{b}", "the rain"),
        ("the,rain", "Q: {a} {b}\n", "Q: the rain\n"),
        ("the,rain", " {b}", " rain"),
    ],
)
def test_spaces_around_a_cell_are_dropped_unless_they_part_two_words(
    model, tmp_path, row, template, expected
):
    (source := tmp_path / "in.csv").write_text(f"a,b\n{row}\n")
    run = extract(model, source, tmp_path / "out", prompt_template=template, token_position="all")
    assert [sample["prompt"] for sample in run.samples()] == [expected]


def test_a_space_before_a_templates_mark_may_be_stray(model, tmp_path):
    (source := tmp_path / "in.csv").write_text("a\nthe rain \n")
    with pytest.raises(ember.EmberError, match=r"line 2: .* may be stray or meant"):
        extract(model, source, tmp_path / "out", prompt_template="{a}.")


def test_a_field_that_is_always_null_may_be_kept(model, tmp_path):
    run = extract(model, [{"prompt": "the rain", "label": None}], tmp_path, keep_fields=["label"])
    assert run.field("label") == [None]


def test_a_uuid_spells_no_prompt(model, tmp_path):
    row = {"id": "3be9a1f2-0013-4ad7-be11-9c3f5e7a1b2d", "prompt": "to be"}
    run = extract(model, [row], tmp_path, prompt_hashes_only=True)
    assert next(run.samples())["sample_id"] == row["id"]


def test_repeated_flags_add_up(cli, model, tmp_path):
    (tmp_path / "in.txt").write_text("a b\n")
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
    monkeypatch.setattr(shards, "SHARD_TOKENS", 64)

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


ARRAY = "run/layers/layer_0001.npy"


@pytest.mark.parametrize(
    ("name", "damage", "n_kept"),
    [
        (ARRAY, lambda path: path.write_bytes(path.read_bytes()[:300]), 0),
        (ARRAY, lambda path: path.unlink(), 0),
        (ARRAY, flip_a_bit, 1),
        ("run/tokenization.jsonl", lambda path: path.write_text(""), 2),
        ("done/0", lambda path: path.write_text("{"), 1),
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
    extract(model, ["a b"], tmp_path / "out")
    extract(model, ["a b"], tmp_path / "out")
    assert capsys.readouterr().err.count("is reused") == 1
    (tmp_path / "out/layers/layer_0001.npy").unlink()
    with pytest.raises(ember.EmberError, match=r"layer_0001\.npy is missing"):
        extract(model, ["a b"], tmp_path / "out")


def test_an_extraction_is_one_call(model, tmp_path):
    stats, probe = ActivationStats(), Probe(["0:heads"])
    extract(model, MANY, tmp_path / "probe", experiment=probe)
    assert {int(n) for event, _ in probe.seen for n in event.sequences} == set(range(len(MANY)))
    extract(model, MANY, tmp_path / "stats", experiment=stats)
    expected = ActivationStats()
    model.run_batch(MANY, logits="none", experiment=expected)
    assert len(stats.records) == len(expected.records) >= len(MANY)
    with pytest.raises(ember.EmberError, match="position 12"):
        extract(model, MANY[:9], tmp_path / "edit", experiment=Edits(Zero("0:key", positions=12)))


def test_an_observer_sees_every_sample_of_a_run_that_was_begun_or_done(model, tmp_path, computed):
    expected = ActivationStats()
    extract(model, MANY, tmp_path / "whole", experiment=expected)
    interrupt(computed, model, MANY, tmp_path / "out", experiment=ActivationStats())
    for _ in range(2):
        extract(model, MANY, tmp_path / "out", experiment=(stats := ActivationStats()))
        assert len(stats.records) == len(expected.records)
    assert not (tmp_path / "out.partial").exists()


def hook_times(factor):
    return ember.hook("0:after_mlp", lambda _, values: values * factor, parameters={})


class Mine(Scale):
    pass


@pytest.mark.parametrize("code", [hook_times(2), Mine("0:after_mlp", 2)])
def test_a_run_under_the_users_code_is_never_reused_without_a_key(model, tmp_path, code):
    extract(model, MANY[:2], tmp_path / "out", experiment=code)
    with pytest.raises(ember.EmberError, match="checkpoint_key"):
        extract(model, MANY[:2], tmp_path / "out", experiment=code)


def test_a_run_under_the_users_code_resumes_only_with_its_key(model, tmp_path, computed):
    site, keyed = "1:after_layer", {"experiment": hook_times(10), "checkpoint_key": "v1"}
    expected, n_shards = extract(model, MANY, tmp_path / "whole", **keyed), len(computed)
    interrupt(computed, model, MANY, tmp_path / "bare", experiment=hook_times(0))
    run = extract(model, MANY, tmp_path / "bare", experiment=hook_times(10))
    assert run[site].tobytes() == expected[site].tobytes()
    interrupt(computed, model, MANY, tmp_path / "out", **keyed)
    for _ in range(2):
        with pytest.raises(ember.EmberError, match="differs in checkpoint_key"):
            extract(model, MANY, tmp_path / "out", **keyed | {"checkpoint_key": "v2"})
        run = extract(model, MANY, tmp_path / "out", **keyed)
        assert (len(computed), run[site].tobytes()) == (n_shards - 2, expected[site].tobytes())
