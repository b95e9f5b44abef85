import ast
import graphlib
import importlib.metadata
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import ember
from ember.experiments.edits import Edit

ROOT = Path(__file__).parents[1]
# A package may import only from those before it, and some only from a few of those.
LAYERS = """
    _copies _cpu _faults _features _kernels _launch _strings _summary version lazy row_tokens errors
    extras intervals levels copies readings formats text media plan models convert backends display
    records experiments runtime api __init__ research audit harness torch cli __main__
""".split()  # noqa: SIM905
ONLY = {
    "display": {"errors", "extras", "formats", "intervals", "lazy"},
    "models": {"errors", "formats", "plan", "readings"},
    "backends": {"_cpu", "_features", "_kernels", "_launch", "errors", "extras", "levels"}
    | {"_copies", "copies", "formats", "plan"},
    "experiments": {"_summary", "errors", "formats", "lazy", "plan", "readings", "records"}
    | {"row_tokens", "text"},
}
EXPORTS = {
    "ember": """Audio Batch Completion Context EmberError Event Experiment Gradients Image Manifest
        Model ModelInfo Outcome Prompt ResultList Role Run Sampler SamplerChain Score Site Stream
        Tape Tokenizer Trace VariantRun __version__ hook load""",
    "ember.experiments": """ActivationStats Add AnyExperiment Cap Edits Interchange Job Knockout
        LowRank Noise Patch PerPrompt ProjectOut Replace Scale Where Zero ZeroLayerOutput""",
    "ember.research": """SAE AblationSweep Attribution AttributionGraph Circuit Comparison
        CompositionScores ControlVector Diverged Extraction FeatureSurvey Fit FittedLens HeadScores
        Lens LoadedLens Metric PatchSweep PathPatch Patterns Probe Replay ResultComparison Saliency
        StrengthSweep Sweep TokenValues Transcoders Validation ablation_sweep activation
        attention_patterns attribution_graph attribution_patching compare compare_results
        composition_scores direct_attribution extract find_circuit fit fit_lens head_scores
        integrated_gradients kl_divergence load_lens load_result log_probability logit_difference
        logit_lens loss mean_ablation mean_activations mean_logit patch_sweep path_patch
        probability_difference probe projection replay resample_ablation result_schema saliency
        steering_vector strength_sweep survey_features sweep token_values validate_run""",
}
# What a job may use beside the public names: checks, formats, records and the front door.
FOR_JOBS = """
    api.access api.batches api.gradients api.held api.jacobians api.origins api.piece api.prompts
    api.reader api.recording api.results api.stepping backends.capacity backends.cpu.kernels
    backends.meanwhile convert.sources copies display errors experiments.arrays experiments.learning
    experiments.signatures extras formats intervals lazy levels plan.heads plan.ops.along
    plan.ops.norm plan.products plan.sites plan.values readings records research row_tokens
    runtime.spans text version
""".split()  # noqa: SIM905
#: It hands on replay and compare, which import the jobs, and so it imports them on first use.
RESEARCH_EXPORTS = ROOT / "ember/research/__init__.py"
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in (ROOT / "ember").rglob("*.py")}


def package_of(path):
    return path.relative_to(ROOT / "ember").parts[0].removesuffix(".py")


def imports_of(tree):
    """Of ember: (module, name) pairs."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            assert not getattr(node, "level", 0), "a relative import"
            pair = (
                (node.module, alias.name) if isinstance(node, ast.ImportFrom) else (alias.name, "")
            )
            if pair[0].partition(".")[0] == "ember":
                yield pair


def test_imports_point_one_way():
    for path, tree in SOURCES.items():
        own = package_of(path)
        allowed = {own, *LAYERS[: LAYERS.index(own)]} & {own, *ONLY.get(own, LAYERS)}
        for module, name in imports_of(tree):
            layer = f"{module}.{name if name in LAYERS else '__init__'}".split(".")[1]
            is_exempt = path == RESEARCH_EXPORTS and layer == "audit"
            assert layer in allowed or is_exempt, f"{path} imports {module}"


def file_of(module, name):
    """The file that `from module import name` reads the name from. None if that is compiled."""
    if (ROOT / "ember" / f"{name}.pyx").exists():
        return None
    for path in (ROOT / module.replace(".", "/") / name, ROOT / module.replace(".", "/")):
        for file in (path.with_suffix(".py"), path / "__init__.py"):
            if file in SOURCES:
                return file
    return None


def cycle_in(sources):
    """Imports inside functions, and those for type checkers only, count too."""
    needs = {
        path: {file_of(*pair) for pair in imports_of(tree)} - {None, path}
        for path, tree in sources.items()
        if path != RESEARCH_EXPORTS
    }
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return {path.name for path in error.args[1]}
    return set()


def test_no_files_import_each_other_in_a_circle():
    assert cycle_in(SOURCES) == set()
    planted = {ROOT / "ember/row_tokens.py": ast.parse("def f(): from ember import errors")}
    assert cycle_in(SOURCES | planted) == {"row_tokens.py", "errors.py"}


#: Each is one idea in two forms: an op and a function, a thing and its view, or its protocol.
SHARED_CLASS_NAMES = {"Axis", "Edge", "Measure", "Node", "Softmax", "TopK"}


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for path, tree in SOURCES.items()
        for node in tree.body
        # The envelope has the form in which a file holds each thing, under that thing's name.
        if isinstance(node, ast.ClassDef) and path.name != "envelope.py"
    )
    repeated = {name for name, count in names.items() if count > 1 and not is_private(name)}
    assert repeated == SHARED_CLASS_NAMES


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(sources):
    """Attributes and imports that begin with an underscore, and that another package defines."""
    defined = defaultdict(set)
    for path, tree in sources.items():
        for node in ast.walk(tree):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(package_of(path))
            elif is_stored and isinstance(node, ast.Name):
                defined[node.id].add(package_of(path))
            elif (
                is_stored and isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
            ):
                defined[node.attr].add(package_of(path))
    for path, tree in sources.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                owners = defined[node.attr]
                is_inherited = ast.unparse(node.value) in ("self", "super()")
                if owners and not is_inherited and package_of(path) not in owners:
                    yield f"{path.name}: {ast.unparse(node)}"
        for module, name in imports_of(tree):
            if is_private(name) and module != "ember" and module.split(".")[1] != package_of(path):
                yield f"{path.name}: {module}.{name}"


def test_no_package_touches_anothers_private_names():
    assert list(foreign_private_names(SOURCES)) == []
    planted = {ROOT / "ember/research/planted.py": ast.parse("model._parts.backend")}
    assert list(foreign_private_names(SOURCES | planted)) == ["planted.py: model._parts"]


def experiments_classes():
    for name in ember.experiments.__all__:  # Their modules are imported on first use.
        getattr(ember.experiments, name)
    waiting = [ember.Experiment, Edit]
    while waiting:
        waiting += (kind := waiting.pop()).__subclasses__()
        if kind.__module__.startswith("ember.experiments."):
            yield kind.__name__


def class_tests(tree):
    """Where isinstance, issubclass, type or match asks for an experiment's class."""
    names = set(experiments_classes())
    for node in ast.walk(tree):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        compares_types = isinstance(node, ast.Compare) and "type(" in ast.unparse(node)
        is_a_test = called in ("isinstance", "issubclass") or isinstance(node, ast.MatchClass)
        if (is_a_test or compares_types) and names & set(re.findall(r"\w+", ast.unparse(node))):
            yield ast.unparse(node)


def test_only_the_experiments_package_knows_an_experiments_class():
    outside = (tree for path, tree in SOURCES.items() if package_of(path) != "experiments")
    assert [test for tree in outside for test in class_tests(tree)] == []
    assert len(list(class_tests(ast.parse("type(x) is Edits or isinstance(x, Zero)")))) == 2


def test_research_reaches_the_engine_only_by_public_names():
    for path, tree in SOURCES.items():
        if package_of(path) == "research" and path != RESEARCH_EXPORTS:
            allowed = tuple(f"ember.{name}" for name in FOR_JOBS)
            for module, name in imports_of(tree):
                is_public = name in EXPORTS.get(module, "").split()
                assert is_public or module.startswith(allowed), (path, module)


@pytest.mark.parametrize("name", EXPORTS)
def test_the_exports_change_only_on_purpose(name):
    assert importlib.import_module(name).__all__ == EXPORTS[name].split()


def test_every_source_file_is_installed():
    installed = Path(ember.__file__).parent
    assert [x for x in SOURCES if not (installed / x.relative_to(ROOT / "ember")).exists()] == []


def test_the_version_is_the_wheels():
    assert ember.__version__ == importlib.metadata.version("ember")


@pytest.mark.parametrize(
    "run",
    [
        "import ember; ember.load(sys.argv[1]).complete('a', 1)",
        "from ember.cli.main import main; assert not main(['-m', sys.argv[1], '-p', 'a'])",
    ],
)
def test_running_a_model_imports_nothing_heavy(tiny_file, run):
    script = f"import sys; {run}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-Pc", script, tiny_file()], text=True)
    assert not {"torch", "gguf", "hashlib", "huggingface_hub", "safetensors"} & {*modules.split()}
    unused = """api.adapters api.piece backends.reference display.views formats.sae.sae
        models.gemma4 models.projectors plan.ops.experts plan.ops.recurrences records.result_file
        plan.transforms.gradient plan.transforms.splice research runtime.variants api.context
        api.gradients api.projector api.recording api.scoring convert.cache formats.hub
        plan.ops.attention_gradients plan.ops.expert_steps runtime.saved_cache text.answers
        text.chat text.matching api.running experiments.actors experiments.edit_list
        experiments.snapshot formats.lora formats.prompt_fields formats.rows media.prepared
        records.manifest records.step_hashes records.trace audit cli.conversation
        cli.flags.edit cli.host experiments.reach runtime.stems text.regions text.turns
        formats.ollama_store plan.ops.kept"""
    for name in unused.split():
        assert importlib.import_module(f"ember.{name}").__name__ not in modules.split()


def test_an_unbuilt_checkout_says_so():
    command = [sys.executable, "-S", "-Bc", "import ember"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "unbuilt source" in result.stderr.splitlines()[-1]
