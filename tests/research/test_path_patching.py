"""Path patching against the procedure of Wang et al., written out as separate runs with hooks."""

import json

import numpy as np
import pytest
import tiny
from helpers import GPT2, Probe
from tiny import IDS

import ember
from ember.experiments import PerPrompt, Scale, Zero
from ember.research import (
    kl_divergence,
    log_probability,
    logit_difference,
    loss,
    path_patch,
)

CLEAN = [IDS[:9], IDS[20:26]]
CORRUPT = [[*IDS[:3], 7, *IDS[4:9]], [8, *IDS[21:24], 9, IDS[25]]]
METRIC = logit_difference(3, 5)


def copy_from(run, site, *where):
    def copy(event, values):
        whole = np.zeros_like(run[site])
        whole[event.positions] = values
        whole[where] = run[site][where]
        values[...] = whole[event.positions]

    return ember.hook(site, copy)


def by_hand(model, clean, corrupt, to, metric, positions=None, mlps=False, background=(), after=()):
    """[layers, heads] for one pair. `to` has (site, heads), where an MLP's heads are `...`."""
    every, rows = slice(None), slice(None) if positions is None else positions
    stages = ["*:heads", "*:after_mlp"] if mlps else ["*:heads"]
    base, source = (
        model.run([*ids, *after], stages, experiment=background) for ids in (clean, corrupt)
    )
    frozen = [copy_from(base, site, every) for site in model.expand_sites(stages)]
    counts = [model.site_shape(site)[0] for site in model.expand_sites(["*:heads"])]
    values = np.full((len(counts), max(counts)), np.nan)
    for layer, head in ((layer, head) for layer, n in enumerate(counts) for head in range(n)):
        hooks = [*frozen, copy_from(source, f"{layer}:heads", rows, head)]
        if to != "logits":
            sites = [site for site, _ in to]
            sent = model.run([*clean, *after], sites, experiment=[background, hooks])
            hooks = [copy_from(sent, site, every, heads) for site, heads in to]
        if metric == kl_divergence():
            run = model.run(clean, experiment=[background, hooks])
            values[layer, head] = metric(run, clean=base)
        else:
            values[layer, head] = metric(model, clean, [background, hooks])
    return values


def as_given(to):
    return to if to == "logits" else [site if heads is ... else (site, heads) for site, heads in to]


def assert_like_by_hand(result, expected):
    assert result.values.tobytes() == np.array(expected).tobytes()
    assert (np.nanstd(result.values, axis=(1, 2)) > 1e-9).all()


@pytest.fixture(scope="module")
def deep(tiny_file):
    """Six layers, with sliding windows and grouped keys."""
    return ember.load(tiny_file("gemma3"), threads=1)


@pytest.mark.parametrize("to", ["logits", [("1:query", 1), ("1:value", 0), ("1:mlp_input", ...)]])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_every_family(tiny_file, name, to):
    model = ember.load(tiny_file(name), threads=1)
    result = path_patch(model, CLEAN[0], CORRUPT[0], as_given(to), metric=METRIC)
    assert_like_by_hand(result, [by_hand(model, CLEAN[0], CORRUPT[0], to, METRIC)])


@pytest.mark.parametrize(
    ("to", "positions", "from_zero", "mlps"),
    [
        ("logits", -1, [[8], [5]], False),
        ("logits", None, [None, None], True),
        ([("2:query", [1, 4]), ("4:query", 0)], -1, [[8], [5]], False),
        ([("1:key", 1), ("3:value", 0)], PerPrompt([[3, 6], [0]]), [[3, 6], [0]], False),
        ([("2:mlp_input", ...), ("4:key", ...)], [1, 4], [[1, 4], [1, 4]], True),
        ([("5:mlp_input", ...)], None, [None, None], False),
    ],
)
def test_receivers_and_positions(deep, to, positions, from_zero, mlps):
    result = path_patch(
        deep, CLEAN, CORRUPT, as_given(to), metric=METRIC, positions=positions, freeze_mlps=mlps
    )
    pairs = zip(CLEAN, CORRUPT, from_zero, strict=True)
    assert_like_by_hand(result, [by_hand(deep, a, b, to, METRIC, at, mlps) for a, b, at in pairs])
    assert result.clean.tolist() == [METRIC(deep, ids) for ids in CLEAN]
    assert result.corrupt.tolist() == [METRIC(deep, ids) for ids in CORRUPT]


@pytest.mark.parametrize("to", ["logits", [("1:key", 1)]])
@pytest.mark.parametrize(
    ("metric", "after"), [(kl_divergence(), []), (loss(), []), (log_probability([4, 6, 2]), [4, 6])]
)
def test_other_metrics(model, to, metric, after):
    result = path_patch(model, CLEAN, CORRUPT, as_given(to), metric=metric)
    pairs = zip(CLEAN, CORRUPT, strict=True)
    assert_like_by_hand(result, [by_hand(model, *pair, to, metric, after=after) for pair in pairs])


@pytest.mark.parametrize("to", ["logits", [("2:query", 1), ("3:key", 0)]])
@pytest.mark.parametrize(
    "background",
    [
        [Zero("1:heads", heads=[2]), Scale("2:query", 2), Scale("*:after_mlp", 0.5, positions=-1)],
        ember.hook("1:after_mlp", lambda event, values: values - values.mean(axis=0)),
    ],
)
def test_under_an_experiment(deep, to, background):
    pair = CLEAN[0], CORRUPT[0]
    result = path_patch(deep, *pair, as_given(to), metric=METRIC, experiment=background)
    assert_like_by_hand(result, [by_hand(deep, *pair, to, METRIC, background=background)])


@pytest.mark.parametrize("to", ["logits", [("1:value", 1), ("1:mlp_input", ...)]])
def test_long_prompts_that_start_alike(model, to):
    clean = [[*IDS * 4, last] for last in (1, 2)]
    corrupt = [[*ids[:5], 7, *ids[6:]] for ids in clean]
    result = path_patch(model, clean, corrupt, as_given(to), metric=METRIC)
    pairs = zip(clean, corrupt, strict=True)
    assert_like_by_hand(result, [by_hand(model, *pair, to, METRIC) for pair in pairs])


def test_layers_and_the_ways_to_name_receivers(deep):
    whole = path_patch(deep, CLEAN, CORRUPT, [("3:key", 0), ("3:key", 1)], metric=METRIC)
    assert whole.to == [("3:key", 0), ("3:key", 1)]
    assert whole.change[:3].all()
    assert not whole.change[3:].any()
    for to in ("3:key", ("-3:key", [1, 0]), ["3:key", ("3:key", -1)], [["3:key", range(2)]]):
        some = path_patch(deep, CLEAN, CORRUPT, to, metric=METRIC, layers=[4, 1])
        assert (some.to, some.layers) == (whole.to, [4, 1])
        assert some.values.tobytes() == whole.values[:, [4, 1]].tobytes()


def test_a_few_senders_at_a_time_and_a_checkpoint(deep, tmp_path):
    def patched(to, **options):
        return path_patch(deep, CLEAN, CORRUPT, to, metric=METRIC, **options).values.tobytes()

    expected = patched("2:mlp_input")
    for memory in (5 * 15 * 4 * deep.info.hidden_size, 1):
        assert patched("2:mlp_input", memory=memory) == expected
    assert patched("2:mlp_input", checkpoint=tmp_path / "done") == expected
    for other in ({"to": "3:mlp_input"}, {"to": "2:mlp_input", "freeze_mlps": True}):
        with pytest.raises(ember.EmberError, match="another"):
            patched(**other, checkpoint=tmp_path / "done")


@pytest.mark.parametrize("earliest", [0, 4, 8])
def test_a_variant_is_spared_the_rows_that_it_does_not_need(model, earliest):
    probe = Probe(["0:heads", "1:heads"])
    probe.earliest_position = lambda prompt: earliest
    ember.research.sweep(model, CLEAN[0], [[Zero("0:heads", positions=6), probe]], METRIC)
    assert probe.seen[-1][0].positions.tolist() == list(range(min(earliest, 6), 9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": []}, "at least one receiver"),
        ({"to": None}, "a receiver is a site and heads"),
        ({"to": [(1, 2)]}, "a receiver is a site and heads"),
        ({"to": "1:heads"}, "1:heads cannot receive a path"),
        ({"to": "2:query"}, "bad site"),
        ({"to": ("1:key", 2)}, "1:key: there is no head 2, only 0 to 1"),
        ({"to": ("1:mlp_input", 0)}, "has no heads"),
        ({"to": ["logits", "1:key"]}, "among others"),
        ({"to": "0:query"}, "before the last receiver, 0:query"),
        ({"to": "1:query", "layers": 1}, r"no head of layers \[1\]"),
        ({"positions": 7}, "prompt 1.*no position 7"),
        ({"freeze_mlps": "no"}, "True or False"),
    ],
)
def test_bad_requests(model, options, message):
    with pytest.raises(ember.EmberError, match=message):
        path_patch(model, CLEAN, CORRUPT, metric=METRIC, **options)


def test_the_subcommand(cli, model, tmp_path):
    command = ["path-patch", "-m", model.path, "--clean", "x+y=", "--corrupt", "x-y="]
    command += ["--right", "1", "--wrong", "2", "--exact-answers"]
    paths = ["--to", "1:query heads=1,4", "--to", "1:mlp_input", "--layers", "-1,0"]
    others = ["--positions", "-1", "--edit", "zero 0:neurons neurons=3", "--top", "2"]
    outputs = ["--json", "a.json", "--csv", "a.csv", "--plot", "a.svg"]
    code, out, err = cli(*command, *paths, *others, *outputs, prefix=())
    assert (code, "sweeping" in err) == (0, True)

    expected = path_patch(
        model,
        "x+y=",
        "x-y=",
        [("1:query", [1, 4]), "1:mlp_input"],
        metric=logit_difference("1", "2"),
        layers=[1, 0],
        positions=-1,
        experiment=Zero("0:neurons", neurons=3),
    )
    saved = json.loads((tmp_path / "a.json").read_text())
    assert saved["values"] == expected.values.tolist()
    assert saved["to"] == [["1:query", 1], ["1:query", 4], ["1:mlp_input", None]]
    assert (saved["layers"], saved["positions"]) == ([1, 0], [-1])
    row, head = np.unravel_index(np.abs(expected.change).argmax(), expected.change.shape)
    change = f"{expected.change[row, head]:.4g}"
    assert out.splitlines()[4].split() == [str([1, 0][row]), str(head), change]
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith("0,1,0,")
    assert "1:query 1, 1:query 4, 1:mlp_input" in (tmp_path / "a.svg").read_text()

    for to, status, message in (("1:query 3", 2, "heads=6,9"), ("1:heads", 1, "cannot receive")):
        code, _, err = cli(*command, "--to", to, prefix=())
        assert (code, message in err) == (status, True)


@pytest.mark.real
@pytest.mark.parametrize(
    ("options", "heads", "changes"),
    [
        (
            {"to": "logits"},
            "9.9 10.7 9.6 8.10 10.6 11.10",
            [-4.6168, 2.7667, -1.3868, -1.0899, -0.9733, 0.9585],
        ),
        (
            {"to": "logits", "freeze_mlps": True},
            "9.9 10.7 9.6 10.6 11.10 8.10",
            [-4.2840, 2.8691, -1.4860, -0.9689, 0.9645, -0.9337],
        ),
        (
            {"to": [("9:query", 6), ("9:query", 9), ("10:query", 0)]},
            "8.10 8.6 7.9 7.3 9.9 9.6",
            [-0.8912, -0.7568, -0.5536, -0.2995, 0.1388, 0.1015],
        ),
    ],
)
def test_gpt2s_name_movers_and_what_inhibits_them(real_file, options, heads, changes):
    """The six largest changes in a plain float32 PyTorch GPT-2, to its four decimals."""
    model, metric = ember.load(real_file(GPT2, "f32")), logit_difference(" Mary", " John")
    template = "<|endoftext|>When John and Mary went to the shops, {} gave the bag to"
    pair = template.format("John"), template.format("Mary")
    result = path_patch(model, *pair, metric=metric, positions=-1, **options)
    assert [*result.clean, *result.corrupt] == pytest.approx([3.3367, -3.2016], abs=2e-4)
    largest = np.argsort(-np.abs(result.change), axis=None)[:6]
    assert [f"{i // 12}.{i % 12}" for i in largest] == heads.split()
    print(f"at worst {np.abs(result.change.flat[largest] - changes).max():.1e}")
    assert result.change.flat[largest] == pytest.approx(changes, abs=2e-4)
