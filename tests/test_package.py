import ast
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ember
from ember.formats.hub import is_repo_id

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text("utf-8")]
# A module may import only from those before it.
LAYERS = [
    "_cpu",
    "_kernels",
    "_strings",
    "_summary",
    "version",
    "row_tokens",
    "errors",
    "extras",
    "levels",
    "formats",
    "text",
    "plan",
    "models",
    "audit",
]
LAYERS += [
    "experiments",
    "runtime",
    "media",
    "prompts",
    "opening",
    "recording",
    "generation",
    "scoring",
    "model",
]
LAYERS += ["__init__", "research", "harness", "cli", "__main__"]


def test_the_version_is_the_wheels():
    assert ember.__version__ == importlib.metadata.version("ember")


def test_imports_point_one_way():
    for path in (ROOT / "ember").rglob("*.py"):
        own = path.relative_to(ROOT / "ember").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ember":
                used = f"{node.module}.{node.names[0].name}".split(".")[1]
                assert LAYERS.index(used) <= LAYERS.index(own), path
                assert (own, used) not in {("models", "text"), ("experiments", "models")}


def test_running_a_model_imports_nothing_heavy(tiny_file):
    script = "import sys, ember; ember.load(sys.argv[1]).complete('a', 1); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Pc", script, tiny_file()], text=True)
    assert not {"torch", "gguf", "huggingface_hub", "safetensors"} & set(modules.split())


def test_an_unbuilt_checkout_says_so():
    command = [sys.executable, "-S", "-Bc", "import ember"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "unbuilt source" in result.stderr.splitlines()[-1]


@pytest.mark.real
def test_the_circuit_example(real_file, tmp_path):
    command = [sys.executable, ROOT / "examples/ioi_circuit.py", real_file("openai-community/gpt2")]
    assert re.search(
        r"9\.9 .* name mover", subprocess.check_output(command, text=True, cwd=tmp_path)
    )
    assert (tmp_path / "ioi_circuit.png").exists()


@pytest.mark.real
def test_the_image_example(real_file, tmp_path):
    path = real_file("HuggingFaceTB/SmolVLM-256M-Instruct")
    command = [
        sys.executable,
        ROOT / "examples/patch_image.py",
        path,
        path.with_name(f"mmproj-{path.name}"),
    ]
    image, _, last = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()
    assert "[0, 1, 2" in image
    assert last.endswith("29]")


@pytest.mark.real
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_in_the_docs(real_file, tmp_path, monkeypatch, page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        ember.formats.sources, "_cached", lambda s: real_file(s) if is_repo_id(str(s)) else None
    )
    exec("\n".join(blocks), {})
