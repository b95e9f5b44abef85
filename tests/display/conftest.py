import os
import shutil
import warnings
from functools import cache

import gguf
import numpy as np
import pytest
from helpers import rewrite
from playwright.sync_api import sync_playwright
from sae_cases import exact_tensors, write_sae
from shown_cases import AWKWARD, CLEAN, CORRUPT, METRIC, PROMPT

import ember
from ember import research
from ember.experiments import Scale


@pytest.fixture(scope="session")
def awkward_model(tiny_file, tmp_path_factory):
    """The tiny llama, whose last tokens are markup, formulas and math."""
    fields, keys = gguf.GGUFReader(tiny_file()).fields, {}
    for key, ending in (("tokens", AWKWARD), ("token_type", [3] * len(AWKWARD))):
        name = f"tokenizer.ggml.{key}"
        keys[name] = fields[name].contents()[: -len(AWKWARD)] + ending
    return ember.load(rewrite(tiny_file(), tmp_path_factory.mktemp("shown") / "m.gguf", keys), 1)


@pytest.fixture(scope="session")
def result_of(awkward_model, tiny_file, tmp_path_factory):
    """A result of each kind in `shown_cases.KINDS`, by that name."""
    model, pair = awkward_model, (awkward_model, CLEAN, CORRUPT)

    def survey():
        folder = tmp_path_factory.mktemp("sae") / "sae"
        write_sae(folder, exact_tensors(96), prepend_bos=False)
        return research.survey_features(model.splice(research.SAE.load(folder)), CLEAN)

    def vector():
        return research.steering_vector(*pair, [0, 1])

    def on_another_model():
        found = research.patch_sweep(ember.load(tiny_file(), 1), CLEAN, CORRUPT, metric=METRIC)
        return research.compare_results(found, ember.load(tiny_file("llama", "f32"), 1))

    jobs = {
        "sweep": lambda: research.sweep(
            model, CLEAN, [Scale("0:after_mlp", factor) for factor in (0.5, 0, 2)], METRIC
        ),
        "heads": lambda: research.patch_sweep(*pair, metric=METRIC),
        "residual": lambda: research.patch_sweep(*pair, "residual", metric=METRIC),
        "estimates": lambda: research.attribution_patching(
            *pair, "mlp", metric=METRIC, verify=2, direction="noise"
        ),
        "ablation": lambda: research.ablation_sweep(model, CLEAN, metric=METRIC),
        "paths": lambda: research.path_patch(*pair, metric=METRIC),
        "attribution": lambda: research.direct_attribution(model, CLEAN, METRIC),
        "head_scores": lambda: research.head_scores(model, 5, samples=2),
        "circuit": lambda: research.find_circuit(*pair, metric=METRIC, method="eap", n_edges=60),
        "graph": lambda: research.attribution_graph(model, PROMPT, max_nodes=20, verify=2),
        "survey": survey,
        "vector": vector,
        "strengths": lambda: research.strength_sweep(model, PROMPT, vector(), [-1, 1], 3),
        "lens": lambda: research.logit_lens(model, PROMPT, "all"),
        "patterns": lambda: research.attention_patterns(model, PROMPT, [(0, 1), (1, 2)]),
        "saliency": lambda: research.saliency(model, PROMPT, METRIC),
        "own": lambda: research.token_values(model, PROMPT, np.arange(len(PROMPT)) / 3, "<b>$n$"),
        "run": lambda: model.run(PROMPT, ["0:heads"], "all"),
        "completion": lambda: model.complete(PROMPT, 3, logprobs=0),
        "score": lambda: model.score(PROMPT),
        "gradients": lambda: model.gradients(PROMPT, METRIC, ["*:before_layer", "after_logits"]),
        "runs": lambda: model.run_batch(CLEAN),
        "scores": lambda: model.score_batch(CLEAN),
        "comparison": lambda: research.compare(
            model, ember.load(tiny_file("llama", "f32"), 1), PROMPT, attribute=True
        ),
        "two_models": on_another_model,
    }

    @cache
    def make(kind):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return jobs[kind]()

    return make


QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def tab():
    """The page, and a list of its console messages, errors, dialogs and requests."""
    if (chromium := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page, events = browser.new_page(offline=True), []
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("dialog", lambda dialog: (events.append("a dialog"), dialog.dismiss()))
        page.on("request", lambda request: events.append(request.url))
        yield page, events
        browser.close()


@pytest.fixture
def opened(tab, tmp_path):
    """Opens a result's page, or some HTML. Nothing may happen but the request for that file."""
    (page, events), path = tab, tmp_path / "page.html"
    events.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(color_scheme="light")

    def open_page(shown, **options):
        if isinstance(shown, str):
            path.write_text(
                f'<meta charset="utf-8"><link rel="icon" href="data:,">{shown}', "utf-8"
            )
        else:
            shown.to_html(path, **options)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert set(events) == {path.as_uri()}
