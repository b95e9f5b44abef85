import csv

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
    "joined.csv": 'prompt,word\n"a, b",é\nprompt,word\n"say ""hi""",1\n',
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


def test_text_stays_text_in_csv(tmp_path):
    risky, plain = (
        ["=1+1", " +A1", "-x", "@f", "\tx", "007", "1/2", "TRUE", "'"],
        ["$x$", "<b>", "a,\nb"],
    )
    write_csv(tmp_path / "t.csv", ["token"], [risky, plain, [-1.5, 2, float("nan")]])
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["token"], [f"'{text}" for text in risky], plain, ["-1.5", "2", ""]]
