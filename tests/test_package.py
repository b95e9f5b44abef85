import ast
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest

import ember

ROOT = Path(__file__).parents[1]
# A module may import only from those before it, and some only from a few of those.
LAYERS = """
    _cpu _kernels _launch _strings _summary version row_tokens errors extras levels formats text
    plan models audit experiments runtime media prompts opening recording generation scoring model
    __init__ research harness cli __main__
""".split()  # noqa: SIM905
ONLY = {
    "models": {"errors", "formats", "plan"},
    "experiments": {"_summary", "errors", "formats", "plan"},
}
EXPORTS = {
    "ember": """Audio Batch Completion Context EmberError Event Experiment Image Manifest Model
        ModelInfo Outcome Run Sampler SamplerChain Score Site Stream Tokenizer Trace __version__
        load""",
    "ember.experiments": """ActivationStats Add Edits Patch ProjectOut Replace Scale Zero
        ZeroLayerOutput""",
    "ember.research": """AblationSweep Attribution Comparison ControlVector Extraction HeadScores
        Lens Metric PatchSweep Patterns Replay ablation_sweep attention_patterns compare
        direct_attribution extract head_scores kl_divergence logit_difference logit_lens
        mean_ablation mean_activations patch_sweep replay steering_vector strength_sweep
        validate_run""",
}


def layers_imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            package, layer, *_ = f"{name}.__init__".split(".")
            if package == "ember":
                yield layer


def test_imports_point_one_way():
    for path in (ROOT / "ember").rglob("*.py"):
        own = path.relative_to(ROOT / "ember").parts[0].removesuffix(".py")
        allowed = {own, *LAYERS[: LAYERS.index(own)]} & {own, *ONLY.get(own, LAYERS)}
        assert set(layers_imported_by(path)) <= allowed, path


@pytest.mark.parametrize("name", EXPORTS)
def test_the_exports_change_only_on_purpose(name):
    assert importlib.import_module(name).__all__ == EXPORTS[name].split()


def test_the_version_is_the_wheels():
    assert ember.__version__ == importlib.metadata.version("ember")


def test_running_a_model_imports_nothing_heavy(tiny_file):
    script = "import sys, ember; ember.load(sys.argv[1]).complete('a', 1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Pc", script, tiny_file()], text=True)
    assert not {"torch", "gguf", "huggingface_hub", "safetensors"} & set(modules.split())


def test_an_unbuilt_checkout_says_so():
    command = [sys.executable, "-S", "-Bc", "import ember"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "unbuilt source" in result.stderr.splitlines()[-1]
