"""A device gives the CPU's bits, wherever the model is split. `pytest --gpu-layers` tries more."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
from helpers import GPT2, SMOLLM2, Probe, assert_same_bits

import ember
from ember import research
from ember.audit.selfcheck import run_checks
from ember.experiments import Replace, Zero

PINNED = Path(__file__).parents[1] / "pinned"
IDS = tiny.IDS
# Gemma 4's layers 3 to 5 read the caches of 1 and 2, so some of its splits part the two.
CASES = [("gemma4", "q8_0", "high", layers) for layers in (1, 3, 4, -1)]
CASES += [("gemma4", "q8_0", "fast", 2), ("gpt2", "q8_0", "high", -1), ("qwen3", "f16", "high", 1)]
CASES += [("gemma3", "f16", "high", 5), ("gemma4_moe", "f16", "high", -1)]
CASES += [("gpt_oss", "q8_0", "high", 1)]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def pair(request, tiny_file, device):
    """One file, on the device and on the CPU."""
    name, kind, precision, layers = request.param
    return [
        ember.load(tiny_file(name, kind), precision=precision, n_gpu_layers=n, device=device)
        for n in (layers, 0)
    ]


def assert_same(pair, job):
    """`job` gives a list of arrays."""
    for found, expected in zip(*map(job, pair), strict=True):
        assert_same_bits(found, expected)


def everything(run):
    return [run.logits, *run.captures.values()]


@pytest.mark.parametrize("layers", [0, 1, -1])
@pytest.mark.parametrize("path", sorted(PINNED.glob("*.json")), ids=lambda path: path.stem)
def test_pinned_manifests_replay(path, layers, device):
    result = research.replay(path, n_gpu_layers=layers, device=device)
    assert (result.causes, result.steps_checked) == ([], 4)


def test_every_site_of_a_batch(pair):
    prompts = [IDS[:9], [5], IDS, IDS[3:5]]
    for logits in ("last", "all"):
        assert_same(
            pair,
            lambda model, logits=logits: [
                x for run in model.run_batch(prompts, model.sites, logits) for x in everything(run)
            ],
        )


@pytest.mark.parametrize("name", ["gptneox", "gemma2", "olmo3", "phi3"])
def test_every_site_with_partial_rope_capped_scores_or_wide_norms(tiny_file, device, name):
    pair = [ember.load(tiny_file(name, "f16"), n_gpu_layers=n, device=device) for n in (-1, 0)]
    assert_same(pair, lambda model: everything(model.run(IDS, model.sites, "all")))


def test_experts_are_on_the_device_and_a_row_can_be_given_any_number(tiny_file, device):
    pair = [ember.load(tiny_file("qwen3moe"), n_gpu_layers=n, device=device) for n in (-1, 0)]
    on_device = pair[0]._parts.backend.weights.matrices
    assert sum("_exps" in matrix.name for matrix in on_device) == 3 * pair[0].info.n_layers
    from_none_to_all = np.float32(np.arange(7) < np.arange(len(IDS))[:, None] % 8) / 4
    edits = Replace("*:expert_weights", 1 / 7), Replace("1:expert_weights", from_none_to_all)

    def job(model):
        context = model.context()
        steps = [context.decode([token], experiment=edits[0]) for token in IDS[:2]]
        return steps + [x for e in edits for x in everything(model.run(IDS, model.sites, "all", e))]

    assert_same(pair, job)


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "lfm2moe", "lfm3", "qwen4_exp", "inkling"])
def test_recurrent_states_stay_on_the_cpu_openly(tiny_file, device, cli, name):
    pair = [ember.load(tiny_file(name), n_gpu_layers=n, device=device) for n in (-1, 0)]

    def job(model):
        context = model.context()
        context.decode(IDS[:20], experiment=Zero("-1:key", positions=[4]))
        context.truncate(9)
        return [context.decode([5]), *everything(model.run(IDS, model.sites, "all"))]

    assert_same(pair, job)
    _, out, _ = cli("info", pair[0].path, "--gpu-layers", "all", "--device", device, prefix=())
    assert "every layer's recurrence" in out


def test_an_edit_at_each_site(pair):
    def tilt(event, values):
        values[..., ::2] *= (0.3 + event.positions / 50).reshape(-1, *[1] * (values.ndim - 1))

    def job(model):
        edits = (Probe([site], tilt) for site in model.sites)
        return [model.run(IDS[:3], experiment=edit).logits for edit in edits]

    assert_same(pair, job)


def test_one_pass_of_more_rows_than_attention_takes_at_once(pair, monkeypatch):
    monkeypatch.setattr("ember.backends.opencl.shape._CHUNK_BYTES", 1)
    last = pair[0].info.n_layers - 1

    def job(model):
        probe = Probe([f"{last}:pattern"])
        return [model.run(IDS * 2, ["*:heads"], "all", probe).logits, probe.seen[0][1]]

    assert_same(pair, job)


@pytest.mark.parametrize("seed", range(2))
def test_random_forks_truncations_and_batches(pair, seed):
    def job(model):
        rng, context, results = np.random.default_rng(seed), model.context(), []
        context.decode(IDS[:60])
        for _ in range(12):
            held = context.sequences
            chosen = int(rng.choice(list(held)))
            context.truncate(int(rng.integers(1, len(held[chosen]) + 1)), context.fork(chosen))
            sequences = rng.choice(list(context.sequences), rng.choice([1, 2, 5, 40])).tolist()
            tokens, wanted = rng.integers(0, 300, len(sequences)), rng.random(len(sequences)) < 0.6
            batch = ember.Batch(tokens.tolist(), None, sequences, wanted.tolist())
            results.append(context.decode(batch))
        return results

    assert_same(pair, job)


def test_a_saved_cache_is_the_same_and_moves_either_way(pair, tmp_path):
    expected = pair[1].run(IDS).logits
    for writer, reader in (pair, pair[::-1]):
        context, other = writer.context(), reader.context()
        context.decode(IDS[:-1])
        context.save(tmp_path / "cache")
        other.load(tmp_path / "cache", sequence=3)
        assert_same_bits(other.decode(ember.Batch(IDS[-1:], sequences=[3])), expected)


def test_a_trace_has_the_same_values(pair):
    def fingerprints(model):
        trace = ember.Trace(values=True)
        model.complete(IDS[:5], 2, trace=trace)
        kept = [event for event in trace.events if event["output_bytes"]]
        return [{key: value for key, value in e.items() if key[-3:] != "_ns"} for e in kept]

    found, expected = map(fingerprints, pair)
    assert found == expected
    assert "output_fingerprint" in found[0]


@pytest.mark.parametrize("metric", [research.logit_difference(5, 6), research.kl_divergence()])
def test_sweeps_and_the_lens(pair, metric):
    clean, corrupt = [IDS[:4]], [[*IDS[:1], 9, *IDS[2:4]]]
    found, expected = (
        [
            research.patch_sweep(model, clean, corrupt, over="keys", metric=metric).values,
            research.patch_sweep(model, clean, corrupt, over="residual", metric=metric).values,
            research.logit_lens(model, clean[0], "all").logits,
        ]
        for model in pair
    )
    for a, b in zip(found, expected, strict=True):
        assert a.tobytes() == b.tobytes()
        assert np.nanstd(a) > 0


def test_threads_share_a_model(pair):
    prompts = [IDS[:n] for n in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        for prompt, run in zip(prompts, pool.map(pair[0].run, prompts), strict=True):
            assert_same_bits(run.logits, pair[1].run(prompt).logits)


@pytest.fixture(scope="module")
def offloaded(tiny_file, device):
    return ember.load(tiny_file(), n_gpu_layers=1, device=device)


def test_a_manifest_names_the_device_and_replays_without_it(offloaded, tmp_path):
    manifest = offloaded.complete("a b", 3, record=True).manifest
    manifest.save(tmp_path / "run.json")
    recorded = manifest.data["runtime"]["device"]
    assert (recorded["name"], recorded["n_gpu_layers"]) == (offloaded._parts.backend.device.name, 1)
    assert research.replay(tmp_path / "run.json", n_gpu_layers=0).causes == []


def test_an_extraction_has_the_same_arrays(offloaded, tmp_path):
    on_cpu, sites = ember.load(offloaded.path, n_gpu_layers=0), ["*:after_layer", "1:key"]
    found, expected = (
        research.extract(model, ["a b c", "d d", "e f"], tmp_path / name, sites=sites)
        for name, model in (("device", offloaded), ("cpu", on_cpu))
    )
    for site in ("0:after_layer", "1:after_layer", "1:key"):
        assert_same_bits(np.array(found[site]), np.array(expected[site]))


def test_a_pickled_model_keeps_its_placement(offloaded):
    again = pickle.loads(pickle.dumps(offloaded))
    assert (
        again._parts.backend.describe()["device"] == offloaded._parts.backend.describe()["device"]
    )


def test_an_image_is_encoded_on_the_cpu_and_read_on_the_device(seeing_files, device):
    path, mmproj = seeing_files
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    pair = [ember.load(path, mmproj=mmproj, n_gpu_layers=n, device=device) for n in (-1, 0)]
    prompt, sites = ["a", ember.Image(pixels), "b"], ["vision.projected", "1:heads"]
    assert_same(pair, lambda model: everything(model.run(prompt, sites)))


def test_check_compares_the_device_with_the_cpu(offloaded):
    checks = {check.name: check.passed for check in run_checks(offloaded)}
    assert all(checks.values())
    assert "same bits on device and CPU" in checks


@pytest.mark.real
@pytest.mark.parametrize(("repo", "layers"), [(GPT2, -1), (SMOLLM2, -1), (SMOLLM2, 11)])
def test_real_models(real_file, repo, layers, device):
    def job(model):
        context, ids = model.context(), model.tokenize("The capital of France is Paris")
        context.decode(ids[:-1], logits="none")
        return [*everything(model.run(ids, model.sites)), context.decode(ids[-1:])]

    pair = [ember.load(real_file(repo), n_gpu_layers=n, device=device) for n in (layers, 0)]
    assert_same(pair, job)
