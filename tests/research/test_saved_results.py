"""Saving, loading and replaying results."""

import copy
import dataclasses
import gc
import json
import pickle
import random
import shutil
import weakref
from functools import cache
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from helpers import load_at, rewrite
from result_cases import BACKGROUND, CASES, CLEAN, CORRUPT, METRIC, OTHERS, direction
from sae_cases import exact_tensors, write_sae

import ember
from ember import EmberError, research
from ember.api.access import parts_of
from ember.experiments import ActivationStats, Add, PerPrompt, Scale, Zero
from ember.records.exact_json import plain, read_array
from ember.research import load_result, replay

PINNED = Path(__file__).parents[1] / "pinned"


@pytest.fixture(scope="module")
def saved(tiny_file, tmp_path_factory):
    """Each case's result, made with two threads, and its file."""
    model, folder = ember.load(tiny_file(), threads=2), tmp_path_factory.mktemp("results")

    @cache
    def make(case):
        (result := CASES[case](model)).save(folder / f"{case}.json")
        return result, folder / f"{case}.json"

    return make


@pytest.fixture(scope="module")
def portable(tiny_file):
    return load_at("portable", tiny_file(), threads=1)


def laid_out(value):
    """All that is public in a result, with each type, and arrays as their bytes."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, research.Circuit):
        return value.to_graph(), value.nodes, value.clean.tobytes(), value.corrupt.tobytes()
    if dataclasses.is_dataclass(value):
        return type(value), {k: laid_out(v) for k, v in vars(value).items() if k[0] != "_"}
    if isinstance(value, dict):
        return type(value), [(laid_out(key), laid_out(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(laid_out, value))
    return type(value), repr(value)


def edited(path, folder, change):
    change(document := json.loads(path.read_text()))
    (folder / "edited.json").write_text(json.dumps(document))
    return folder / "edited.json"


@pytest.mark.filterwarnings("ignore:this model's heads share")
@pytest.mark.parametrize("case", CASES)
def test_a_result_comes_back_and_replays_on_one_portable_thread(case, saved, portable, tmp_path):
    result, path = saved(case)
    loaded = load_result(path)
    assert laid_out(loaded) == laid_out(result)
    assert loaded.origin.prompts == result.origin.prompts
    outcome = replay(path, portable)
    assert (outcome.causes, outcome.notes) == ([], [])
    assert outcome.values_checked > 0

    for twin in (loaded, pickle.loads(pickle.dumps(loaded))):
        twin.save(tmp_path / "again.json")
        first, second = (json.loads(each.read_text()) for each in (path, tmp_path / "again.json"))
        assert first | {"created_at_unix": 0} == second | {"created_at_unix": 0}


@pytest.mark.parametrize("path", sorted(PINNED.glob("results/*.json")), ids=lambda path: path.stem)
def test_pinned_results_replay(path, monkeypatch):
    monkeypatch.chdir(PINNED)
    outcome = replay(path)
    assert (outcome.causes, outcome.notes) == ([], [])
    assert outcome.values_checked > 0


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_result_is_shown_as_a_fresh_one_and_its_repr_is_short(case, saved):
    result, path = saved(case)
    loaded = load_result(path)
    assert (repr(loaded), loaded._repr_html_()) == (repr(result), result._repr_html_())
    assert len(repr(result)) < 700
    assert "\n" not in repr(result)


def test_the_file_is_strict_json_that_says_what_was_run(saved, model):
    result, path = saved("patch-positions")
    document = json.loads(path.read_text(), parse_constant=pytest.fail)
    jsonschema.validate(document, research.result_schema())
    assert document["model"]["sha256"] == model.sha256
    assert document["runtime"]["ember_version"] == ember.__version__
    assert [each["ids"] for each in document["prompts"]["corrupt"]] == CORRUPT
    assert document["settings"] == {
        "over": "residual",
        "direction": "noise",
        "layers": [1],
        "positions": [[1, 4], [2, 3]],
    }
    assert [step["kind"] for step in document["experiment"]] == ["scale", "noise"]
    assert document["values"]["values"]["data"] == result.values.tolist()


def test_text_and_parts_of_characters_are_kept(model, tmp_path):
    model.score(text := "the rain é🙂").save(tmp_path / "score.json")
    [prompt] = json.loads((tmp_path / "score.json").read_text())["prompts"]["prompt"]
    assert prompt["text"].endswith(text)
    loaded = load_result(tmp_path / "score.json")
    assert loaded.origin.token_bytes(loaded.tokens) == model.tokenizer.token_bytes(loaded.tokens)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_any_bits_of_an_array_survive(dtype):
    draw = np.random.RandomState(0)
    special = np.array([np.nan, np.inf, -np.inf, -0.0, 1e-45]).astype(
        dtype if dtype[0] == "f" else "f"
    )
    shapes = [(0, 3), (1,), (3, 0), (2, 3, 4), (700,), (150, 150)]
    noise = [draw.bytes(np.prod(shape) * np.dtype(dtype).itemsize) for shape in shapes]
    arrays = [
        np.frombuffer(x, dtype).reshape(shape) for x, shape in zip(noise, shapes, strict=True)
    ]
    for array in (special, -special, arrays[3].T, *arrays):
        back = read_array(json.loads(json.dumps(plain(array), allow_nan=False)))
        assert laid_out(back) == laid_out(array)
    assert plain(special)["data"][:3] == ["NaN", "Infinity", "-Infinity"]


def test_one_changed_bit_is_caught_and_located(saved, model, tmp_path):
    def change(document):
        row = document["values"]["values"]["data"][1][0]
        row[1] = float(np.nextafter(row[1], 9))

    path = edited(saved("patch-positions")[1], tmp_path, change)
    outcome = replay(path, model)
    assert not outcome
    assert outcome.field == "values.values[1][0][1]"
    [cause] = outcome.causes
    assert "(prompt 1, layer 1, position 3 " in cause
    assert repr(float(saved("patch-positions")[0].values[1, 0, 1])) in cause


def floats_in(value, field="values"):
    """Each list that holds a float, that float's index, and its path."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        own = (
            field
            if key == "data"
            else f"{field}.{key}"
            if isinstance(key, str)
            else f"{field}[{key}]"
        )
        if isinstance(item, float):
            yield value, key, own
        elif isinstance(item, dict | list) and key != "timings":
            yield from floats_in(item, own)


@pytest.mark.parametrize("case", [c for c in CASES if c != "steering"])
def test_a_random_changed_value_is_located(case, saved, model, tmp_path):
    fields = []

    def change(document):
        holder, key, field = random.Random(case).choice(list(floats_in(document["values"])))
        holder[key] += 0.25
        fields.append(field)

    assert [replay(edited(saved(case)[1], tmp_path, change), model).field] == fields


@pytest.mark.parametrize(
    ("case", "change", "field"),
    [
        ("steering", lambda d: d["values"]["items"][1].update(text="x"), "values.items[1].text"),
        ("sweep", lambda d: d["experiment"].pop(), "values.values[0][0]"),
        ("patch", lambda d: d["settings"].update(direction="noise"), "values.values"),
        ("ablation-resample", lambda d: d["settings"].update(seed=1), "values.values"),
        ("lens", lambda d: d["tokens"].update({"70": " Mary"}), "the id 70 was ' Mary'"),
        ("head-scores", lambda d: d["prompts"]["prompts"].reverse(), "prompts.prompts[0]"),
    ],
)
def test_a_file_that_tells_another_story_does_not_replay(case, change, field, saved, tmp_path):
    assert field in replay(edited(saved(case)[1], tmp_path, change)).causes[0]


@pytest.mark.parametrize(
    ("field", "value"), [("layers", [1, 0]), ("direction", "noise"), ("rule", "exact")]
)
def test_a_sample_of_prompts_checks_what_the_values_are_of(field, value, saved, model, tmp_path):
    path = edited(saved("estimates")[1], tmp_path, lambda d: d["values"].update({field: value}))
    assert f"values.{field}" in str(replay(path, model, sample=1, seed=0).field)


class Counting(ember.Experiment):
    """Zeroes a site, and notes the prompts that it was run on."""

    def __init__(self, number, seen):
        self.number, self.seen = number, seen

    def sites(self, model):
        return ["1:neurons"]

    def on_site(self, event, values):
        self.seen.update((prompt, self.number) for prompt in event.sequences.tolist())
        values[:, self.number] = 0


def test_a_sample_computes_only_its_cells_and_checks_just_those(model):
    seen = set()
    variants = [Counting(number, seen) for number in range(6)]
    result = research.sweep(model, CLEAN + OTHERS, variants, research.loss())
    seen.clear()
    outcome = replay(result, model, variants=variants, sample=5, seed=1)
    drawn = set(seen)
    assert outcome.ok
    assert len(drawn) == 5
    assert outcome.notes == ["5 of the 24 cells were drawn, with the seed 1"]
    assert outcome.values_checked == 5 + len({prompt for prompt, _ in drawn})
    for cell in np.ndindex(4, 6):
        changed = copy.deepcopy(result)
        changed.values[cell] += 1
        assert replay(changed, model, variants=variants, sample=5, seed=1).ok == (cell not in drawn)


@pytest.mark.parametrize("case", CASES)
def test_a_sample_of_any_result_agrees(case, saved, model):
    outcome = replay(saved(case)[1], model, sample=1)
    assert outcome.ok, outcome
    assert outcome.values_checked
    assert outcome.notes[0].startswith(("1 of the", "this "))


@pytest.mark.parametrize("job", [research.direct_attribution, research.attribution_patching])
def test_a_sample_of_an_attribution_checks_just_its_prompts(job, model):
    pairs = [CLEAN, CORRUPT] if job is research.attribution_patching else [CLEAN]
    result, caught = job(model, *pairs, metric=METRIC, experiment=BACKGROUND[0]), []
    for number in range(2):
        changed = copy.deepcopy(result)
        (changed.values if pairs[1:] else changed.heads)[number, 1, 2] += 1
        caught.append(replay(changed, model, sample=1, seed=0).field)
    assert caught.count(None) == 1
    assert caught[1].endswith("[1][1][2]")


def test_features_surveys_and_their_sae(model, tmp_path, monkeypatch):
    write_sae(tmp_path / "sae", exact_tensors(96), prepend_bos=False)
    spliced = model.splice(research.SAE.load(tmp_path / "sae"))
    sweep = research.ablation_sweep(spliced, CLEAN, "features", metric=METRIC, positions=-1)
    assert replay(sweep, model, sample=12, seed=0).ok

    (corpus := tmp_path / "corpus.txt").write_text("the rain in spain\n1234, he said\n")
    for limit in (100, 5):
        monkeypatch.setattr("ember.research.jobs.survey_features._MOST_RECORDED", limit)
        survey = research.survey_features(spliced, corpus, n_examples=2)
        survey.save(path := tmp_path / f"{limit}.json")
        loaded = load_result(path)
        assert laid_out(loaded) == laid_out(survey)
        assert all(loaded.examples(feature) == survey.examples(feature) for feature in range(20))
        assert replay(path).ok
    corpus.write_text("another text\n")
    assert replay(tmp_path / "100.json").ok
    with pytest.raises(
        EmberError, match=r"settings\.corpus, .*corpus\.txt, is not on this machine"
    ):
        replay(tmp_path / "5.json")


def test_images_are_stored_as_their_rows(seeing, tmp_path):
    prompt = ["a", ember.Image(np.arange(1200, dtype=np.uint8).reshape(20, 20, 3)), "b"]
    runs = seeing.run_batch([prompt], ["1:after_mlp"])
    runs.save(tmp_path / "runs.json")
    assert load_result(tmp_path / "runs.json")[0].media_positions == runs[0].media_positions != []
    assert replay(tmp_path / "runs.json").ok
    with pytest.raises(EmberError, match=r"nothing at vision\.0:heads can be computed again"):
        replay(seeing.run_batch([prompt], experiment=Scale("vision.0:heads", 2)))


def test_a_loaded_circuit_runs_only_with_its_model(saved, model, tiny_file):
    for case in ("circuit", "circuit-held-out"):
        circuit, path = saved(case)
        assert load_result(path, model).faithfulness([5, 50]) == circuit.faithfulness([5, 50])
    assert load_result(path).resized(30).edges == circuit.resized(30).edges
    with pytest.raises(EmberError, match=r"give its model: load_result\(path, model\)"):
        load_result(path).faithfulness()
    with pytest.raises(EmberError, match="was not made by this model: another model file"):
        load_result(path, ember.load(tiny_file("llama", "f16")))


def test_code_is_never_stored_and_must_be_passed_in(model, tmp_path):
    def spread(logits):
        return float(logits.max() - logits.min())

    def halve(event, values):
        return values / 2

    experiment = [Zero("0:heads", heads=[0]), ember.hook("0:after_mlp", halve)]
    result = research.ablation_sweep(model, CLEAN, metric=spread, experiment=experiment)
    result.save(path := tmp_path / "own.json")
    assert "logits.max" not in path.read_text()
    with pytest.raises(
        EmberError, match=r"metric \(spread\) and experiment \(halve\), which ember"
    ):
        replay(path)
    assert load_result(path).origin.facts()["Replay"] == (
        "research.replay('own.json', metric=..., experiment=...)"
    )
    assert replay(path, metric=spread, experiment=experiment).ok
    causes = replay(path, metric=spread, experiment=experiment[1]).causes
    assert causes[0].startswith("experiment")
    assert any(cause.startswith("values.values[0][0][") for cause in causes)


def test_a_subclass_of_an_edit_is_code_and_an_observer_is_nothing(model):
    class Doubling(Zero):
        def _changed(self, chosen, at, row_shape):
            return 2 * chosen

    with pytest.raises(EmberError, match=r"experiment \(Doubling\)"):
        replay(model.score(CLEAN[0], Doubling("0:heads")))
    assert replay(model.score(CLEAN[0], ActivationStats())).ok


def test_what_is_recorded_is_what_was_run(model, tmp_path):
    prompts, answers, layers = copy.deepcopy(CLEAN), [40, 41], [0, 1]
    array, scale = direction(model), Scale("0:heads", 0.5, heads=[1])
    each = Scale("1:heads", PerPrompt([2, 3]))
    result = research.ablation_sweep(
        model,
        iter(prompts),
        metric=(metric := research.logit_difference(answers, iter([50, 51]))),
        ablation="resample",
        resample_from=iter(OTHERS),
        layers=layers,
        positions=iter([1, 2]),
        experiment=[Add("0:after_mlp", array), scale, each],
    )
    own = research.sweep(model, prompts, (Scale("0:heads", x) for x in (0, 2)), metric)
    runs = model.run_batch(iter(prompts), iter(["0:heads"]), positions=iter([1]))
    prompts[0][0], answers[0], array[:], scale.factor, each.edits[0].factor = 1, 2, 3, 4, 5
    scale.heads.append(0), layers.pop()
    for each in (result, own, runs):
        each.save(tmp_path / "result.json")
        assert replay(tmp_path / "result.json", model).ok


def test_a_batch_is_still_a_list_but_a_changed_one_is_not_saved(model, tmp_path):
    scores = model.score_batch(CLEAN)
    assert isinstance(scores, list)
    assert scores + scores[:1] == [scores[0], scores[1], scores[0]]
    with pytest.raises(EmberError, match="one item of a score_batch: save the whole list"):
        scores[0].save(tmp_path / "one.json")
    scores.reverse()
    with pytest.raises(EmberError, match="added, removed or moved"):
        scores.save(tmp_path / "scores.json")
    assert not list(tmp_path.iterdir())
    model.run_batch([]).save(tmp_path / "none.json")
    assert load_result(tmp_path / "none.json") == []


def test_the_origin_is_no_field_and_a_replaced_result_has_none(saved, tmp_path):
    result = saved("head-scores")[0]
    assert list(vars(result)) == [field.name for field in dataclasses.fields(result)]
    with pytest.raises(EmberError, match="no record of what it was computed from"):
        dataclasses.replace(result, induction=result.induction * 2).save(tmp_path / "x.json")


def test_a_result_neither_hashes_its_model_nor_keeps_it_open(tiny_file):
    model = ember.load(tiny_file())
    results = [model.score(CLEAN[0], BACKGROUND), model.run_batch(CLEAN), CASES["patch"](model)]
    unpickled = pickle.loads(pickle.dumps(results))
    assert "sha256" not in vars(parts_of(model).identity)
    file = weakref.ref(parts_of(model).file)
    model.close()
    gc.collect()
    assert file() is None
    assert all(map(replay, results + unpickled))


def test_a_call_still_ends_if_its_model_is_closed_meanwhile(tiny_file):
    model = ember.load(tiny_file())
    closing = ember.hook("0:heads", lambda event, values: model.close(), observation_only=True)
    assert replay(model.run_batch(CLEAN, experiment=closing)).ok


def test_a_result_of_a_replaced_model_is_not_saved_under_the_new_hash(tiny_file, tmp_path):
    path = shutil.copy(tiny_file(), tmp_path / "m.gguf")
    with ember.load(path) as model:
        score = model.score(CLEAN[0])
    gc.collect()
    shutil.copy(tiny_file("llama", "f16"), path)
    with pytest.raises(EmberError, match="has been replaced since it made this result"):
        score.save(tmp_path / "score.json")
    assert score.origin.facts()["SHA-256"].startswith("unknown")


def test_another_model_is_named_and_other_metadata_is_only_noted(saved, tiny_file, tmp_path):
    path = saved("patch")[1]
    outcome = replay(path, tiny_file("llama", "f16"))
    assert outcome.causes[0].startswith("another model file")
    assert "--compare" in outcome.notes[0]
    assert "runtime.precision" in replay(path, ember.load(tiny_file(), precision="fast")).causes[0]
    outcome = replay(path, rewrite(tiny_file(), tmp_path / "m.gguf", {"general.license": "mit"}))
    assert outcome.ok
    assert "no tensor differs" in outcome.notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(format_version=3), "format_version is 3, .* upgrade ember"),
        (lambda d: d.pop("format"), "the top level: .* missing required field `format`"),
        (lambda d: d.update(job="os.system"), "damaged at job: 'os.system' is not one of"),
        (lambda d: d["settings"].update(checkpoint="x"), "at settings: .*`checkpoint`"),
        (lambda d: d["model"].update(sha256="12"), r"at model\.sha256"),
        (lambda d: d["values"].pop("clean"), "at values: .* missing required field `clean`"),
        (lambda d: d["values"]["values"]["data"][1][0].pop(), r"values\.values: .*data\[1\]\[0\]"),
        (lambda d: d["values"]["clean"].update(data=[1, None]), r"values\.clean: .*\[1\] is None"),
        (lambda d: d["values"]["columns"].pop(), r"values\.values: its column axis has 6"),
        (lambda d: d["prompts"]["clean"][1].update(text="hi"), r"prompts\.clean\[1\]\.text"),
        (lambda d: d["tokens"].update({"11": 5}), r"at tokens\.11"),
        (lambda d: d["settings"].update(positions=[[1], [99]]), r"settings\.positions: it has 99"),
        (lambda d: d["settings"].update(layers=[10**400]), r"settings\.layers\[0\]"),
        (lambda d: d["values"]["clean"].update(data=[10**400, 1]), r"values\.clean: .* too large"),
    ],
)
def test_a_damaged_or_newer_file_names_the_field(change, message, saved, tmp_path):
    path = edited(saved("patch")[1], tmp_path, change)
    for read in (load_result, replay):
        with pytest.raises(EmberError, match=rf"edited\.json.*{message}"):
            read(path)


def places_in(value):
    for key in list(value) if isinstance(value, dict) else range(min(2, len(value))):
        yield value, key
        if isinstance(value[key], dict | list) and key not in (
            "gguf_metadata",
            "tensor_crc32",
            "tokens",
        ):
            yield from places_in(value[key])


def damage(document, draw):
    holder, key = draw.choice(list(places_in(document)))
    if draw.random() < 0.3:
        del holder[key]
    else:
        holder[key] = draw.choice([None, -1, 0, 1, 999, 0.5, "x", True, [], {}, [0], [[]]])


@pytest.mark.parametrize("case", CASES)
def test_random_damage_never_ends_in_a_traceback(case, saved, model, tmp_path):
    draw, n_noticed = random.Random(case), 0
    for _ in range(4):
        path = edited(saved(case)[1], tmp_path, lambda document: damage(document, draw))
        try:
            n_noticed += not replay(path, model)
        except EmberError:
            n_noticed += 1
    assert n_noticed


def test_an_experiment_whose_parameters_fail_still_runs_and_saves(model, tmp_path):
    class Halve(ember.Experiment):
        name = "halve"

        def sites(self, info):
            return ["0:after_mlp"]

        def on_site(self, event, values):
            values *= 0.5

        def parameters(self):
            raise NotImplementedError

    expected = model.score(CLEAN[0], experiment=Scale("0:after_mlp", 0.5))
    score = model.score(CLEAN[0], experiment=Halve())
    assert score.logprobs.tobytes() == expected.logprobs.tobytes()
    score.save(tmp_path / "score.json")
    assert replay(tmp_path / "score.json", model, experiment=Halve()).ok


def test_a_call_that_cannot_be_saved_does_not_ask_for_parameters(model, monkeypatch):
    halve, asked = ember.hook("0:after_mlp", lambda event, values: values * 0.5), []
    monkeypatch.setattr(halve, "parameters", lambda: asked.append(1) or {})
    assert model.run(CLEAN[0], experiment=halve).origin.is_edited
    assert model.complete(CLEAN[0], 1, experiment=halve).origin.is_edited
    assert not asked
    model.score(CLEAN[0], experiment=halve)
    assert asked


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("circuit", lambda d: d["settings"].update(steps=2**62), "not enough memory"),
        ("integrated", lambda d: d["settings"].update(steps=2**62), "not enough memory"),
        ("sweep", lambda d: d["experiment"][0].update(factor=10**400), "a finite number"),
        ("steering", lambda d: d["settings"]["sampler"][1].update(value=10**400), "sampler"),
        ("ablation-mean", lambda d: d["values"].update(ablation="\ud800"), "is damaged"),
    ],
)
def test_absurd_values_are_refused_at_once(case, change, message, saved, model, tmp_path):
    with pytest.raises(EmberError, match=message):
        replay(edited(saved(case)[1], tmp_path, change), model)
