"""Jacobian and tuned lenses, against the libraries that frozen/regenerate_lenses.py ran."""

import json
import pickle
import shutil
from pathlib import Path

import gguf
import lens_cases as cases
import numpy as np
import pytest
from helpers import assert_same_bits, rewrite
from lens_cases import FOLDER, MAX_TOKENS, POSITIONS, PROMPTS, READ, WIDTH
from lora_cases import write_adapter

import ember
from ember import EmberError, research
from ember.cli.main import main
from ember.experiments import Add, Scale
from ember.formats.lenses.names import contradicting
from ember.formats.torch_writer import write_torch
from ember.research import fit_lens, load_lens, logit_lens

EXPECTED = np.load(FOLDER / "expected.npz")
EYE = np.eye(WIDTH, dtype=np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:the lens leaves out")


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    def converted(kind="f32", name="tiny-gpt2", **changes):
        folder = cases.write_checkpoint(tmp_path_factory.mktemp("lens") / name, **changes)
        path = folder.with_name("model.gguf")
        assert main(["convert", str(folder), "--type", kind, "--output", str(path)]) == 0
        return ember.load(path)

    return converted


@pytest.fixture(scope="module")
def gpt2(make):
    return make()


@pytest.fixture(scope="module")
def fitted(gpt2):
    """Do not save it: that changes how results record it."""
    return fit_lens(gpt2, PROMPTS, max_tokens=MAX_TOKENS)


def jacobian_file(path, layers, matrix=EYE, **more):
    write_torch(path, {"J": dict.fromkeys(layers, matrix), "d_model": len(matrix)} | more)
    return load_lens(path)


def tuned_folder(folder, **changes):
    shutil.copytree(FOLDER / "tuned", folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


# Fitting


def test_a_fit_agrees_with_transformer_lens(gpt2, tiny_file):
    for name, model in {"gpt2": gpt2, "llama": ember.load(tiny_file("llama", "f32"))}.items():
        with pytest.warns(UserWarning, match="leaves out 1 short prompt of 4. It needs 18 tokens"):
            lens = fit_lens(model, PROMPTS, max_tokens=MAX_TOKENS)
        assert (lens.n_prompts, lens.layers) == (3, list(range(model.info.n_layers - 1)))
        np.testing.assert_allclose(lens.matrices, EXPECTED[name], atol=1e-5)


@pytest.mark.parametrize("name", ["gemma2", "gemma4_moe", "gpt_oss", "olmo2", "qwen35", "gptneox"])
def test_a_matrix_predicts_a_small_change_in_any_family(tiny_file, name):
    model, ids, counted = ember.load(tiny_file(name, "f32")), READ, slice(3, -1)
    last, step = f"{model.info.n_layers - 1}:after_layer", 1e-3
    vector = np.random.RandomState(0).standard_normal(model.info.hidden_size)
    edits = (Add("0:after_layer", x * vector, positions=counted) for x in (step, -step))
    up, down = (model.run(ids, [last], experiment=edit)[last][counted] for edit in edits)
    change = (up - down).mean(axis=0) / (2 * step)
    [matrix] = fit_lens(model, ids, layers=0, skip_first=3).matrices
    assert np.linalg.norm(matrix @ vector - change) < 0.01 * np.linalg.norm(change)


def test_some_layers_have_the_bits_that_they_have_among_all(gpt2, fitted):
    some = fit_lens(gpt2, PROMPTS, [-2, 1], MAX_TOKENS)
    assert some.layers == [1, 2]
    assert_same_bits(some.matrices, fitted.matrices[1:])


def test_a_spliced_sae_changes_no_bit(job_model):
    plain, spliced = (fit_lens(job_model(case), PROMPTS[3]) for case in ("", "sae-"))
    assert_same_bits(spliced.matrices, plain.matrices)


def test_a_prompt_may_be_longer_than_the_context(gpt2):
    long, cut = (fit_lens(gpt2, ids, max_tokens=20) for ids in (READ * 100, (READ * 3)[:20]))
    assert_same_bits(long.matrices, cut.matrices)


def test_the_table_has_each_distance_from_the_identity(fitted):
    distances = np.linalg.norm(EXPECTED["gpt2"] - EYE, axis=(1, 2)) / np.sqrt(WIDTH)
    np.testing.assert_allclose(fitted.to_frame().distance, distances, rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": [READ, READ[:3]]}, "the longest prompt has 9 token.* needs 18 tokens"),
        ({"prompts": [[]]}, "prompt"),
        ({"max_tokens": 17}, "cut to 17 tokens"),
        ({"layers": [0, -1]}, "layer 3 is the last"),
        ({"layers": 4}, "there is no layer 4"),
        ({"skip_first": -1}, "skip_first must be at least 0"),
    ],
)
def test_what_cannot_be_fitted(gpt2, arguments, cause):
    with pytest.raises(EmberError, match=cause):
        fit_lens(gpt2, **{"prompts": PROMPTS} | arguments)


# Reading


def test_a_jacobian_lens_reads_as_in_transformer_lens(gpt2):
    read = logit_lens(gpt2, READ, POSITIONS, lens=load_lens(FOLDER / "jacobian.pt"))
    np.testing.assert_allclose(read.logits[1:], EXPECTED["jacobian_logits"], atol=1e-4)
    assert np.isnan(read.logits[0]).all()
    best = [(row.site, row.next_id) for row in read.top(1) if row.position == POSITIONS[0]]
    assert best == list(
        zip(read.sites[1:], EXPECTED["jacobian_logits"][:, 0].argmax(1), strict=True)
    )


@pytest.mark.parametrize("name", ["", "params.pt", "config.json"])
def test_a_tuned_lens_reads_as_in_tuned_lens(gpt2, name):
    read = logit_lens(gpt2, READ, POSITIONS, lens=load_lens(FOLDER / "tuned" / name))
    np.testing.assert_allclose(read.logits[:-1], EXPECTED["tuned_logits"], atol=1e-4)
    assert_same_bits(read.logits[-1], gpt2.run(READ, logits="all").logits[POSITIONS])


@pytest.mark.parametrize("layers", [[0, 1, 2], [0, 1, 2, 3], [1], [0, 2]])
def test_the_identity_gives_the_logit_lens_where_it_has_a_matrix(gpt2, layers, tmp_path):
    lens, edit = jacobian_file(tmp_path / "a.pt", layers), Scale("1:after_mlp", 3)
    read, plain = (logit_lens(gpt2, READ, "all", edit, each) for each in (lens, None))
    rows = sorted({*(layer + 1 for layer in layers), 4})
    assert_same_bits(read.logits[rows], plain.logits[rows])
    assert np.isnan(np.delete(read.logits, rows, axis=0)).all()
    labels = read.plot().axes[0].get_yticklabels()
    assert sorted(label.get_text() for label in labels) == [str(row - 1) for row in rows]


def test_a_checkpoint_of_jacobian_lens_is_its_mean(tmp_path):
    write_torch(tmp_path / "a.pt", {"jacobian_sum": {0: 4 * EYE}, "n_done": 4, "target_layer": 3})
    assert_same_bits(load_lens(tmp_path).arrays("0:after_layer")[0], EYE)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([EYE], "has no keys"),
        ({"W_enc": EYE}, "has .'W_enc'"),
        ({"J": {}}, "the layers .., of"),
        ({"J": {-1: EYE}}, "the layers .-1"),
        ({"J": {5000: EYE}}, "more than 1024 layers"),
        ({"J": {"a": EYE}}, "Expected `int`"),
        ({"J": {0: 1.0}}, "layer 0 is no tensor of floats"),
        ({"J": {0: EYE[:3]}}, r"the shape \(3, 32\), and not \(32, 32\)"),
        ({"J": {0: EYE}, "d_model": 5}, r"and not \(5, 5\)"),
        ({"J": {0: EYE * np.nan}}, "0:after_layer are not finite"),
        ({"jacobian_sum": {0: EYE}, "n_done": 0}, "of 0 prompts"),
        (
            {"J": {0: EYE}, "source_layers": [5]},
            "source_layers are .5., but it has matrices for .0",
        ),
        ({"0.weight": EYE}, "needs its config.json"),
    ],
)
def test_a_file_that_is_no_lens(value, cause, tmp_path):
    write_torch(tmp_path / "a.pt", value)
    with pytest.raises(EmberError, match=cause):
        load_lens(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 10**12}, "4.bias is missing"),
        ({"num_hidden_layers": 3}, "'3.weight', '3.bias'.*no place for"),
        ({"d_model": "wide"}, "Expected `int`.*d_model"),
        ({"lens_type": "mlp"}, "its lens_type is 'mlp'"),
    ],
)
def test_a_tuned_lens_must_fit_its_config(change, cause, tmp_path):
    with pytest.raises(EmberError, match=cause):
        load_lens(tuned_folder(tmp_path / "tuned", **change))


def test_what_is_no_lens(gpt2, tmp_path):
    logit_lens(gpt2, READ).save(tmp_path / "read.json")
    causes = {FOLDER: "several lenses", tmp_path: "no .pt file", "out/a.pt": "no file or folder"}
    for source, cause in (causes | {tmp_path / "read.json": "a result of logit_lens"}).items():
        with pytest.raises(EmberError, match=cause):
            load_lens(source)
    with pytest.raises(EmberError, match=r"must come from load_lens\(path\)"):
        logit_lens(gpt2, READ, lens="lens.pt")
    with pytest.raises(EmberError, match="needs a lens"):
        logit_lens(gpt2, READ, any_model=True)


# Another model


def test_a_lens_of_another_shape_is_refused(gpt2, make, model, fitted, tmp_path):
    unrecorded = jacobian_file(tmp_path / "a.pt", [0, 1, 2], 2 * EYE)
    shallower, deeper = make(n_layers=3), make(n_layers=5)
    for lens in (
        fitted,
        unrecorded,
        load_lens(FOLDER / "jacobian.pt"),
        load_lens(FOLDER / "tuned"),
    ):
        with pytest.raises(EmberError, match=r"another model.*its width is 32, and not 96"):
            logit_lens(model, READ, lens=lens, any_model=True)
        with pytest.raises(EmberError, match=r"another model.* layers, and this model has 3$"):
            logit_lens(shallower, READ, lens=lens, any_model=True)
        with pytest.raises(EmberError, match="the end of 4 layers, and this model has 5"):
            logit_lens(deeper, READ, lens=lens)


def test_a_fitted_lens_knows_its_model_at_any_quantization(gpt2, make, fitted, tmp_path):
    def as_bfloat16(_, weight):
        return ((weight.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)

    kind = gguf.GGMLQuantizationType.Q4_0
    matrices = {
        name: x for name, x in gpt2.weights.items() if x.ndim == 2 and "position" not in name
    }
    blocks = {name: (gguf.quants.quantize(x, kind), kind) for name, x in matrices.items()}
    coarse = ember.load(rewrite(gpt2.path, tmp_path / "q4.gguf", {"general.name": "b 7B"}, blocks))
    same = [coarse, make("q8_0"), make("bf16", changed=as_bfloat16)]
    others = {
        "other weights": make(changed=lambda _, x: x[::-1].copy() if x.ndim == 2 else x),
        "other norm weights": make(changed=lambda name, x: x * 1.01 if "ln_1" in name else x),
    }
    fitted.export(tmp_path / "a.pt")
    for lens in (fitted, load_lens(tmp_path / "a.pt")):
        for model in same:
            logit_lens(model, READ, lens=lens)
        for cause, model in others.items():
            with pytest.raises(EmberError, match=f"another model.*{cause}.*any_model"):
                logit_lens(model, READ, lens=lens)
            assert research.replay(logit_lens(model, READ, lens=lens, any_model=True), model).ok


def test_a_lens_that_was_fitted_with_an_adapter_needs_it(model, tmp_path):
    stem, ones = "base_model.model.model.layers.1.mlp.down_proj", np.full((160, 1), 0.1, "f")
    halves = {f"{stem}.lora_A.weight": ones.T, f"{stem}.lora_B.weight": ones[:96]}
    write_adapter(tmp_path / "lora", halves, {"peft_type": "LORA", "r": 1})
    tuned = model.with_adapter(tmp_path / "lora")
    plain, adapted = (fit_lens(each, READ, skip_first=6) for each in (model, tuned))
    assert (plain.matrices != adapted.matrices).any()
    for lens in (plain, adapted):
        logit_lens(tuned, READ, lens=lens)
    with pytest.raises(EmberError, match="with an adapter that this model lacks"):
        logit_lens(model, READ, lens=adapted)


def test_a_published_lens_is_refused_by_its_name(make, tmp_path):
    model = make(name="pythia-70m")
    for name, is_refused in {"pythia-70m": False, "pythia-70m-deduped": True}.items():
        lenses = [
            jacobian_file(tmp_path / f"{name}_jacobian_lens.pt", [0, 1, 2]),
            jacobian_file(tmp_path / f"{name}.pt", [1], metadata={"model_name": name}),
            load_lens(tuned_folder(tmp_path / name, base_model_name_or_path=f"EleutherAI/{name}")),
        ]
        for lens in lenses:
            logit_lens(model, READ, lens=lens, any_model=is_refused)
            if is_refused:
                with pytest.raises(EmberError, match="70m-deduped, and this is pythia-70m"):
                    logit_lens(model, READ, lens=lens)


@pytest.mark.parametrize(
    ("wanted", "repository", "others", "is_refused"),
    [
        ("gpt2", "openai-community/gpt2", ["gpt2", "gpt2-Q8_0"], False),
        ("gpt2-small", None, ["Gpt2", "gpt2.Q4_K_M"], False),
        ("gpt2", "microsoft/DialoGPT-small", ["DialoGPT-small"], True),
        ("gpt2", None, ["gpt2-imdb", "model"], True),
        ("gpt2", "me/imdb_gpt2", ["imdb_gpt2", "imdb_gpt2-F32"], True),
        pytest.param("a" * 10**6, None, ["gpt2"], False, id="huge"),
        ("EleutherAI/pythia-160m", None, ["gpt2", "model"], True),
        ("/runs/7/checkpoint", "openai-community/gpt2", ["gpt2"], False),
        ("my", "openai-community/gpt2", ["gpt2"], False),
        ("meta-llama/Llama-2-7b-hf", None, ["LLaMA v2", "model"], False),
        ("meta-llama/Llama-2-7b-hf", None, ["LLaMA v2", "llama-2-7b.Q4_K_M"], False),
        ("meta-llama/Llama-2-7b-hf", None, ["LLaMA v2", "llama-2-7b-chat.Q4_K_M"], True),
        ("Llama-3.1-8B-Instruct", None, ["Meta Llama 3.1 8B Instruct", "a"], False),
        ("Llama-3.1-8B", None, ["Meta Llama 3.1 8B Instruct", "a"], True),
        ("Llama-3.1-8B", "meta-llama/Meta-Llama-3-8B", ["Meta-Llama-3-8B"], True),
        ("gemma-3-1b-pt", None, ["", "google_gemma-3-1b-pt-IQ4_XS"], False),
        ("gemma-3-1b-pt", None, ["Gemma 3 1b It", "a"], True),
        ("gemma-3-1b-it", None, ["Gemma 3 1b It Qat", "gemma-3-1b-it-qat-Q4_0"], False),
        ("gemma-4-E2B", None, ["Gemma-4-E2B-It", "a"], True),
        ("Qwen/Qwen3-8B", None, ["Models", "Qwen_Qwen3-8B-UD-Q4_K_XL"], False),
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base", ["Qwen3-8B-Base"], True),
        ("gpt-oss-20b", None, ["Gpt Oss 20b", "gpt-oss-20b-mxfp4"], False),
    ],
)
def test_which_names_are_of_one_model(wanted, repository, others, is_refused):
    assert (contradicting(wanted, repository, others) is not None) == is_refused


def test_a_lens_of_the_first_layers_is_taken_by_the_model_that_it_names(make, tmp_path):
    model = make(name="pythia-70m")
    logit_lens(model, READ, lens=jacobian_file(tmp_path / "pythia-70m_jacobian_lens.pt", [0, 1]))
    with pytest.raises(EmberError, match="seems, by its matrices, to lead to the end of 3 layers"):
        logit_lens(model, READ, lens=jacobian_file(tmp_path / "lens.pt", [0, 1]))
    with pytest.raises(EmberError, match="its file's name says that it was fitted on gpt2"):
        logit_lens(model, READ, lens=jacobian_file(tmp_path / "gpt2_jacobian_lens.pt", [1]))


# Saving and replaying


def test_a_folder_gives_its_only_lens_in_any_form(gpt2, tmp_path):
    lens = fit_lens(gpt2, PROMPTS[3], layers=1)
    lens.save(tmp_path / "mine.json")
    loaded = load_lens(tmp_path)
    assert (loaded.sha256, loaded.sites) == (lens.sha256, ["1:after_layer"])
    assert_same_bits(loaded.arrays("1:after_layer")[0], lens.matrices[0])
    assert load_lens(shutil.copy(tmp_path / "mine.json", tmp_path / "bare")).sha256 == lens.sha256
    logit_lens(gpt2, READ, lens=fit_lens(gpt2, PROMPTS[3], layers=2)).save(tmp_path / "read.json")
    with pytest.raises(EmberError, match=r"Name one of lens-\w+\.pt, mine\.json"):
        load_lens(tmp_path)


def test_the_other_forms_that_transformer_lens_reads(tmp_path):
    write_torch(tmp_path / "a.pt", {"jacobian_sum": {"1": 6 * EYE}, "n_prompts": 3})
    lens = load_lens(tmp_path / "a.pt")
    assert lens.n_prompts == 3
    assert_same_bits(lens.arrays("1:after_layer")[0], 2 * EYE)


def test_no_output_replaces_a_tuned_lens_settings(gpt2, tmp_path):
    read = logit_lens(gpt2, READ, lens=load_lens(tuned_folder(tmp_path / "tuned")))
    with pytest.raises(EmberError, match="would overwrite an input"):
        read.save(tmp_path / "tuned/config.json")


def test_a_lens_is_the_same_in_every_form(gpt2, tmp_path):
    lens = fit_lens(gpt2, PROMPTS[3])
    expected = logit_lens(gpt2, READ, lens=lens)
    lens.save(tmp_path / "a.json")
    lens.export(tmp_path / "a.pt")
    forms = [lens, load_lens(tmp_path / "a.json"), load_lens(tmp_path / "a.pt")]
    for form, name in zip(forms * 2, ["a.json", "a.json", "a.pt"] * 2, strict=True):
        read = logit_lens(gpt2, READ, lens=pickle.loads(pickle.dumps(form)))
        assert_same_bits(read.logits, expected.logits)
        read.save(tmp_path / "read.json")
        recorded = json.loads((tmp_path / "read.json").read_text())["settings"]["lens"]
        assert recorded["sha256"] == expected.origin.settings["lens"]["sha256"]
        assert recorded["path"] == name
        assert research.replay(tmp_path / "read.json", gpt2).ok
    assert not list(tmp_path.glob("lens-*"))


def test_an_unsaved_lens_goes_beside_its_result(gpt2, fitted, tmp_path):
    read = logit_lens(gpt2, READ, lens=fitted)
    assert research.replay(pickle.loads(pickle.dumps(read)), gpt2).ok
    (tmp_path / "first").mkdir()
    read.save(tmp_path / "first/read.json")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert research.replay(moved / "read.json", gpt2).ok
    [file] = moved.glob("lens-*.pt")
    file.unlink()
    with pytest.raises(EmberError, match=f"the lens {file.name} is not on this machine"):
        research.replay(moved / "read.json", gpt2)
    shutil.copy(FOLDER / "jacobian.pt", file)
    with pytest.raises(EmberError, match="is not the result's lens"):
        research.replay(moved / "read.json", gpt2)


def test_results_are_compared_through_one_lens(gpt2, make, fitted):
    read, rounded = logit_lens(gpt2, READ, "all", lens=fitted), make("q8_0")
    for other in (rounded, logit_lens(rounded, READ, "all", lens=fitted, any_model=True)):
        compared = research.compare_results(read, other)
        assert len(compared.names) == cases.N_LAYERS * len(READ)
        assert 0 < compared.largest_difference < 0.02
    for lens in (None, load_lens(FOLDER / "jacobian.pt")):
        with pytest.raises(EmberError, match="not of one job: lens"):
            research.compare_results(read, logit_lens(gpt2, READ, "all", lens=lens))


def test_an_altered_lens_is_refused(gpt2, tmp_path):
    fit_lens(gpt2, PROMPTS[3]).save(path := tmp_path / "a.json")
    document = json.loads(path.read_text())
    document["values"]["matrices"]["data"][0][0][0] = 9.0
    path.write_text(json.dumps(document))
    with pytest.raises(EmberError, match="has been changed since it was made"):
        load_lens(path)


def test_the_commands(gpt2, fitted, cli):
    def run(*arguments):
        return cli(*arguments, "-m", gpt2.path, prefix=())

    Path("in.jsonl").write_text("".join(json.dumps({"ids": ids}) + "\n" for ids in PROMPTS))
    fit = "fit-lens", "--input", "in.jsonl", "--field", "ids", "--max-tokens", MAX_TOKENS
    assert "the lens would be lost" in run(*fit)[2]
    code, out, err = run(*fit, "--save", "a.json", "--export", "a.pt", "--checkpoint", "c")
    assert (code, "wrote a.pt" in err, "distance" in out) == (0, True, True), err
    assert_same_bits(load_lens("a.json").matrices, fitted.matrices)
    read = "lens", "--ids", "-p", READ, "--save", "r.json", "--json", "j.json", "--html", "p.html"
    for source in ("a.json", "a.pt"):
        code, out, err = run(*read, "--lens", source)
        assert (code, "0:after_layer" in out, "0:before_layer" in out) == (0, True, False), err
        expected = logit_lens(gpt2, READ, lens=fitted).logits
        assert_same_bits(research.load_result("r.json").logits, expected)
        assert "Jacobian lens" in Path("p.html").read_text()
        assert json.loads(Path("j.json").read_text())["lens"]["kind"] == "jacobian"
        assert run("replay", "r.json")[0] == 0
    assert run("replay", "a.json")[0] == 0
    again = run("lens", "-p", "a", "--lens", "a.json", "--save", "a.json")
    assert "would overwrite its own lens" in again[2]
