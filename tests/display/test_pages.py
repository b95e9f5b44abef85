"""The sizes and facts of pages and of a notebook's outputs. test_browser.py opens them."""

import hashlib
import json
import re

import numpy as np
import pytest
import tiny

from ember import EmberError, research

LONG = np.random.RandomState(0).randint(0, tiny.VOCAB_SIZE, 500).tolist()
LIMIT = 5_000_000


def patterns_of(n_tokens, n_heads):
    cells = np.tril(np.full((n_tokens, n_tokens), 0.25, np.float32))
    heads = {(0, head): cells for head in range(n_heads)}
    return research.Patterns([0] * n_tokens, ["a"] * n_tokens, heads)


def test_a_page_names_the_models_hash_and_the_command(awkward_model, tmp_path):
    scores = research.head_scores(awkward_model, 2, samples=1)
    scores.save(tmp_path / "scores.json")
    scores.to_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert hashlib.sha256(awkward_model.path.read_bytes()).hexdigest() in page
    assert "<dd>ember replay scores.json</dd>" in page


def test_a_comparison_names_both_models(result_of, tiny_file, tmp_path):
    result_of("two_models").saved_result.save(tmp_path / "finding.json")
    result_of("two_models").to_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    for kind in ("q8_0", "f32"):
        assert hashlib.sha256(tiny_file("llama", kind).read_bytes()).hexdigest() in page
    assert "ember replay finding.json --compare --model llama-f32.gguf" in page


def test_a_comparisons_command_names_a_hub_model_by_its_repository(result_of, tmp_path):
    found, path = result_of("two_models"), tmp_path / "other.json"
    found.saved_result.save(tmp_path / "finding.json")
    found.other_result.save(path)
    document = json.loads(path.read_text())
    document["model"]["hub"] = {"repo": "o/r", "revision": "a" * 40, "type": "f32"}
    path.write_text(json.dumps(document))
    research.compare_results(found.saved_result, path).to_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert f"--compare --model o/r@{'a' * 40} --type f32" in page


def test_pages_of_500_tokens_are_whole_and_under_5_mb(model, tmp_path):
    results = [
        model.score(LONG),
        research.attention_patterns(model, LONG, [0]),
        research.logit_lens(model, LONG, "all"),
    ]
    for result in results:
        result.to_html(tmp_path / "a.html")  # A warning would be an error.
        assert (tmp_path / "a.html").stat().st_size < LIMIT


def test_a_larger_page_is_thinned_and_says_so(model, tmp_path):
    with pytest.warns(UserWarning, match="thinned.*each query's largest weights"):
        research.attention_patterns(model, LONG, [0, 1]).to_html(tmp_path / "a.html")
    assert LIMIT / 2 < (tmp_path / "a.html").stat().st_size < LIMIT
    assert "This page is thinned" in (tmp_path / "a.html").read_text("utf-8")


def test_a_page_that_cannot_be_thinned_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(EmberError, match="at most 5 MB: show fewer"):
        patterns_of(500, 1500).to_html(tmp_path / "a.html")
    assert not list(tmp_path.iterdir())


def test_a_thinned_map_keeps_its_largest_cells(tmp_path, monkeypatch):
    monkeypatch.setattr("ember.display.pages._MOST_PAGE_BYTES", 100_000)
    cells = np.random.default_rng(0).random((1, 3, 2000))
    cells[0, 2, 1900] = -7.125
    columns = list(map(str, range(2000)))
    axes = {"layers": list(range(cells.shape[1])), "positions": None}
    sweep = research.AblationSweep("neurons", "m", columns, cells, "zero", np.zeros(1), **axes)
    with pytest.warns(UserWarning, match="of 2,000 columns with the largest values"):
        sweep.to_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert len(page.encode()) < 100_000
    assert "<span>1900</span>" in page
    assert 'color:#fff" data-tip="-7.125"' in page


def test_a_thinned_text_keeps_its_start_and_a_thinned_lens_its_end(model, tmp_path, monkeypatch):
    monkeypatch.setattr("ember.display.pages._MOST_PAGE_BYTES", 66_000)
    for result, message, kept, left_out in [
        (model.score(LONG), "the first .* of 500 tokens", "[1]", "[498]"),
        (research.logit_lens(model, LONG[:99], "all"), "the last .* of 99 pos", "[98]", "[1]"),
    ]:
        with pytest.warns(UserWarning, match=message):
            result.to_html(tmp_path / "a.html")
        page = (tmp_path / "a.html").read_text("utf-8")
        assert len(page.encode()) < 66_000
        assert (f"” {kept}" in page, f"” {left_out}" in page) == (True, False)


def test_prompts_that_do_not_fit_are_counted(model):
    html = model.run_batch([LONG[:50]] * 400, logits="none")._repr_html_()
    [shown] = re.findall("room for only the first (.*) of the 400", html)
    assert html.count('class="case"') == int(shown) > 50
    assert len(html.encode()) < 400_000


def test_a_circuits_list_is_thinned_but_never_its_picture(result_of, tmp_path, monkeypatch):
    circuit, path = result_of("circuit"), tmp_path / "a.html"
    circuit.to_html(path)
    size = len(re.findall("<h3>.*</details>", path.read_text("utf-8"), re.DOTALL)[0].encode())
    monkeypatch.setattr("ember.display.pages._MOST_PAGE_BYTES", 50_000 + size - 2000)
    with pytest.warns(UserWarning, match=f"largest of {len(circuit.edges)} edges in its list"):
        circuit.to_html(path)
    monkeypatch.setattr("ember.display.pages._MOST_PAGE_BYTES", 50_000 + size // 2)
    with pytest.raises(EmberError, match=r"show fewer .* edges"):
        circuit.to_html(path)


def test_a_notebooks_output_is_small_and_says_what_it_leaves_out(model):
    many = model.run_batch([[5]] * 60)
    for result, kept in [
        (patterns_of(500, 20), "only what the last token attends to, in the first"),
        (many, "only the first 50 of 60 rows"),
    ]:
        assert kept in (html := result._repr_html_())
        assert len(html.encode()) < 500_000


def test_a_result_that_cannot_be_drawn_still_displays(result_of):
    lens = result_of("lens")
    broken = research.Lens(lens.tokens, lens.positions, lens.sites, lens.logits * np.nan, None)
    assert "logits are not finite" in broken._repr_html_()
    assert "no path from the input" in result_of("circuit").resized(0)._repr_html_()
