"""Uses an attribution graph's page in headless Chromium."""

import numpy as np
import pytest
from shown_cases import AWKWARD, AWKWARD_IDS, PROMPT, Viewed, tip_over

from ember.display import Axis
from ember.display.node_graph import Dot, NodeGraph
from ember.research import attribution_graph

pytestmark = pytest.mark.browser

CENTRES = """all => all.map(dot => {
    const box = dot.querySelector('.ring').getBoundingClientRect();
    return [box.x + box.width / 2, box.y + box.height / 2];
})"""


@pytest.fixture(scope="module")
def large(awkward_model):
    found = attribution_graph(awkward_model, PROMPT * 2, AWKWARD_IDS[:3], max_nodes=1000)
    assert len(found.nodes) > 1000
    return found


def listed(page, side):
    """Each row's node and exact weight."""
    return page.locator(f"#node .{side} tr").evaluate_all(
        "rows => rows.map(row => [row.cells[1].textContent, Number(row.cells[0].dataset.tip)])"
    )


def click(page, number):
    page.locator(".dot").nth(number).click()


def test_choosing_a_node_shows_its_inputs_outputs_and_tokens(opened, large):
    page = opened(large)
    number, node = next(each for each in enumerate(large.nodes) if each[1].name.startswith("n1."))
    assert tip_over(page, page.locator(".dot").nth(number))[0].startswith(f"{node.name}: neuron")
    click(page, number)
    inputs = [[edge.source, edge.weight] for edge in large.inputs(node)]
    assert listed(page, "inputs") == inputs[:12]
    assert listed(page, "outputs") == [[edge.target, edge.weight] for edge in large.outputs(node)]
    page.get_by_role("button", name=f"Show all {len(inputs)}").click()
    assert listed(page, "inputs") == inputs
    assert page.locator("#node .promotes").inner_text().count("“") == len(node.promotes) == 5
    exact = page.locator("#node dd[data-tip]").evaluate_all("all => all.map(x => +x.dataset.tip)")
    assert exact == [node.influence, node.effect, node.value, node.bias]
    assert page.locator(".chosen path").count() == 48 + len(large.outputs(node))

    page.get_by_role("button", name=inputs[0][0], exact=True).click()
    assert page.locator("#node h4").first.inner_text().startswith(f"{inputs[0][0]}:")
    assert page.locator(".dot.held").get_attribute("data-tip").startswith(f"{inputs[0][0]}:")
    page.keyboard.press("Escape")
    assert page.locator("#node h4, .chosen path, .held").count() == 0


def test_a_thousand_nodes_lie_apart_by_layer_and_position(opened, large):
    page = opened(large)
    x, y = np.array(page.locator(".dot").evaluate_all(CENTRES)).T
    assert len(x) == len(large.nodes)
    distances = np.hypot(x - x[:, None], y - y[:, None]) + 100 * np.eye(len(x))
    assert distances.min() > 8
    assert y.max() - y.min() < 1000
    layers, positions = np.array([(node.layer, node.position) for node in large.nodes]).T
    assert (y[:, None] > y)[layers[:, None] < layers].all()
    below = layers < layers.max()
    assert (x[:, None] < x)[(positions[:, None] < positions) & below & below[:, None]].all()
    for number in (0, 500, len(x) - 1):
        click(page, number)
        assert page.locator("#node h4").first.inner_text().startswith(large.nodes[number].name)


def test_the_slider_the_search_and_the_keyboard(opened, large):
    page = opened(large)
    page.locator("#n-shown").fill("50")
    n_logits = sum(node.kind == "logit" for node in large.nodes[50:])
    assert page.locator(".dot:visible").count() == 50 + n_logits
    weakest = large.nodes[-1].name
    page.locator("#find").fill(f"{weakest.upper()}")
    assert page.locator(".dot").last.is_visible()
    page.locator("#find").press("Enter")
    assert page.locator("#node h4").first.inner_text().startswith(f"{weakest}:")
    for text, found in (("embedding@1", "1 found"), ("<img·src", None), ("no such", "0 found")):
        page.locator("#find").fill(text)
        shown = page.locator("#found").inner_text()
        assert shown == found if found else int(shown.split()[0]) > 10
    page.keyboard.press("Escape")
    page.locator(".dot").first.focus()
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert page.locator("#node h4").first.inner_text().startswith(f"{large.nodes[2].name}:")


def test_tokens_stay_text_in_the_panel(opened, large):
    page, names = opened(large), [node.name for node in large.nodes]
    for name, token in ((f"logit{AWKWARD_IDS[0]}", AWKWARD[0]), ("embedding@2", AWKWARD[1][:20])):
        click(page, names.index(name))
        assert token.replace(" ", "·") in page.locator("#node h4").first.inner_text()
    assert page.locator("img, #node script").count() == 0


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_fits_the_window(opened, large, width):
    page = opened(large)
    page.set_viewport_size({"width": width, "height": 700})
    click(page, 5)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_huge_graph_is_thinned_and_says_so(opened, tmp_path):
    rng, count = np.random.default_rng(0), 3000
    dots = [
        Dot(f"f{n}", "a", "circle", n % 9, n % 20, 1.0, False, {}, [], "") for n in range(count)
    ]
    dots.append(Dot("end", "", "square", 9, 19, 1.0, False, {}, [], "label"))
    ends = rng.integers(0, 2000, (2, 500_000), np.int32)
    axes = Axis.numbered("layer", range(10)), Axis.of_prompt(["a"] * 20)
    view = NodeGraph("Graph", "", *axes, dots, *ends, np.ones(500_000, np.float32), 100)
    with pytest.warns(UserWarning, match="2,001 most influential of 3,001 nodes and the 4"):
        page = opened(Viewed(view))
    assert (tmp_path / "page.html").stat().st_size < 5_000_000
    assert page.locator(".dot").count() == 2001
