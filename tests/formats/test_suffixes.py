"""No output is written under a suffix that stands for another format."""

import numpy as np
import pytest

from ember import EmberError
from ember.research import ControlVector


@pytest.fixture(scope="module")
def writers(model):
    score, done = model.score("xyz"), model.complete("x", 1, record=True)
    vector = ControlVector({1: np.ones(model.info.hidden_size, np.float32)})
    return {
        "vector": vector.save,
        "result": score.save,
        "table": score.to_csv,
        "page": score.to_html,
        "manifest": done.manifest.save,
    }


@pytest.mark.parametrize(
    ("what", "wrong", "right"),
    [
        ("vector", "v.npy", "v.gguf"),
        ("vector", "v.PT", "v.gguf"),
        ("vector", "v.txt", "v.gguf"),
        ("result", "r.npz", "r.json"),
        ("table", "t.tsv", "t.csv"),
        ("page", "p.png", "p.html"),
        ("manifest", "m.yaml", "m.json"),
    ],
)
def test_another_formats_suffix_is_refused(writers, tmp_path, what, wrong, right):
    with pytest.raises(EmberError, match=f"Name it {right}"):
        writers[what](tmp_path / wrong)
    assert not list(tmp_path.iterdir())
    names = {right, right.upper() + ".v2", "plain", "layer_0.5"}
    for name in names:
        writers[what](tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == names
