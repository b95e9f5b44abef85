"""Links to Neuronpedia, wherever features are listed."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from sae_cases import IDS, LAYOUTS, exact_tensors, write_sae
from transcoder_sets import write_set

from ember import EmberError, research
from ember.research import SAE

PAGES = "https://www.neuronpedia.org/gpt2-small/1-res-jb/"


@pytest.fixture
def sae(tmp_path):
    """In a clone of the published repository."""
    (clone := tmp_path / "GPT2-Small-SAEs-Reformatted").joinpath(".git").mkdir(parents=True)
    changes = {"model_from_pretrained_kwargs": {"fold_ln": False}, "prepend_bos": False}
    return SAE.load(write_sae(clone / "blocks.1.hook_resid_pre", exact_tensors(96), **changes))


def test_only_a_published_sae_has_links(sae):
    assert sae.neuronpedia_url(191) == f"{PAGES}191"
    with pytest.raises(EmberError, match="192"):
        sae.neuronpedia_url(192)
    folder = sae.path.parent
    assert SAE.load(shutil.copytree(folder, folder.with_name("mine"))).neuronpedia_id is None
    folder.with_name(".git").rmdir()
    assert SAE.load(folder).neuronpedia_url(0) is None


def test_an_earlier_step_of_training_has_no_links(tmp_path):
    (clone := tmp_path / "saes-gpt-oss-20b").joinpath(".git").mkdir(parents=True)
    folder = shutil.copytree(LAYOUTS / "BatchTopKSAE", clone / "resid_post_layer_3/trainer_0")
    (folder / "checkpoints").mkdir()
    earlier = shutil.copy(folder / "ae.pt", folder / "checkpoints/ae_10.pt")
    assert SAE.load(folder).neuronpedia_id == "gpt-oss-20b/3-resid-post-aa"
    assert SAE.load(earlier).neuronpedia_id is None


@pytest.mark.parametrize("job", ["survey", "sweep"])
def test_a_result_keeps_its_links(model, sae, tmp_path, job):
    if job == "survey":
        made = research.survey_features(model.splice(sae), [IDS])
    else:
        pair, metric = ([IDS], [IDS[::-1]]), research.logit_difference(5, 6)
        made = research.attribution_patching(
            model.splice(sae), *pair, metric=metric, over="features"
        )
    made.save(tmp_path / "made.json")
    sae.path.parent.with_name(".git").rmdir()
    assert research.replay(tmp_path / "made.json").ok
    for result in (made, research.load_result(tmp_path / "made.json")):
        [row] = result.top(1)
        assert row.neuronpedia == f"{PAGES}{row.feature}"
        assert row.neuronpedia not in row
        result.to_html(tmp_path / "page.html")
        assert f'<a href="{row.neuronpedia}"' in (tmp_path / "page.html").read_text()
        result.to_csv(tmp_path / "rows.csv")
        last = [*csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines())][-1]
        assert last["neuronpedia"] == PAGES + last["feature"]


def test_the_command_prints_links(cli, model, sae):
    source = "-m", model.path, "--sae", sae.path.parent
    code, out, _ = cli(
        "features", *source, "-p", "a cat", "--features", 7, "--json", "o.json", prefix=()
    )
    assert code == 0
    assert out.split()[-2:] == ["7", f"{PAGES}7"]
    assert json.loads(Path("o.json").read_text())["model"]["saes"][0]["neuronpedia_id"]


def test_a_graph_links_its_features_and_no_other_node(model, tmp_path):
    """This release has no config.yaml."""
    write_set(folder := tmp_path / "qwen3-14b-transcoders", 2, 96, 200, hooks=None)
    (folder / "config.yaml").unlink(missing_ok=True)
    (folder / ".git").mkdir()
    graph = research.attribution_graph(model.splice(SAE.load(folder)), IDS, node_threshold=1)
    assert {sae.site for sae in SAE.load(folder)} == {"0:mlp_input", "1:mlp_input"}
    graph.to_csv(tmp_path / "rows.csv")
    rows = csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines())
    for node, row in zip(graph.nodes, rows, strict=True):
        page = f"https://www.neuronpedia.org/qwen3-14b/{node.layer}-transcoder-hp/{node.index}"
        assert row["neuronpedia"] == page * (node.kind == "feature")
    graph.to_html(tmp_path / "page.html")
    assert f'"link": "{graph.top(1)[0].neuronpedia}"' in (tmp_path / "page.html").read_text()
