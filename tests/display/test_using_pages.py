"""In Chromium: a circuit's edges, intervals and curves, the keyboard, a phone and dark mode."""

from dataclasses import replace
from io import BytesIO

import numpy as np
import PIL.Image
import pytest
from shown_cases import BOUNDED_BARS, BOUNDED_MAP, BY_SITE, BY_SIZE, KINDS, Viewed, tip_of, tip_over

from ember.display.network import Edge, Network, Node

pytestmark = pytest.mark.browser

POINT_ON = """(line, share) => {
    const path = line.querySelector("path");
    const point = path.getPointAtLength(path.getTotalLength() * share);
    const { x, y } = point.matrixTransform(path.getScreenCTM());
    return [x, y];
}"""
# A weak edge runs along a strong one's row, and another leaves it at a narrow angle.
CROWDED = Network(
    "Circuit",
    {"a": Node("a", "white", 0, 0), "b": Node("b", "white", 2, 0), "c": Node("c", "white", 6, 0)}
    | {"d": Node("d", "white", 2, 0.3), "e": Node("e", "white", 1, 3)},
    [
        Edge("a->c", 4.0, "a", "c", "", 1.0, False),
        Edge("b->c", 2.0, "b", "c", "", 0.5, False),
        Edge("d->c", 0.04, "d", "c", "", 0.01, False),
    ],
)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return tip_of(page)


def brightness(page):
    return np.median(np.asarray(PIL.Image.open(BytesIO(page.screenshot())).convert("L")))


def test_every_edge_of_a_circuit_is_listed_and_a_node_has_all_of_its_own(opened, result_of):
    circuit = result_of("circuit")
    scores = {edge: circuit.scores[edge] for edge in circuit.edges}
    for shown in (circuit._repr_html_(), circuit):
        page = opened(shown, edges=3)
        cells = page.locator(".edges td").all_text_contents()
        assert dict(zip(cells[::2], map(float, cells[1::2]), strict=True)) == scores
    own = {edge: score for edge, score in scores.items() if edge.endswith("->logits")}
    lines = page.locator(":is(.edge, .latent):not(.faint)[data-nodes$=logits] >> visible=true")
    n_drawn, logits = lines.count(), page.locator("[data-node=logits]")
    assert page.locator(".edge").count() < len(scores) / 2
    _, *listed = tip_over(page, logits)
    assert {name: float(score) for name, score in map(str.split, listed)} == own
    assert n_drawn < lines.count() == page.locator(":is(.edge, .latent).own").count()
    logits.click()
    assert page.locator(".edges td:first-child >> visible=true").all_inner_texts() == list(own)


def test_an_edge_beside_a_stronger_one_gives_its_own_score(opened):
    for edge in CROWDED.edges:
        page = opened(Viewed(CROWDED))
        line = page.locator(f".edge[data-nodes='{edge.sender} c']")
        page.mouse.move(*line.evaluate(POINT_ON, 0.55))
        assert tip_of(page) == [edge.name, str(edge.score)]
        opened(Viewed(CROWDED)._repr_html_())
        title = "at => document.elementFromPoint(...at).parentNode.firstElementChild.textContent"
        assert page.evaluate(title, line.evaluate(POINT_ON, 0.55)) == f"{edge.name}\n{edge.score}"


def test_the_nearest_of_two_edges_that_overlap_answers(opened):
    edges = [CROWDED.edges[1]._replace(letter=letter, name=letter) for letter in ("q", "k", "v")]
    page = opened(Viewed(replace(CROWDED, edges=edges)))
    for line, edge in zip(page.locator(".edge").all(), edges, strict=True):
        page.mouse.move(*line.evaluate(POINT_ON, 0.6))
        assert tip_of(page)[0] == edge.name


def test_a_map_marks_intervals_that_exclude_zero_and_has_their_ends(opened):
    page = opened(Viewed(BOUNDED_MAP))
    cells = page.locator(".map td")
    assert cells.all_inner_texts() == ["•", "", "", "", "•", ""]
    assert "1 in 20" in page.inner_text("body")
    assert tip_over(page, cells.nth(0))[2] == "95% interval: 0.3333333333333333 to 3.0"
    assert tip_over(page, cells.nth(3))[2] == "no 95% interval"
    opened(Viewed(replace(BOUNDED_MAP, shares=True))._repr_html_())
    assert not any(cells.all_inner_texts())
    assert "1 in 20" not in page.inner_text("body")
    assert cells.nth(4).get_attribute("title").endswith("95% interval: -inf to -0.5")


def test_bars_and_their_intervals_share_one_scale(opened):
    page = opened(Viewed(BOUNDED_BARS))
    box = "each => [each.getBBox().x, each.getBBox().x + each.getBBox().width]"
    zero, two = page.locator(".plot rect").first.evaluate(box)
    whiskers = np.array([each.evaluate(box) for each in page.locator(".whisker").all()])
    # Places are rounded to a hundredth of a percent.
    ends = 2 * (whiskers[:2] - zero) / (two - zero)
    np.testing.assert_allclose(ends, [[1, 3], [-1.5, 0.25]], atol=0.01)
    assert (len(whiskers), whiskers[2, 0]) == (3, 0)
    assert tip_over(page, page.locator(".bars tr").nth(3))[1:] == [
        "0.5",
        "95% interval: -inf to 0.75",
    ]


def test_curves_have_their_places_and_exact_values(opened):
    page = opened(Viewed(BY_SIZE))
    path = page.locator(".line").last.get_attribute("d").strip("M").removesuffix("h0")
    x, y = np.array([point.split() for point in path.split("L")], float).T
    assert x[0] < x[1] < x[2] == pytest.approx((x[1] + x[4]) / 2, abs=0.02)
    np.testing.assert_allclose((y - y[0]) / (y[4] - y[0]), [0, 0.25, 0.5, 2 / 3, 1], atol=0.001)
    assert tip_over(page, page.locator(".column").nth(3)) == [
        "edges 110",
        "<b>$circuit$: 0.6666666666666666",
        "  95% interval: -inf to inf",
        "random: 0.05",
        "  range of 20: -0.1 to 0.2",
    ]
    assert page.locator(".band").last.get_attribute("d").count("Z") == 2  # 10 has no interval.
    assert "whole model (1)" in page.locator(".key").inner_text()
    opened(Viewed(BY_SITE))
    assert press(page, "Tab", "End")[:2] == ["site 299:after_layer", "probe: 0.9"]


def test_the_keyboard_reaches_every_kind_of_value(opened, result_of):
    def tab_to(kind, selector):
        page = opened(result_of(kind))
        for _ in range(8):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return page
        pytest.fail(f"Tab does not reach {selector}")

    where, value, *_ = press(tab_to("heads", ".map td"), "ArrowDown", "End", "ArrowLeft")
    cells = result_of("heads").recovered
    assert (where, float(value)) == (f"layer 1, head {cells.shape[1] - 2}", cells[1, -2])
    page = tab_to("score", ".values span")
    assert float(press(page, "ArrowRight", "ArrowRight")[1]) == result_of("score").logprobs[1]
    assert float(press(page, "Tab")[0]) == result_of("score").logprobs.min()  # in the table
    assert float(press(tab_to("sweep", ".bars tr"), "End")[1]) == result_of("sweep").change[-1]
    found = result_of("two_models")
    assert press(tab_to("two_models", "circle"))[0] == found.names[found.saved_top[0]]

    page, weights = tab_to("patterns", "button"), result_of("patterns").patterns[1, 2]
    assert float(press(page, "End", "Enter", "Tab", "ArrowUp", "ArrowRight")[1]) == weights[5, 1]
    assert float(press(page, "Tab", "End", "Enter", "ArrowLeft")[1]) == weights[6, 5]

    page, circuit = tab_to("circuit", ".edge"), result_of("circuit")
    name, score = press(page)
    assert (name, float(score)) == (circuit.edges[0], circuit.scores[name])
    assert press(page, "Tab", "End", "Enter")[0] == "logits"
    assert page.locator(".edges summary").inner_text().endswith("at logits")
    page.keyboard.press("Escape")
    assert page.locator("#tip").is_hidden()


def test_no_page_is_wider_than_a_phone(opened, tab, result_of):
    tab[0].set_viewport_size({"width": 390, "height": 800})
    results = [*map(result_of, KINDS), *map(Viewed, (BY_SIZE, BY_SITE, BOUNDED_BARS))]
    for shown in (*results, "".join(each._repr_html_() for each in results)):
        assert opened(shown).evaluate("document.documentElement.scrollWidth") == 390, shown


def test_dark_mode_follows_the_system_or_else_the_notebook(opened, tab, result_of):
    page, output = tab[0], Viewed(BOUNDED_MAP)._repr_html_()
    zero, colour = page.locator(".map td").nth(2), "each => getComputedStyle(each).backgroundColor"
    opened(f"<body data-jp-theme-light=false>{output}")
    assert zero.evaluate(colour) == "rgb(38, 40, 44)"
    page.emulate_media(color_scheme="dark")
    opened(f"<body data-jp-theme-light=true>{output}")
    assert zero.evaluate(colour) == "rgb(247, 247, 247)"
    assert brightness(opened(Viewed(BOUNDED_MAP))) < 40
    assert zero.evaluate(colour) == "rgb(38, 40, 44)"
    assert (
        page.locator("h3").evaluate("each => getComputedStyle(each).color") == "rgb(232, 232, 232)"
    )
    assert brightness(opened(result_of("patterns")).locator("#pattern")) < 80
