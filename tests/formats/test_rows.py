import csv
import json
import random

import pytest

import ember
from ember.formats.given_prompts import in_chat
from ember.formats.prompt_fields import prompt_in
from ember.formats.rows import read_rows

ROWS = [("a, b", "é"), ('say "hi"', "1")]
FORMS = {
    "clean.csv": 'prompt,word\n"a, b",é\n"say ""hi""",1\n',
    "excel.CSV": '\ufeffPrompt;WORD;\r\na, b;é;\r\n;;\r\n"say ""hi""";1;\r\n\r\n',
    "titled.csv": 'sep=,\nMy stimuli, 2026\n\nword,prompt\né,"a, b"\n1,"say ""hi"""',
    "spaced.csv": 'word, prompt\né, "a, b"\n1, "say ""hi"""\n',
    "trailing.csv": 'prompt,word\n"a, b",é,\n"say ""hi""",1,,\n',
    "tabs.tsv": 'prompt\tword\ra, b\té\rsay "hi"\t1\r',
    "rows.jsonl": '{"Prompt": "a, b", "word": "é"}\r\n\r\n{"prompt": "say \\"hi\\"", "word": 1}',
    "joined.csv": 'prompt,word\n"a, b ",é \nprompt,word\n"say ""hi""", 1\n',
    "array.json": '[\n {"prompt": "a, b", "word": "é"},\n {"prompt": "say \\"hi\\"", "word": 1}\n]',
}


def read(tmp_path, name, text, needed=("prompt", "word"), form=None):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [tuple(map(row.text, needed)) for row in read_rows(tmp_path / name, needed, form)]


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path, name, FORMS[name]) == ROWS


def test_plain_lines_and_single_columns(tmp_path):
    expected = [("a, b",), ("c; d",)]
    assert read(tmp_path, "p.txt", "\ufeffa, b \r\n\r\nc; d", ["prompt"]) == expected
    assert read(tmp_path, "p.csv", 'Prompt\n" a, b"\nc; d\n', ["prompt"]) == expected
    assert read(tmp_path, "p.txt", "prompt\nx", ["prompt"], "lines") == [("prompt",), ("x",)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,word\nx,y\n\na, b,c\n", "line 4: 3 cells under 2 columns"),
        ("a.csv", 'prompt,word\n"x\ny",z\n"open,y\nx,y\n', "line 4: check its quotes"),
        ("a.csv", "Title\nprompt,word\nx,\n", "line 3: the field 'word' is missing"),
        ("a.csv", "text,word\nx,y\n", "lacks the column.s. prompt in its header, 'text,word'"),
        ("a.csv", "Title\nPrompt;answer\nx;y\n", "lacks the column.s. word in .* 'Prompt;answer'"),
        ("a.csv", "x,y\n", "no header row with the column.s. prompt, word, and begins 'x,y'"),
        ("a.csv", "prompt,word,Word\nx,y,z\n", "two columns are named 'word'"),
        ("a.csv", "prompt,word\n", "no rows"),
        ("a.txt", "prompt,word\nx,y\n", "input_format .* as csv or jsonl$"),
        ("a.csv", "prompt,word\né,x\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "x", "word": "y"}\n\n{"prompt": \n', "line 3: not JSON"),
        ("a.csv", "prompt,word,notes\nYes, she did,did,\n", "line 2: 4 cells under 3 columns"),
        ("a.tsv", 'prompt\tword\n"Go\ta\nb\tb\nc\tnow"\nd\td\n', "line 2: a quotation"),
        ("a.csv", "prompt,word\nx,y\n".encode("utf-16-le"), "line 1, has NUL.*UTF-8"),
        ("a.jsonl", '{"prompt": "x", "word": "y", "prompt": "z"}', "'prompt' stands twice"),
        ("a.jsonl", '{"prompt": NaN, "word": "y"}', "'prompt' is missing or empty"),
        ("a.jsonl", "3\n", "line 1: expected a JSON object"),
        ("a.jsonl", '{"prompt": ["x"], "word": "y"}', "line 1: .* must be text"),
        (
            "a.json",
            '[{"prompt": "x", "word": "y"},\n\n {"prompt": "x"}]',
            "item 2: the field 'word'",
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


def test_a_quoted_cell_of_a_csv_file_may_have_lines(tmp_path):
    assert read(tmp_path, "a.csv", 'word,prompt\na,"b\nc,d"\n') == [("b\nc,d", "a")]


def prompts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return [prompt_in(row, "prompt") for row in read_rows(tmp_path / name, ["prompt"])]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", "Be brief, prompt, and kind\nx\n", ["Be brief, prompt, and kind", "x"]),
        ("a.txt", "cat\ndog\nprompt\nfish\n", ["cat", "dog", "prompt", "fish"]),
        ("a.txt", "    return x\xa0\t\n cat \n", ["    return x", " cat"]),
        ("a.csv", "prompt\nIn New\xa0York\n", ["In New\xa0York"]),
        ("a.csv", 'prompt,n\n" ""Go"" on",1\n', ['"Go" on']),
        ("a.csv", "tokens\n[5]\n", [[5]]),
        ("a.csv", 'prompt,n\nIt is ,1\n"Yes, it is ",2\n', ["It is", "Yes, it is"]),
        ("a.csv", "prompt,tokens\nIt is,2\n", ["It is"]),
        ("a.csv", "tokens\n5 6\n", [[5, 6]]),
        ("a.jsonl", '" cat"\n"It is "\n"Q:\\n"\n"[5, 6]"', [" cat", "It is ", "Q:\n", "[5, 6]"]),
    ],
)
def test_prompts_with_one_reading(tmp_path, name, text, expected):
    assert prompts(tmp_path, name, text) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "cat\ndog\nprompt\nfish\n", "line 3: .* may be rows as well as a title"),
        ("a.csv", "cat,1\nprompt,2\nfish,3\n", "line 2: .* may be rows as well as a title"),
        ("a.csv", "id,prompt,label\n1,A cat,pos\nThe dog ran,neg\n", "line 3: 2 cells under 3"),
        ("a.csv", "prompt,\nYes, she did\n", "line 2: 2 cells under 1"),
        ("a.csv", 'id,prompt\n1, "A cat"\n', "line 2: a space stands before a quotation"),
        ("a.tsv", 'prompt\tword\n"Go"\tb\n', "line 2: .* a part of its text"),
        ("a.csv", "prompt\ndog\n cat\n", "line 3: .*' cat' may be stray or meant"),
        ("a.csv", 'prompt\n"  x = 1\n  y = 2"\n', "line 2: .* may be stray or meant"),
        ("a.txt", "It\xa0is\n", "line 1: .* is a no-break space"),
        ("a.csv", "text,tokens\nIt is,2\n", "line 2: tokens: 2 may be a count"),
        ("a.csv", 'prompt\n"It is\n"\n', "line 2: .* may be stray or meant"),
        ("a.csv", "prompt,tokens\nx,5 6\n", "both 'prompt' and 'tokens'"),
        ("a.jsonl", '{"prompt": "x", "tokens": [5]}', "both 'prompt' and 'tokens'"),
        ("a.csv", 'prompt\n"[5, 6]"\n', "may be token ids or text"),
        ("a.csv", "prompt\n[{'role': 'user', 'content': 'x'}]\n", "a column named messages"),
    ],
)
def test_prompts_with_two_readings_are_refused(tmp_path, name, text, message):
    with pytest.raises(ember.EmberError, match=message):
        prompts(tmp_path, name, text)


def test_an_answer_keeps_the_space_of_its_token(tmp_path):
    text, names = "prompt,right,wrong,label\nIt is, Paris ,Rome , a\n", ["right", "wrong", "label"]
    assert read(tmp_path, "a.csv", text, names) == [(" Paris", "Rome", "a")]


def test_a_system_message_in_capitals_is_one():
    with pytest.raises(ember.EmberError, match="system message already"):
        in_chat([{"role": "System", "content": "a"}], "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([{"prompt": "a"}], indent=2), "may be JSON.*input_format"),
        (json.dumps({"prompt": "a"}, indent=2), "may be JSON.*input_format"),
        ('["a", "b"]', "may be JSON.*input_format"),
        ("1\tThe cat\n2\tThe dog\n", "may be a table.*input_format"),
        ("My stimuli\nid\tprompt\n1\tThe cat\n", "may be a table.*input_format"),
        ("My stimuli\nid\ttext\n1\tThe cat\n", "may be a table.*input_format"),
        ("id, prompt\n1, The cat\n", "may be a table.*input_format"),
        ("text,label\nThe cat,pos\n", "may be a table.*input_format"),
        ("prompt\nThe cat\n", "may be a table.*input_format"),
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
            found = [tuple(map(row.text, names)) for row in read_rows(path, names)]
        except ember.EmberError:
            continue
        assert found == (rows if form == "jsonl" else [tuple(map(str.strip, r)) for r in rows])
        n_equal += 1
    assert n_equal > 200
