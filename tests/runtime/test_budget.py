"""No budget changes a bit, plans are compiled once, and what cannot fit is refused at once."""

import itertools
import tracemalloc

import numpy as np
import pytest
import tiny
from helpers import Probe, assert_same_bits

import ember
from ember import research
from ember.backends import capacity
from ember.backends.capacity import budget_of, how_many
from ember.backends.cpu import program
from ember.experiments import Patch, Scale, Zero
from ember.plan.recent import Recent

IDS = tiny.IDS
PROMPTS = [IDS[:20], [*IDS[:16], 5, 6], IDS[30:37]]


@pytest.fixture
def compiled(monkeypatch):
    """The plans that have been lowered."""
    plans, lower = [], program.lower
    monkeypatch.setattr(program, "lower", lambda *call: plans.append(call) or lower(*call))
    return plans


def test_how_many_fit():
    with budget_of(1000):
        assert [how_many(size, 8) for size in (0, 100, 300, 5000)] == [8, 8, 3, 1]


@pytest.mark.parametrize("budget", [1, 20_000])
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35", "qwen3moe"])
def test_variants_have_the_bits_of_separate_runs(tiny_file, name, budget):
    model = ember.load(tiny_file(name), threads=1)
    sites = ["0:after_mlp", "1:before_layer"]
    variants = [Scale(site, 0.5, positions=at) for site in sites for at in (-1, [2, 5], None)]
    variants.append(ember.hook("0:mid_layer", lambda event, values: values - values.mean(0)))
    with budget_of(budget):
        runs = list(model.run_variants(PROMPTS, variants, logits="all"))
    assert len(runs) == len(PROMPTS) * (len(variants) + 1)
    for prompt, variant, logits, _ in runs:
        edit = None if variant is None else variants[variant]
        assert_same_bits(logits, model.run(PROMPTS[prompt], (), "all", edit).logits)


@pytest.mark.parametrize("rule", ["exact", "relp"])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_gradients_have_the_same_bits_under_any_budget(tiny_file, name, rule):
    model = ember.load(tiny_file(name), threads=1)
    wide = ("pre_activation", "neurons", "scores", "pattern", "key")
    sites = ["0:before_layer", *(site for site in model.sites if site.stage in wide)]
    edits = [Scale(site, 0.5, positions=[1, 3]) for site in sites[2::3]]
    for metric, experiment in (research.loss(), None), (research.logit_difference(3, 5), edits):
        call = PROMPTS, metric, sites, rule, experiment
        usual = model.gradients_batch(*call, capture=sites)
        with budget_of(1):
            frugal = model.gradients_batch(*call, capture=sites)
        for (own, other), site in itertools.product(zip(frugal, usual, strict=True), sites):
            assert_same_bits(own[site], other[site])
            assert_same_bits(own.activations[site], other.activations[site])


def test_runs_have_the_same_bits_under_any_budget(model):
    usual = model.run_batch(PROMPTS, model.sites, "all")
    with budget_of(1):
        frugal = model.run_batch(PROMPTS, model.sites, "all")
    for (own, other), site in itertools.product(zip(frugal, usual, strict=True), model.sites):
        assert_same_bits(own[site], other[site])


def test_variants_hold_only_the_rows_that_they_change(model):
    prompt = (IDS * 10)[:600]
    one_capture = 4 * len(prompt) * model.site_shape("1:neurons")[0]
    variants = [Zero("1:neurons", neurons=i, positions=-1) for i in range(64)]
    tracemalloc.start()
    assert len(list(model.run_variants([prompt], variants))) == 65
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * one_capture  # Most of it is the buffers of the prompt's own run.


@pytest.mark.parametrize(("any_order", "first"), [(True, 17), (False, 0)])
def test_only_code_that_goes_by_position_is_spared_the_earlier_rows(model, any_order, first):
    probe = Probe(["0:after_mlp"], lambda event, values: None)
    probe.any_order, probe.earliest_position = any_order, lambda prompt: 17
    list(model.run_variants(PROMPTS[:1], [probe]))
    assert [event.positions.tolist() for event, _ in probe.seen] == [list(range(first, 20))]


def test_what_cannot_fit_is_refused_before_any_pass(model, monkeypatch):
    monkeypatch.setattr(capacity, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(capacity, "spare_memory", lambda: 200_000)
    monkeypatch.setattr(program.NativePass, "run", None)
    with pytest.raises(ember.EmberError, match="not enough memory: the gradients"):
        model.gradients(IDS, research.loss(), ["*:neurons"])
    with pytest.raises(ember.EmberError, match="not enough memory: the logits and captures"):
        list(model.run_variants([IDS], [Zero("1:heads")], logits="all"))


def test_new_answers_and_matrices_compile_nothing(tiny_file, compiled):
    model = ember.load(tiny_file(), threads=1)
    clean, corrupt = IDS[:9], [*IDS[:3], 7, *IDS[4:9]]

    def jobs(right, wrong):
        metric = research.logit_difference(right, wrong)
        research.patch_sweep(model, clean, corrupt, "heads", metric=metric)
        research.find_circuit(model, clean, corrupt, metric=metric, n_edges=60)
        model.matmul(np.ones((3, right)), np.ones((wrong, right)))

    jobs(3, 5)
    first = set(compiled)
    assert len(first) == len(compiled)
    jobs(8, 9)
    # Another circuit is run with stops at other sites, but in the model's own plan.
    assert {plan for plan, _ in set(compiled) - first} <= {model._plan}


def test_calls_that_overlap_keep_their_own_answers(model):
    whole = model.run(IDS[:5], experiment=(edit := Zero("0:heads"))).logits
    ids = [[3, 5], [9, 1, 9]]
    calls = [model.run_variants([IDS[:5]], [edit], tokens=own) for own in ids]
    _, edited = zip(*calls, strict=True)
    for run, own in zip(edited, ids, strict=True):
        assert_same_bits(run.logits, whole[:, own])


def test_the_least_recently_used_results_make_room():
    made, recent = [], Recent(6, len)
    for word in ["aa", "bb", "cc", "aa", "ddd", "aa", "bb"]:
        assert recent.get(lambda own: made.append(own) or own, word, key=word) == word
    assert made == ["aa", "bb", "cc", "ddd", "bb"]


def test_patches_of_one_run_share_one_copy(model):
    run = model.run(IDS, ["0:neurons"])
    tracemalloc.start()
    patches = [Patch("0:neurons", run, neurons=i) for i in range(20)]
    patches += [Patch("0:neurons", run, positions=i) for i in range(20)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3 * run["0:neurons"].nbytes
