"""Chores, which the calling thread does while the others compute a pass."""

import threading
import time
from itertools import count

import numpy as np
import pytest
from helpers import assert_same_bits
from tiny import IDS

import ember
from ember import research
from ember.backends.cpu import kernels, program
from ember.backends.meanwhile import Ahead, do_a_chore, meanwhile, waiting
from ember.experiments import Replace, Scale, Zero
from ember.levels import choose_level, compiled

pytestmark = pytest.mark.cpu_only


@pytest.fixture(params=["openmp", "crew"])
def threaded(request, tiny_file):
    model, executor = ember.load(tiny_file(), 3), compiled("kernels", choose_level())
    if request.param == "crew":
        executor.use_openmp_in(0)
    yield model
    executor.use_openmp_in(kernels._openmp_process)


@pytest.fixture
def all_chores_first(monkeypatch):
    """Every chore is done before each native call, however short that is."""
    run = program.NativePass.run

    def after_the_chores(*arguments):
        while do_a_chore():
            pass
        run(*arguments)

    monkeypatch.setattr(program.NativePass, "run", after_the_chores)


def test_the_other_threads_finish_the_pass_and_then_the_chores_stop(threaded):
    expected, places = threaded.run(IDS).logits, []

    def endless():
        while True:
            places.append(threading.get_ident())
            yield time.sleep(0.001)

    with meanwhile(endless()):
        while not places:  # A pass may end before the calling thread comes to its first chore.
            assert_same_bits(threaded.run(IDS).logits, expected)
    assert set(places) == {threading.get_ident()}
    assert not waiting.chores


def test_a_chore_that_fails_ends_the_call_and_nothing_else(threaded):
    expected = threaded.run(IDS).logits
    with pytest.raises(ZeroDivisionError), meanwhile(1 / 0 for _ in count()):
        while True:
            assert_same_bits(threaded.run(IDS).logits, expected)
    assert_same_bits(threaded.run(IDS).logits, expected)


def test_one_thread_and_other_callers_do_no_chores(tiny_file, threaded):
    done = []
    with meanwhile(map(done.append, range(9))):
        ember.load(tiny_file(), 1).run(IDS)
        (other := threading.Thread(target=threaded.run, args=[IDS])).start()
        other.join()
    assert not done


def test_items_that_are_made_ahead_keep_their_order():
    made = []
    items = Ahead(made.append(number) or number for number in range(6))
    assert (next(items), len(list(items.chores(3))), made) == (0, 3, [0, 1, 2, 3])
    assert (next(items), len(list(items.chores(3))), made) == (1, 1, [0, 1, 2, 3, 4])
    assert list(items) == [2, 3, 4, 5]


def test_variants_that_were_made_ahead_have_the_bits_of_whole_runs(model, all_chores_first):
    prompts = [IDS[:7], IDS[3:8]]
    variants = [
        edit
        for layer in range(model.info.n_layers)
        for edit in (Zero(f"{layer}:heads", heads=1), Scale(f"{layer}:after_mlp", 2, positions=3))
    ]
    runs = [each for each in model.run_variants(prompts, variants) if each.variant is not None]
    assert len(runs) == len(prompts) * len(variants)
    for prompt, variant, logits, _ in runs:
        assert_same_bits(logits, model.run(prompts[prompt], experiment=variants[variant]).logits)


def test_a_variant_is_refused_only_after_the_results_before_it(model, all_chores_first):
    short = Replace("1:after_mlp", np.zeros((2, model.info.hidden_size), np.float32))
    runs = model.run_variants([IDS[:5]], [Zero("0:after_mlp"), short])
    assert [next(runs).variant for _ in range(2)] == [None, 0]
    with pytest.raises(ember.EmberError, match="Replace"):
        next(runs)


def test_a_users_code_is_no_chore(model, all_chores_first):
    in_a_chore = []

    def halve(event, values):
        in_a_chore.append(bool(waiting.chores))
        return values / 2

    hooks = [ember.hook(f"{layer}:after_mlp", halve) for layer in range(model.info.n_layers)]
    research.sweep(model, [IDS], hooks, research.logit_difference(3, 9))
    assert len(in_a_chore) == len(hooks) and not np.any(in_a_chore)
