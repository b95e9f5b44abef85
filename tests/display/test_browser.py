"""Opens pages, and a notebook's outputs, in headless Chromium."""

import re
import warnings

import numpy as np
import pytest
from shown_cases import AWKWARD, KINDS, PROMPT, tip_over

from ember import research

pytestmark = pytest.mark.browser


def tip_at(page, query, key, n_tokens):
    canvas = page.locator("#pattern")
    side = canvas.bounding_box()["width"] / n_tokens
    return tip_over(page, canvas, position={"x": (key + 0.5) * side, "y": (query + 0.5) * side})


def test_every_kind_of_page_opens_cleanly_and_tokens_stay_text(opened, result_of):
    for kind in KINDS:
        page = opened(result_of(kind))
        n_elements, text = page.evaluate(
            "[document.querySelectorAll('img, script:not([id])').length, document.body.innerText]"
        )
        assert n_elements == 1, kind  # That is ember's own script.
        if kind not in ("head_scores", "vector", "two_models"):
            assert re.search("<img[ ·]src=x>", text), kind
            assert "{{7*7}}" in text, kind


def test_hovering_over_a_map_shows_the_cell_and_its_exact_value(opened, result_of):
    sweep = result_of("residual")
    page = opened(sweep)
    where, value, *_ = tip_over(page, page.locator(".map tr").nth(2).locator("td").nth(6))
    assert (where, float(value)) == ("layer 1, token “12” [6]", sweep.recovered[1, 6])
    page.locator("h3").hover()
    assert page.locator("#tip").is_hidden()


def test_text_is_coloured_by_its_values(opened, awkward_model):
    values = [np.nan, 1 / 3, -2, 0, 2, 1e-30, np.inf]
    page = opened(research.token_values(awkward_model, PROMPT, values))
    tokens = page.locator(".values span")
    assert tokens.all_inner_texts()[1:] == AWKWARD
    assert tip_over(page, tokens.nth(1)) == ["“<img·src=x>” [1]", "0.3333333333333333"]
    colours = tokens.evaluate_all("all => all.map(each => each.style.backgroundColor)")
    red, white, blue = "rgb(103, 0, 31)", "rgb(247, 247, 247)", "rgb(5, 48, 97)"
    assert [colours[0], *colours[2:]] == ["", red, white, blue, white, blue]
    assert page.locator("img").count() == 0


def test_the_lens_lists_its_guesses(opened, result_of, awkward_model):
    lens = result_of("lens")
    page = opened(lens)
    where, *guesses = tip_over(page, page.locator(".map tr").nth(2).locator("td").nth(1))
    assert where == "layer 0, token “<img·src=x>” [1]"
    rows = [row for row in lens.top(5) if (row.site, row.position) == ("0:after_layer", 1)]
    assert [float(each.split()[-1]) for each in guesses] == [row.probability for row in rows]


def test_attention_by_head(opened, result_of):
    found = result_of("patterns")
    page = opened(found, skip_first=True)
    page.get_by_role("button", name="1.2").click()
    where, weight = tip_at(page, 5, 0, len(PROMPT) - 1)
    assert where == "head 1.2: query “12” [6], key “<img·src=x>” [1]"
    assert float(weight) == found.patterns[1, 2][6, 1]
    tokens = page.locator("#attention .values span")
    tokens.nth(3).click()
    assert float(tip_over(page, tokens.nth(2))[1]) == found.patterns[1, 2][4, 3]


def test_thinned_attention_keeps_exact_weights_and_bounds_the_others(opened, monkeypatch):
    monkeypatch.setattr("ember.display.pages._MOST_PAGE_BYTES", 70_000)
    cells = np.tril(np.random.default_rng(0).random((100, 100), np.float32))
    with warnings.catch_warnings(action="ignore"):
        page = opened(research.Patterns([0] * 100, ["a"] * 100, {(0, 0): cells}))
    row = cells[60, :61]
    assert float(tip_at(page, 60, row.argmax(), 100)[1]) == row.max()
    words, _, bound = tip_at(page, 60, row.argmin(), 100)[1].rpartition(" ")
    assert words == "left out of this page, and at most"
    assert float(bound) in row[row > row.min()]


def test_a_comparisons_point_shows_both_values(opened, result_of):
    found = result_of("two_models")
    page, largest = opened(found), found.saved_top[0]
    name, *values = tip_over(page, page.locator("circle").last)
    assert name == found.names[largest]
    assert [float(each.split()[-1]) for each in values] == [
        found.saved[largest],
        found.other[largest],
    ]


def test_a_notebooks_outputs_share_a_page_and_need_no_script_or_style(opened, result_of):
    outputs = "".join(result_of(kind)._repr_html_() for kind in KINDS)
    own = "<table id=own><tr><td class='text note'>x</td></tr></table>"
    style = "each => JSON.stringify({...getComputedStyle(each), perspectiveOrigin: 0})"
    alone = opened(own).locator("#own td").evaluate(style)
    page = opened(own + outputs)
    assert page.locator("#own td").evaluate(style) == alone
    assert page.locator("body > .ember").count() == len(KINDS)
    assert page.locator("script, img, .ember [id]").count() == 0

    sweep = result_of("heads")
    page = opened(re.sub("<style>.*?</style>", "", sweep._repr_html_(), flags=re.DOTALL))
    cell = page.locator(".map tr").nth(2).locator("td").nth(3)
    where, value, *_ = cell.get_attribute("title").split("\n")
    assert (where, float(value)) == ("layer 1, head 3", sweep.recovered[1, 3])
    assert min(cell.bounding_box()["width"], cell.bounding_box()["height"]) >= 8
