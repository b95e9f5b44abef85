"""research.sweep and its metrics, against separate runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import Probe, log_softmax
from tiny import IDS

import ember
from ember import research
from ember.experiments import ActivationStats, Add, Edits, Noise, Patch, PerPrompt, Scale, Zero
from ember.research.sweeping import variants as sweeps

PROMPTS = [IDS[:8], IDS[8:14], [*IDS[:7], 9]]
DIFFERENCE = research.logit_difference(3, 7)
ANSWER = [5, 200, 6]


def difference(model, prompt, experiment):
    [logits] = model.run(prompt, experiment=experiment).logits
    return float(logits[3] - logits[7])


def answer_total(model, prompt, experiment):
    return model.score(prompt, experiment, continuation=ANSWER).total


def random_experiment(rng, model):
    members = []
    for site in rng.choice(model.sites, rng.integers(1, 4)).tolist():
        where = {"positions": [[-1], [2], [1, -2], None][rng.integers(4)]} if ":" in site else {}
        members.append(
            [
                Scale(site, 0.5, **where),
                Noise(site, 0.3, **where),
                ember.hook(site, lambda event, values: values * (1 + len(values)) / 8),
                ember.hook(site, lambda event, values: None),
            ][rng.integers(4)]
        )
    return members


@pytest.mark.parametrize("seed", range(18))
def test_any_variants_beside_any_background_have_the_bits_of_separate_runs(tiny_file, seed):
    rng = np.random.default_rng(seed)
    model = ember.load(tiny_file(["llama", "gemma4", "gpt2"][seed % 3]))
    background = random_experiment(rng, model) if seed % 2 else None
    variants = [None, *(random_experiment(rng, model) for _ in range(12))]
    metric, expected = DIFFERENCE, difference
    if seed >= 12:
        metric, expected = research.log_probability([ANSWER]), answer_total
    sweep = research.sweep(model, PROMPTS, variants, metric, background)
    for prompt, values, baseline in zip(PROMPTS, sweep.values, sweep.baseline, strict=True):
        assert values.tolist() == [expected(model, prompt, [background, each]) for each in variants]
        assert baseline == values[0]


def test_variants_count_prompts_through_all_shards(model, monkeypatch):
    monkeypatch.setattr(sweeps, "_BATCH_ROWS", 1)
    monkeypatch.setattr(sweeps, "_ITEM_VARIANTS", 2)
    each_its_own, probe = Edits(Zero("0:heads", positions=PerPrompt([1, 2, 3]))), Probe(["0:key"])
    background = Edits(Add("1:after_mlp", 1.0))
    with pytest.raises(ember.EmberError, match="prompt 1 has no position 7"):
        research.sweep(model, PROMPTS, [Zero("1:heads", positions=7)], DIFFERENCE)
    sweep = research.sweep(model, PROMPTS, [None, probe, each_its_own], DIFFERENCE, background)
    assert (each_its_own.firings, background.firings) == ([3], [3])
    assert [set(event.sequences) for event, _ in probe.seen] == [{0}, {1}, {2}]
    for i, prompt in enumerate(PROMPTS):
        own = [background, Zero("0:heads", positions=i + 1)]
        assert sweep.values[i, 2] == difference(model, prompt, own)


def test_metrics_are_their_definitions_and_can_be_called(model):
    run, edit = model.run(IDS, logits="all"), Zero("0:heads", heads=1)
    logprobs = log_softmax(run.logits)
    after = log_softmax(model.run(IDS + ANSWER, logits="all").logits)[len(IDS) - 1 : -1]
    changed = log_softmax(model.run(IDS, experiment=edit).logits[0])
    kl = (np.exp(logprobs[-1]) * (logprobs[-1] - changed)).sum()
    for metric, expected in (
        (DIFFERENCE, run.logits[-1, 3] - run.logits[-1, 7]),
        (research.loss(), -logprobs[range(len(IDS) - 1), IDS[1:]].mean()),
        (research.log_probability("x"), logprobs[-1, model.tokenize("x", False)[0]]),
        (
            research.probability_difference([1, 2], [4]),
            np.exp(logprobs[-1, [1, 2, 4]]) @ [1, 1, -1],
        ),
    ):
        assert metric(run) == metric(model, IDS) == pytest.approx(expected, rel=1e-9)
    assert DIFFERENCE(run.logits[-1]) == DIFFERENCE(run)
    many = research.log_probability(ANSWER)
    assert many(model, IDS) == pytest.approx(after[range(3), ANSWER].sum())
    assert research.kl_divergence()(model, IDS, edit) == pytest.approx(kl)
    assert research.kl_divergence()(model.run(IDS, experiment=edit), clean=run) == pytest.approx(kl)
    for call, message in (
        (lambda: many(run), r"use metric\(model, prompt\)"),
        (lambda: research.loss()(model.run(IDS)), 'logits="all"'),
        (lambda: research.kl_divergence()(run), "give clean="),
        (lambda: research.logit_difference("x", "y")(run.logits), "give model="),
    ):
        with pytest.raises(ember.EmberError, match=message):
            call()
    with pytest.raises(ember.EmberError, match="one answer, or one for each prompt"):
        research.sweep(model, PROMPTS, [None], many)


@pytest.mark.parametrize("over", ["heads", "neurons", "mlp"])
def test_layers_positions_and_a_background_in_the_built_in_sweeps(tiny_file, over):
    model, background = ember.load(tiny_file("gemma3")), Scale("-1:heads", 2, positions=-1)
    clean, corrupt = PROMPTS[:2], [prompt[::-1] for prompt in PROMPTS[:2]]
    options = {"layers": [-2, 1], "positions": [-1, 2], "experiment": background}
    metric = research.log_probability([ANSWER])
    sweep = research.patch_sweep(model, clean, corrupt, over, metric=metric, **options)
    assert (sweep.layers, sweep.positions) == ([4, 1], [7, 2] if over == "mlp" else None)
    for pair, row, column in np.ndindex(2, 2, 2):
        site = f"{sweep.layers[row]}:{'after_mlp' if over == 'mlp' else over}"
        positions = [len(clean[pair]) - 1, 2]
        where = (
            {"positions": positions[column]}
            if over == "mlp"
            else {over: column, "positions": positions}
        )
        patch = Patch(site, model.run(clean[pair], site, experiment=background), **where)
        assert sweep.values[pair, row, column] == answer_total(
            model, corrupt[pair], [background, patch]
        )
    assert sweep.clean.tolist() == [answer_total(model, prompt, background) for prompt in clean]


def test_resampling_takes_another_prompt_of_the_same_length(model):
    prompts = [IDS[:5], IDS[5:10], IDS[10:13], IDS[13:16]]
    edit = research.resample_ablation(model, prompts, "0:heads", heads=[2], seed=4)
    own, runs = (model.run_batch(prompts, "0:heads", "last", each) for each in (None, edit))
    for run, other in zip(runs, [1, 0, 3, 2], strict=True):
        assert (run["0:heads"][:, 2] == own[other]["0:heads"][:, 2]).all()
    sweep = research.ablation_sweep(model, prompts, metric=DIFFERENCE, ablation="resample", seed=4)
    assert sweep.values[:, 0, 2].tolist() == list(map(DIFFERENCE, runs))
    with pytest.raises(ember.EmberError, match="another prompt of its 3 tokens"):
        research.resample_ablation(model, prompts[:3], "0:heads")


def test_a_killed_sweep_goes_on_where_it_was(model, batches, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sweeps, "_ITEM_VARIANTS", 2)

    def run(**options):
        variants = [Edits(Zero("0:heads", heads=head)) for head in range(6)]
        sweep = research.sweep(model, PROMPTS, variants, DIFFERENCE, **options)
        return sweep.values.tolist(), sweep.baseline.tolist(), [each.firings for each in variants]

    expected, path = run(), tmp_path / "sweep.checkpoint"
    batches[:], batches.limit = [], 2
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=path)
    batches[:], batches.limit = [], None
    assert run(checkpoint=path, memory=1) == expected
    assert batches == [1, 1, 1]  # The last two variants, on each prompt.
    assert "12 run(s) are reused" in capsys.readouterr().err
    for damaged in (path.read_text()[:-9], path.read_text().replace("[[", "[[1", 1)):
        path.write_text(damaged)
        batches.clear()
        assert run(checkpoint=path) == expected
        assert len(batches) == 3


OLD_CHECKPOINTS = {
    "noise": ([[5, 6], [5, 6]], [Noise("0:heads", 1.0)], research.logit_difference(3, 4)),
    "phase": ([[5, 6]], [Zero("0:heads", phase="prefill")], research.log_probability([[3, 4]])),
}


def test_a_checkpoint_is_only_for_the_same_sweep(model, tmp_path):
    def run(variant=Zero("0:heads"), prompts=PROMPTS, metric=DIFFERENCE, **options):  # noqa: B008
        return research.sweep(model, prompts, [variant], metric, checkpoint=path, **options)

    path = tmp_path / "sweep.checkpoint"
    run()
    for other in (
        {"variant": Zero("1:heads")},
        {"prompts": PROMPTS[::-1]},
        {"metric": research.logit_difference(3, 8)},
        {"experiment": Zero("1:heads")},
        {"checkpoint_key": "v2"},
    ):
        with pytest.raises(ember.EmberError, match="other prompts, variants or settings"):
            run(**other)
    for own in (
        {"variant": ember.hook("0:heads", print)},
        {"variant": ember.hook("0:heads", print, parameters={"strength": 2})},
        {"experiment": type("Mine", (Scale,), {})("0:heads", 2)},
        {"metric": lambda logits: 0.0},
    ):
        with pytest.raises(ember.EmberError, match="checkpoint_key"):
            run(**own)
    path.write_text("my notes")
    with pytest.raises(ember.EmberError, match="not a job's checkpoint"):
        run()
    assert path.read_text() == "my notes"


@pytest.mark.parametrize("name", OLD_CHECKPOINTS)
def test_an_old_checkpoint_is_not_resumed_under_another_meaning(tmp_path, name):
    pinned = Path(__file__).parents[1] / "pinned"
    model, path = ember.load(pinned / "llama.gguf"), tmp_path / "sweep.checkpoint"
    shutil.copy(pinned / f"sweep-{name}.checkpoint", path)
    with pytest.raises(ember.EmberError, match="an older ember read in another way"):
        research.sweep(model, *OLD_CHECKPOINTS[name], checkpoint=path)


def test_an_observer_sees_the_whole_sweep_or_is_refused(model, tmp_path):
    def n_records(**options):
        stats = ActivationStats()
        research.sweep(model, PROMPTS, [Zero("0:heads")], DIFFERENCE, stats, **options)
        return stats.n_records

    path = tmp_path / "sweep.checkpoint"
    assert n_records(checkpoint=path) == n_records(checkpoint=path) == n_records() > 0
    with pytest.raises(ember.EmberError, match=r"ActivationStats.* would not see every batch"):
        n_records(scheduler=object())


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (Zero("0:heads"), "a list of experiments"),
        ([], "at least one"),
        ([Zero("0:heads"), Zero("9:heads")], r"variants\[1\]: bad site"),
        ([None, [Scale("0:heads", 1e38)] * 2], "prompt ., variant 1: the logits are not finite"),
    ],
)
def test_bad_variants(model, variants, message):
    with pytest.raises(ember.EmberError, match=message):
        research.sweep(model, PROMPTS, variants, DIFFERENCE)
