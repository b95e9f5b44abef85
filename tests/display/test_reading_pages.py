"""In Chromium: text reads as typed, and a page says what made it."""

import json

import numpy as np
import pytest
from sae_cases import exact_tensors, write_sae
from shown_cases import CLEAN, CORRUPT, METRIC, tip_over

from ember import research
from ember.experiments import Add, Scale

pytestmark = pytest.mark.browser

TYPED = "it\u2019s 你好 😀\n    if x:"
# The left edge and the top of the first place at which each of some texts is drawn.
PLACES = """(element, texts) => texts.map(text => {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (!walker.nextNode().data.includes(text));
    const range = new Range(), at = walker.currentNode.data.indexOf(text);
    range.setStart(walker.currentNode, at);
    range.setEnd(walker.currentNode, at + text.length);
    return [range.getBoundingClientRect().left, range.getBoundingClientRect().top];
})"""


def facts_of(page):
    names, facts = (page.locator(tag).all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, facts, strict=True))


def test_all_running_text_reads_as_typed(opened, model, tmp_path):
    ids = model.tokenize(TYPED, add_bos=False)
    research.saliency(model, ids, METRIC).save(tmp_path / "saliency.json")
    for result, selector in [
        (model.score(ids), ".values"),
        (model.score(ids)._repr_html_(), ".values"),
        (model.score_batch([[70, 71], ids]), ".values >> nth=1"),
        (model.complete(ids, 1, logprobs=0), ".values"),
        (research.load_result(tmp_path / "saliency.json"), ".values"),
        (research.token_values(model, [[70], ids], [[1], np.ones(len(ids))]), ".values >> nth=1"),
        (research.attention_patterns(model, ids, [(0, 0)]), ".values"),
        (research.logit_lens(model, ids), ".prompt >> nth=0"),
        (model.complete_batch([[70], ids], 1), ".case .prompt >> nth=1"),
    ]:
        assert opened(result).locator(selector).inner_text().startswith(TYPED), result
    page = opened(model.run_batch([model.tokenize("你好你好你好!", add_bos=False)]))
    assert page.locator("td.prose").inner_text() == "…好你好!"


def test_a_surveys_examples_have_whole_characters(opened, model, tmp_path):
    write_sae(tmp_path / "sae", exact_tensors(96), prepend_bos=False)
    spliced = model.splice(research.SAE.load(tmp_path / "sae"))
    survey = research.survey_features(spliced, [model.tokenize("你" * 12, add_bos=False)])
    examples = opened(survey).locator("td.prose").all_inner_texts()
    assert {each.strip("你") for each in examples} == {"[[你]]"}


def test_tokens_that_share_a_character_each_keep_their_value(opened, model):
    ids = model.tokenize("你e\u0301👩\u200d💻\u202e", add_bos=False)
    values = np.array([0.25, -1, 0.5, *np.zeros(len(ids) - 3)])
    page = opened(research.token_values(model, ids, values))
    spans = page.locator(".values span")
    assert spans.all_inner_texts() == ["你", "e\u0301", "👩\u200d💻", r"\u202e"]
    assert tip_over(page, spans.first) == [
        *(r"“\xe4” [0]", "0.25"),
        *(r"“\xbd” [1]", "-1.0"),
        *(r"“\xa0” [2]", "0.5"),
    ]
    assert spans.first.evaluate("each => each.style.backgroundColor") == "rgb(103, 0, 31)"

    found = research.attention_patterns(model, ids[:4], [(0, 0)])
    page = opened(found)
    page.locator(".values span").last.click()
    weights = tip_over(page, page.locator(".values span").first)[1::2]
    assert list(map(float, weights)) == found.patterns[0, 0][3, :3].tolist()


def test_a_token_that_only_looks_like_bytes_stays_as_it_is(opened):
    labels = [r"\xe4", r"\xbd", r"\xa0"]
    page = opened(research.TokenValues("value", [labels], [np.ones(3)]))
    assert page.locator(".values span").all_inner_texts() == labels


def test_each_line_keeps_its_indentation_and_runs_in_its_direction(opened):
    labels = ["def", "\n    ", "if", "\n", "<s>", "אב", " גד", "?"]
    page = opened(research.TokenValues("value", [labels], [np.arange(8.0)]))
    places = page.locator(".values").evaluate(PLACES, ["def", "if", "אב", "גד", "?"])
    (left, top), (indented, lower), first, second, mark = places
    assert (indented > left + 10, lower > top + 10) == (True, True)
    assert first[0] > second[0] > mark[0]
    assert tip_over(page, page.locator(".values span").nth(3)) == [r"“\n” [3]", "3.0"]
    tip_over(page, page.locator(".values span").nth(5))
    token, position = page.locator("#tip").evaluate(PLACES, ["אב", "5"])
    assert token[0] < position[0]


def test_a_sweep_lists_every_pair_with_its_answers_positions_and_edits(opened, model):
    clean, corrupt = ([model.tokenize(f"{n}{x}!", add_bos=False) for n in range(8)] for x in "ab")
    right, wrong = (model.tokenize(text, add_bos=False) for text in ("AZAZAZAZ", "QQQQQQQQ"))
    metric = research.logit_difference([[each] for each in right], [[each] for each in wrong])
    edits = [Scale("0:after_mlp", 0.5), Add("1:after_mlp", np.ones(96, np.float32), positions=1)]
    sweep = research.patch_sweep(
        model, clean, corrupt, "residual", metric=metric, positions=[1, -1], experiment=edits
    )
    for shown in (sweep, sweep._repr_html_()):
        page = opened(shown)
        prompts = page.locator(".case .prompt").all_text_contents()
        assert prompts == [f"{n}{x}!" for n in range(8) for x in "ab"]
        assert page.locator(".case .corrupted").all_text_contents() == ["a", "b"] * 8
        answers = page.locator(".answers").all_text_contents()
        assert answers == ["right “A”, wrong “Q”", "right “Z”, wrong “Q”"] * 4
        assert facts_of(page)["Positions"] == "[1, 2], 8 times"
        assert facts_of(page)["Edits"].split("\n") == [
            "scale(site='0:after_mlp', factor=0.5)",
            "add(site='1:after_mlp', positions=[1], array=an array of shape [96])",
        ]


def test_other_results_say_what_made_them(opened, model, result_of):
    assert facts_of(opened(model.score(list(range(70, 90)), window=8)))["Window"] == "8"
    assert (
        "2: scale(site='0:after_mlp', factor=2.0)"
        in facts_of(opened(result_of("sweep")))["Variants"]
    )
    prompts = [model.tokenize(text, add_bos=False) for text in ("<b>", "xy")]
    batch = model.complete_batch(prompts, 2, experiment=Scale("0:after_mlp", 3))
    page = opened(batch)
    assert page.locator(".list td:nth-child(2)").all_inner_texts() == ["<b>", "xy"]
    assert facts_of(page)["Max tokens"] == "2"
    assert facts_of(opened(batch[1]))["Edits"] == "scale(site='0:after_mlp', factor=3.0)"
    batch.insert(0, model.complete([70], 1))
    assert opened(batch).locator(".case, dt").count() == 0  # They would be another prompt's.
    page = opened(result_of("circuit").on(CLEAN[1:], CORRUPT[1:], metric=METRIC))
    assert page.locator(".case > b").all_inner_texts() == ["pair 0", "pair 1", "held-out pair"]


def test_a_page_names_the_hubs_model_and_only_a_file_that_holds_its_result(opened, model, tmp_path):
    score, path = model.score([70, 71]), tmp_path / "finding.json"
    unsaved = facts_of(opened(score))["Replay"]
    assert ("not saved" in unsaved, "ember replay" in unsaved) == (True, False)
    score.save(path)
    assert facts_of(opened(score))["Replay"] == "ember replay finding.json"
    model.score([70, 72]).save(path)
    assert "has changed or gone" in facts_of(opened(score))["Replay"]

    document = json.loads(path.read_text())
    document["model"]["hub"] = {"repo": "o/r", "revision": "a" * 40, "type": "q8_0"}
    path.write_text(json.dumps(document))
    loaded = research.load_result(path)
    assert facts_of(opened(loaded))["Model"].endswith(f"from o/r@{'a' * 40}")
