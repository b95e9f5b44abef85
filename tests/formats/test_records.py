import csv
import json
import random
import warnings

import pytest

import ember
from ember.formats.records import read_records
from ember.formats.tables import write_csv

ROWS = [("a, b", "é"), ('say "hi"', "1")]
FORMS = {
    "clean.csv": 'prompt,word\n"a, b",é\n"say ""hi""",1\n',
    "excel.CSV": '\ufeffPrompt;WORD;\r\na, b;é;\r\n;;\r\n"say ""hi""";1;\r\n\r\n',
    "titled.csv": 'sep=,\nMy stimuli, 2026\n\nword,prompt\né,"a, b"\n1,"say ""hi"""',
    "spaced.csv": 'word, prompt\né, "a, b"\n1, "say ""hi"""\n',
    "trailing.csv": 'prompt,word\n"a, b",é,\n"say ""hi""",1,,\n',
    "tabs.txt": 'prompt\tword\ra, b\té\rsay "hi"\t1\r',
    "rows.jsonl": '{"Prompt": "a, b", "word": "é"}\r\n\r\n{"prompt": "say \\"hi\\"", "word": 1}',
    "rows.txt": '{"prompt": "a, b", "word": "é"}\n{"prompt": "say \\"hi\\"", "word": "1"}\n',
    "array.json": '[\n {"prompt": "a, b", "word": "é"},\n {"prompt": "say \\"hi\\"", "word": 1}\n]',
}


def read(tmp_path, name, text, needed=("prompt", "word"), form=None):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [tuple(map(row.text, needed)) for row in read_records(tmp_path / name, needed, form)]


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == ROWS


def test_plain_lines_and_single_columns(tmp_path):
    expected = [(" a, b",), ("c; d",)]
    assert read(tmp_path, "p.txt", "\ufeff a, b \r\n\r\nc; d", ["prompt"]) == expected
    assert read(tmp_path, "p.csv", 'Prompt\n" a, b"\nc; d\n', ["prompt"]) == expected
    assert read(tmp_path, "p.txt", "prompt\nx", ["prompt"], "lines") == [("prompt",), ("x",)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,word\nx,y\n\na, b,c\n", "line 4: 3 cells under 2 columns"),
        ("a.csv", 'prompt,word\n"x\ny",z\n"open,y\nx,y\n', "line 4: check its quotes"),
        ("a.csv", "Title\nprompt,word\nx,\n", "line 3: the field 'word' is missing"),
        ("a.csv", "text,word\nx,y\n", "no header row with the column.s. prompt, word"),
        ("a.csv", "prompt,word,Word\nx,y,z\n", "two columns are named 'word'"),
        ("a.csv", "prompt,word\n", "no rows"),
        ("a.csv", "prompt,word\né,x\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "x", "word": "y"}\n\n{"prompt": \n', "line 3: not JSON"),
        ("a.csv", "prompt,word,notes\nYes, she did,did,\n", "line 2: 4 cells under 3 columns"),
        ("a.tsv", 'prompt\tword\n"Go\ta\nb\tb\nc\tnow"\nd\td\n', "line 2: a quotation.* line 4"),
        ("a.csv", "prompt,word\nx,y\n".encode("utf-16-le"), "line 1, has NUL.*UTF-8"),
        ("a.jsonl", '{"prompt": "x", "word": "y", "prompt": "z"}', "'prompt' stands twice"),
        ("a.jsonl", '{"prompt": NaN, "word": "y"}', "'prompt' is missing or empty"),
        ("a.jsonl", "3\n", "line 1: expected a JSON object"),
        ("a.jsonl", '{"prompt": ["x"], "word": "y"}', "line 1: .* must be text"),
        (
            "a.json",
            '[{"prompt": "x", "word": "y"},\n\n {"prompt": "x"}]',
            "line 3: the field 'word'",
        ),
    ],
)
def test_bad_rows_are_named(tmp_path, name, text, message):
    with pytest.raises(ember.EmberError, match=message):
        read(tmp_path, name, text)


def test_a_cell_that_equals_its_columns_name_is_a_sample(tmp_path):
    assert read(tmp_path, "w.csv", "word\ncat\nword\ndog\n", ["word"]) == [
        ("cat",),
        ("word",),
        ("dog",),
    ]


@pytest.mark.parametrize(
    ("name", "text", "expected", "doubt"),
    [
        ("a.csv", "prompt,word\na,b\nprompt,word\nc,d\n", [("a", "b"), ("c", "d")], "3: .*header"),
        ("a.csv", 'word,prompt\na,"b\nc,d"\n', [("b\nc,d", "a")], "2: .*one cell"),
        ("a.tsv", 'prompt\tword\n"Go"\tb\n', [("Go", "b")], "2: .*part of its text"),
    ],
)
def test_rows_with_two_readings_are_warned_of(tmp_path, name, text, expected, doubt):
    with pytest.warns(UserWarning, match=doubt) as caught:
        assert read(tmp_path, name, text) == expected
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([{"prompt": "a"}], indent=2), "looks like JSON.*input_format"),
        (json.dumps({"prompt": "a"}, indent=2), "looks like JSON.*input_format"),
        ('["a", "b"]', "looks like JSON.*input_format"),
        ("1\tThe cat\n2\tThe dog\n", "looks like a table.*input_format"),
        ("a\nb\0c\n", "line 2, has NUL"),
    ],
)
def test_plain_lines_that_look_like_something_else(tmp_path, text, message):
    with pytest.raises(ember.EmberError, match=message):
        read(tmp_path, "p.txt", text, ["prompt"])
    if "\0" not in text:
        assert len(read(tmp_path, "p.txt", text, ["prompt"], "lines")) == len(text.splitlines())


def test_ordinary_lines_may_start_with_a_bracket_or_hold_a_tab(tmp_path):
    assert len(read(tmp_path, "p.txt", "[INST] a\tb\n{x} c\n", ["prompt"])) == 2


def test_a_long_cell_leaves_the_csv_modules_limit_alone(tmp_path):
    limit = csv.field_size_limit()
    assert read(tmp_path, "a.csv", f"prompt,word\n{'x' * 2 * limit},y\n") == [
        ("x" * 2 * limit, "y")
    ]
    assert csv.field_size_limit() == limit


def written_as(form, rows, path):
    with path.open("w", encoding="utf-8", newline="") as file:
        if form == "jsonl":
            file.writelines(
                json.dumps(dict(zip(rows[0], row, strict=True))) + "\n" for row in rows[1:]
            )
        elif form == "unquoted":
            file.writelines("\t".join(row) + "\n" for row in rows)
        else:
            csv.writer(file, delimiter=form).writerows(rows)
    return path


@pytest.mark.parametrize("form", [",", ";", "\t", "unquoted", "jsonl"])
def test_random_rows_read_back_equal_or_say_why_not(tmp_path, form):
    rng, names, n_equal = random.Random(0), ("id", "prompt", "word"), 0
    pieces = ["a", "b c", "é", ",", ";", '"', " ", "prompt", "word", "1", "\t", "\n"]
    pieces = pieces[:-2] if form == "unquoted" else pieces
    for _ in range(400):
        cells = ("".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(9))
        rows = [(str(i), next(cells), next(cells)) for i in range(rng.randint(1, 4))]
        path = written_as(
            form, [names, *rows], tmp_path / ("a.jsonl" if form == "jsonl" else "a.csv")
        )
        try:
            with warnings.catch_warnings(action="error"):
                found = [tuple(map(row.text, names)) for row in read_records(path, names)]
        except (ember.EmberError, UserWarning):
            continue
        assert found == rows
        n_equal += 1
    assert n_equal > 200


def test_text_stays_text_in_csv(tmp_path):
    risky, plain = (
        ["=1+1", " +A1", "-x", "@f", "\tx", "007", "1/2", "TRUE", "'"],
        ["$x$", "<b>", "a,\nb"],
    )
    write_csv(tmp_path / "t.csv", ["token"], [risky, plain, [-1.5, 2, float("nan")]])
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["token"], [f"'{text}" for text in risky], plain, ["-1.5", "2", ""]]
