"""The first promise: nothing but the file and the token ids decides any bit."""

import ctypes
import multiprocessing
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from helpers import LEVELS, Probe, assert_same_bits, load_at

import ember
from ember.backends.cpu import packing
from ember.runtime import passes

CASES = [("gpt2", "q8_0"), ("llama", "q8_0"), ("llama3", "f32"), ("qwen2", "f16")]
CASES += [("qwen3", "bf16"), ("gemma3", "f32"), ("gemma4", "q8_0"), ("gemma4_k_is_v", "f16")]
CASES += [("gptneox", "q8_0"), ("gemma2", "f16"), ("mistral3", "f16")]
CASES += [("qwen3moe", "q8_0"), ("qwen35", "q8_0"), ("qwen4_exp", "q8_0")]
CASES = [(*case, "high") for case in CASES] + [
    ("llama", "q8_0", "fast"),
    ("gemma4", "q8_0", "fast"),
]
IDS = tiny.IDS


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tiny_file):
    name, kind, precision = request.param
    model = ember.load(tiny_file(name, kind), 2, precision)
    return model, model.run(IDS, capture=model.sites, logits="all")


def assert_same_run(actual, expected):
    assert_same_bits(actual.logits, expected.logits)
    assert actual.captures.keys() == expected.captures.keys()
    for site in expected.captures:
        assert_same_bits(actual[site], expected[site])


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
def test_threads_and_cpu_levels(case, level, threads):
    model, expected = case
    other = load_at(level, model.path, threads=threads, precision=model._parts.backend.precision)
    assert other._parts.backend.settings.kernels.multiply_add.__module__ == f"ember._q8_{level}"
    assert_same_run(other.run(IDS, capture=model.sites, logits="all"), expected)
    context = other.context()
    context.decode(IDS[:-1], logits="none")
    assert_same_bits(context.decode(IDS[-1:]), expected.logits[-1:])


def test_a_packed_copy_of_the_weights(case):
    model, expected = case
    packed = ember.load(model.path, precision=model._parts.backend.precision, packed=True)
    assert_same_run(packed.run(IDS, capture=model.sites, logits="all"), expected)


@pytest.mark.cpu_only
def test_the_packed_copy_is_what_is_read(tiny_file, monkeypatch):
    monkeypatch.setattr(packing, "_pack", lambda matrix: np.zeros_like(matrix.data))
    assert not ember.load(tiny_file(), packed=True).run(IDS, ["0:value"])["0:value"].any()


@pytest.mark.parametrize("seed", range(3))
def test_feeding_a_context_in_any_pieces(case, seed):
    model, expected = case
    cuts = np.sort(np.random.default_rng(seed).choice(range(1, len(IDS)), 9, replace=False))
    context = model.context()
    pieces = [context.decode(piece, logits="all") for piece in np.split(np.array(IDS), cuts)]
    assert_same_bits(np.concatenate(pieces), expected.logits)


def test_decode_equals_prefill_at_every_site(case):
    model, expected = case
    context = model.context()
    for position, token in enumerate(IDS):
        probe = Probe(model.sites if position % 8 == 0 else [])
        assert_same_bits(context.decode([token], experiment=probe)[0], expected.logits[position])
        for event, values in probe.seen:
            assert_same_bits(values[0], expected[event.site][position][..., : values.shape[-1]])


@pytest.mark.parametrize("rows", [1, 7, 64])
def test_the_engines_own_chunking(case, rows, monkeypatch):
    model, expected = case
    monkeypatch.setattr(passes, "PASS_ROWS", rows)
    assert_same_run(model.run(IDS, capture=model.sites, logits="all"), expected)
    assert_same_bits(model.run(IDS).logits, expected.logits[-1:])


@pytest.mark.parametrize("logits", ["last", "all"])
def test_alone_and_in_a_batch(case, logits):
    model, _ = case
    prompts = [IDS[:9], [5], IDS, IDS[::-1] * 4, IDS[:9], IDS[3:5]]
    for capture in ((), model.sites):
        for prompt, run in zip(prompts, model.run_batch(prompts, capture, logits), strict=True):
            assert run.tokens == prompt
            assert_same_run(run, model.run(prompt, capture, logits))


def test_a_long_prompt_in_one_pass_under_an_experiment(case):
    model, _ = case
    probe = Probe(["1:heads"])
    assert_same_bits(model.run(IDS * 9, experiment=probe).logits, model.run(IDS * 9).logits)
    assert [len(values) for _, values in probe.seen] == [9 * len(IDS)]


def test_an_observer_an_identity_edit_or_a_capture_at_each_site(case):
    model, expected = case
    for site in model.sites:
        rows = slice(None) if site.layer is not None else slice(-1, None)
        for edit in (None, lambda _, values: np.multiply(values, 1, out=values)):
            probe = Probe([site], edit)
            assert_same_bits(model.run(IDS, experiment=probe).logits, expected.logits[-1:])
            [(_, values)] = probe.seen
            assert_same_bits(values, expected[site][rows])
        if site.layer is not None:
            assert_same_bits(model.run(IDS, [site], logits="none")[site], expected[site])


@pytest.mark.parametrize(
    "case", CASES[:-2], ids="-".join, indirect=True
)  # "fast" would drown some.
def test_every_site_when_edited_moves_the_logits_as_in_the_reference(case):
    model, expected = case
    reference, clean = ember.load(model.path, backend="reference"), expected.logits[22]

    def tilt(event, values):  # Depends on the row, so that a mixed-up order would show.
        values[..., ::2] *= (0.3 + event.positions / 50).reshape(-1, *[1] * (values.ndim - 1))

    for site in model.sites:
        edited = model.run(IDS[:23], experiment=Probe([site], tilt)).logits
        oracle = reference.run(IDS[:23], experiment=Probe([site], tilt)).logits
        assert np.abs(edited - oracle).max() < 0.1 * np.abs(edited - clean).max(), site


def test_python_threads_sharing_a_model(model):
    expected = model.run(IDS).logits
    with ThreadPoolExecutor(4) as pool:
        for run in pool.map(model.run, [IDS] * 12):
            assert_same_bits(run.logits, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.cpu_only
def test_a_forked_child_does_not_hang(tiny_file):
    model, fork = ember.load(tiny_file(), threads=2), multiprocessing.get_context("fork")
    expected, queue = model.run(IDS).logits, fork.Queue()
    fork.Process(target=lambda: queue.put(model.run(IDS).logits), daemon=True).start()
    assert_same_bits(queue.get(timeout=60), expected)


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="fenv_t")
def test_flush_to_zero_set_by_another_library_is_neither_used_nor_lost(tiny_file):
    model = ember.load(tiny_file("llama", "f32"), threads=1)
    subnormal = np.full(96, 1e-41, np.float32)
    edit = Probe(["before_logits"], lambda _, values: np.copyto(values, subnormal))
    expected = model.run(IDS, experiment=edit).logits
    assert expected.any()

    libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    flushing = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040)  # The last field is MXCSR.
    libm.fesetenv(flushing)
    try:
        logits = model.run(IDS, experiment=edit).logits
        still_flushing = not (subnormal * 1).view(np.uint32).any()
    finally:
        libm.fesetenv(saved)
    assert still_flushing
    assert_same_bits(logits, expected)
