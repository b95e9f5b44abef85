"""Attribution graphs, against circuit-tracer, sums that must hold, and real GPT-2."""

import json
import pickle
from functools import cache

import graph_cases as cases
import numpy as np
import pytest
import tiny
from helpers import LEVELS, load_at
from job_cases import bits
from transcoder_sets import random_layers, reconstruction, write_layers, write_set

import ember
from ember import EmberError, research
from ember.cli.main import main
from ember.experiments import Zero
from ember.research import attribution_graph

IDS = cases.IDS
WHOLE = {"node_threshold": 1, "edge_threshold": 1}
UNITS = "neuron", "expert", "feature"
HOLD = ["norms", "patterns", "mlps"]
IOI = "<|endoftext|>When John and Mary went to the shops, John gave the bag to"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    source, path = cases.write_checkpoint(folder / "source"), folder / "deep.gguf"
    assert main(["convert", str(source), "--type", "f32", "--output", str(path)]) == 0
    return ember.load(path)


@pytest.fixture(scope="module")
def spliced(deep, tmp_path_factory):
    @cache
    def make(name):
        cases.write_transcoders(name, folder := tmp_path_factory.mktemp(name))
        return deep.splice(research.SAE.load(folder))

    return make


@pytest.fixture(scope="module")
def graph(deep):
    return attribution_graph(deep, IDS, max_nodes=60, verify=3)


def theirs(name):
    frozen = tiny.frozen("graphs")
    own = {key.partition("/")[2]: x for key, x in frozen.items() if key.startswith(f"{name}/")}
    return own | {"names": own["names"].astype(str).tolist()}


def matrix_of(graph, names):
    matrix = np.zeros((len(names), len(names)))
    for source, target, weight in graph.edges:
        matrix[names.index(target), names.index(source)] = weight
    return matrix


def units_of(graph):
    return [node for node in graph.nodes if node.kind in UNITS]


@pytest.mark.parametrize("name", cases.SETS)
def test_edges_and_influence_are_those_of_circuit_tracer(spliced, name):
    found, expected = attribution_graph(spliced(name), IDS, skip=1, **WHOLE), theirs(name)
    names, matters = expected["names"], expected["influence"] > 0
    assert {node.name for node in found.nodes} == set(np.array(names)[matters])
    edges = expected["edges"] * matters[:, None]
    assert np.count_nonzero(edges) > 2000
    np.testing.assert_allclose(matrix_of(found, names), edges, atol=1e-5, rtol=1e-4)
    influence = [expected["influence"][names.index(node.name)] for node in found.nodes]
    np.testing.assert_allclose([node.influence for node in found.nodes], influence, rtol=2e-4)
    scores = [found.replacement, found.completeness]
    scores += [found.unpruned_replacement, found.unpruned_completeness]
    np.testing.assert_allclose(scores, np.tile(expected["scores"], 2), rtol=1e-5)


@pytest.mark.parametrize("name", cases.SETS)
def test_pruning_is_that_of_circuit_tracer(spliced, name, tmp_path):
    found, expected = attribution_graph(spliced(name), IDS, skip=1), theirs(name)
    names = expected["names"]
    assert {node.name for node in found.nodes} == set(np.array(names)[expected["kept_nodes"]])
    assert ((matrix_of(found, names) != 0) == expected["kept_edges"]).all()
    assert found.unpruned_completeness == pytest.approx(expected["scores"][1])
    found.save_graph(tmp_path / "viewer.json")
    written = json.loads((tmp_path / "viewer.json").read_text())["nodes"]
    for node, own in zip(found.nodes, written, strict=True):
        if node.kind != "logit":
            share = expected["cumulative"][names.index(node.name)]
            assert own["influence"] == pytest.approx(share, abs=1e-5)


@pytest.mark.parametrize("name", cases.SETS)
def test_what_is_pruned_counts_as_error(spliced, name):
    """By dense matrices, in which one more node sends all that the graph has left out."""
    found, expected = attribution_graph(spliced(name), IDS, skip=1), theirs(name)
    names, sizes = expected["names"], np.abs(expected["edges"]).astype(float)
    shares = sizes / sizes.sum(axis=1, keepdims=True).clip(1e-30)
    are_errors = np.char.startswith(names, "error")
    shown = shares * expected["kept_edges"] * ~are_errors
    logits = expected["influence"] * np.char.startswith(names, "logit")
    reach = logits @ np.linalg.inv(np.eye(len(names)) - shown)
    lost, embedded = reach @ (shares - shown).sum(axis=1), reach[np.char.startswith(names, "emb")]
    assert found.completeness == pytest.approx(1 - lost / (reach.sum() + lost), rel=1e-5)
    assert found.replacement == pytest.approx(embedded.sum() / logits.sum(), rel=1e-4)
    assert found.completeness < found.unpruned_completeness - 0.02


def test_an_effect_is_the_sum_over_all_paths(spliced):
    found = attribution_graph(spliced("cross_layer"), IDS, **WHOLE)
    names = [node.name for node in found.nodes]
    values = np.array([node.value if node.kind == "feature" else 1 for node in found.nodes])
    shares = np.array([node.influence * (node.kind == "logit") for node in found.nodes])
    slopes = matrix_of(found, names) / values[:, None]
    effects = shares / shares.sum() @ np.linalg.inv(np.eye(len(names)) - slopes)
    for node, effect in zip(found.nodes, effects, strict=True):
        assert node.effect == pytest.approx(effect * (node.value if node.kind == "logit" else 1))


@pytest.mark.parametrize("limit", [None, 20])
@pytest.mark.parametrize("kind", ["per-layer", "cross-layer", "gemma-scope-2"])
def test_a_targets_edges_and_biases_sum_to_its_value(tiny_file, tmp_path, kind, limit):
    """GPT-2 has a bias everywhere. Each one's term is taken from the weights and the tape."""
    model, is_cross = ember.load(tiny_file("gpt2", "f32")), kind != "per-layer"
    options = {"layout": kind} if kind == "gemma-scope-2" else {}
    layers = write_set(tmp_path, 2, 96, 50, is_cross, skip=kind != "cross-layer", **options)
    model = model.splice(research.SAE.load(tmp_path))
    found = attribution_graph(model, IDS, [5, 9], skip=1, max_nodes=limit, **WHOLE)
    tape, weights = model.linearize(IDS, hold=HOLD), model.weights
    constants = {"before_logits": weights["output_norm.bias"]}
    features = [tape[f"{n}:features"] for n in range(2)]
    for n, layer in enumerate(layers):
        x, first = tape[f"{n}:mlp_input"], np.arange(len(IDS))[:, None] == 0
        skipped = 0 if layer.W_skip is None else x @ layer.W_skip.T
        assert np.abs(tape[f"{n}:after_mlp"] - reconstruction(layers, features, n, x)).mean() > 0.1
        constants |= {
            f"{n}:attention_input": weights[f"blk.{n}.attn_norm.bias"],
            f"{n}:value": weights[f"blk.{n}.attn_qkv.bias"][-96:].reshape(4, 24),
            f"{n}:after_attention": weights[f"blk.{n}.attn_output.bias"],
            f"{n}:mlp_input": weights[f"blk.{n}.ffn_norm.bias"],
            f"{n}:after_mlp": np.where(first, tape[f"{n}:after_mlp"] - skipped, layer.b_dec),
        }
    targets = [node for node in found.nodes if node.kind in ("feature", "logit")]
    assert len(targets) == 22 if limit else len(targets) > 60
    for node in targets:
        site = "after_logits" if node.kind == "logit" else node.site
        seed = np.zeros_like(tape[site])
        seed[node.position] = -1 / tiny.VOCAB_SIZE if node.kind == "logit" else 0
        seed[node.position, node.index] += 1
        gradients = tape.vjp({site: seed}, at=list(constants))
        bias = sum((gradients[at] * x).sum() for at, x in constants.items())
        bias += 0 if node.kind == "logit" else layers[node.layer].b_enc[node.index]
        value, edges = (tape[site] * seed).sum(), sum(x.weight for x in found.inputs(node))
        assert (edges + bias, node.value, node.bias) == pytest.approx(
            (value, value, bias), abs=3e-5
        )


#: These have no bias.
PLAIN = """llama qwen3 gemma2 gemma3 gemma4 gemma4_k_is_v gemma4_moe olmo2 olmoe qwen3moe phi3
    smollm3""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", [x for x in tiny.ALL_CONFIGS if x not in tiny.WITH_STREAMS])
def test_every_family_has_a_graph_whose_edges_add_up(tiny_file, name):
    model = ember.load(tiny_file(name, "f32"), **tiny.load_options(name))
    found = attribution_graph(model, IDS[:5], max_nodes=10, skip=0, verify=2, **WHOLE)
    assert len(units_of(found)) == 10
    assert 0.5 <= found.completeness < 0.96
    assert not any(found.inputs(node) for node in found.nodes if node.kind == "expert")
    assert np.abs(found.verification.exact).min() > 0
    run = model.run(IDS[:5], {node.site for node in units_of(found)}, "all")
    logits = run.logits[-1].astype(float)
    if cap := tiny.ALL_CONFIGS[name].get("final_logit_softcapping"):
        logits = cap * np.arctanh(logits / cap)
    for node in found.nodes:
        if node.kind in UNITS:
            assert node.value == run[node.site][node.position, node.index]
        elif node.kind == "logit":
            assert node.value == pytest.approx(logits[node.index] - logits.mean(), abs=2e-4)
        if name in PLAIN and node.kind in ("neuron", "logit"):
            total = sum(edge.weight for edge in found.inputs(node))
            assert total == pytest.approx(node.value, abs=2e-4), node


def test_the_neurons_are_those_with_the_largest_activation_times_gradient(deep):
    found = attribution_graph(deep, IDS, 5, 9, max_nodes=30, skip=2, **WHOLE)
    tape = deep.gradients(IDS, research.logit_difference(5, 9), ["*:neurons"], "relp")
    run = deep.run(IDS, ["*:neurons"], "all")
    sizes = np.abs([run[site] * tape[site] for site in run.captures])
    sizes[:, :2] = 0
    best = zip(*np.unravel_index(np.argsort(-sizes, axis=None)[:30], sizes.shape), strict=True)
    assert {node.name for node in units_of(found)} == {f"n{n}.{i}@{at}" for n, at, i in best}


def test_more_nodes_leave_less_error(deep, spliced):
    for model in (deep, spliced("cross_layer")):
        graphs = [attribution_graph(model, IDS, max_nodes=n, **WHOLE) for n in (3, 30, 90)]
        shares = [each.completeness for each in graphs]
        assert 0.5 < shares[0] < shares[1] < shares[2] < 0.95


@pytest.mark.parametrize("limit", [1, 7, 150])
def test_a_limit_on_edges_keeps_the_best(deep, limit):
    whole, few = (attribution_graph(deep, IDS, max_nodes=90, max_edges=n) for n in (9999, limit))
    assert len(whole.edges) > 1000
    names = {node.name for node in few.nodes}
    assert few.edges == [x for x in whole.edges[:limit] if {x.source, x.target} <= names]
    assert few.completeness < whole.completeness
    for node in few.nodes:
        assert few.outputs(node) or node.kind in ("embedding", "logit")
        assert few.inputs(node) or node.kind not in UNITS


def test_only_active_features_are_read(deep, tmp_path):
    layers = random_layers(4, 96, 300, cross_layer=True, n_active=4)
    write_layers(tmp_path / "whole", layers, True)
    whole = deep.splice(research.SAE.load(tmp_path / "whole"))
    for layer, rows in zip(layers, whole.run(IDS, ["*:features"]).captures.values(), strict=True):
        layer.W_dec[~rows.any(axis=0)] = np.nan
    write_layers(tmp_path / "holes", layers, True)
    holes = deep.splice(research.SAE.load(tmp_path / "holes"))
    for limit in (None, 10):
        first, second = (
            attribution_graph(x, IDS, max_nodes=limit, verify=2) for x in (whole, holes)
        )
        assert bits(first) == bits(second)


@pytest.mark.parametrize("name", [None, "cross_layer"])
def test_verify_removes_each_node_in_the_free_model(deep, spliced, name):
    model = spliced(name) if name else deep
    found = attribution_graph(model, IDS, [5, 9, 11], max_nodes=40, verify=4)
    logits = model.run(IDS).logits[0].astype(float)
    shares = np.exp(logits[[5, 9, 11]]) / np.exp(logits[[5, 9, 11]]).sum()
    strongest, exact = units_of(found)[:4], []
    for node in strongest:
        edit = Zero(node.site, neurons=[node.index], positions=[node.position])
        change = model.run(IDS, experiment=edit).logits[0] - logits
        exact.append(shares @ (change[[5, 9, 11]] - change.mean()))
    checked = found.verification
    assert checked.nodes == [node.name for node in strongest]
    assert checked.estimated.tolist() == [-node.effect for node in strongest]
    np.testing.assert_allclose(checked.exact, exact, atol=1e-5)
    assert checked.same_sign == np.mean(np.sign(exact) == np.sign(checked.estimated))
    assert checked.correlation == pytest.approx(np.corrcoef(exact, checked.estimated)[0, 1], 1e-3)
    assert bits(found.verify(4)) == bits(found.verify(found.top(4))) == bits(checked)
    assert found.verify([strongest[2], strongest[0].name.upper()]).exact.tolist() == [
        *checked.exact[[2, 0]]
    ]


@pytest.mark.parametrize("name", [None, "per_layer", "cross_layer"])
def test_a_node_promotes_the_tokens_that_its_vector_raises_most(deep, spliced, tmp_path, name):
    layers, weights = name and cases.write_transcoders(name, tmp_path), deep.weights
    head = weights["token_embd.weight"] * weights["output_norm.weight"]
    for node in units_of(attribution_graph(spliced(name) if name else deep, IDS, max_nodes=20)):
        vector = weights[f"blk.{node.layer}.ffn_down.weight"][:, node.index]
        vector = layers[node.layer].W_dec[node.index].sum(axis=0) if name else vector
        best = np.argsort(-head @ (node.value * vector))[:5]
        assert list(node.promotes) == deep.tokenizer.labels(best)


@pytest.mark.parametrize("name", ["gpt2", "olmo2", "gemma4_moe", "gpt_oss", "qwen35moe"])
def test_a_last_layers_unit_promotes_the_tokens_that_it_has_the_largest_edges_to(tiny_file, name):
    model, every = ember.load(tiny_file(name, "f32")), range(tiny.VOCAB_SIZE)
    found = attribution_graph(model, IDS[:2], every, max_nodes=40, **WHOLE)
    last = [node for node in units_of(found) if node.layer == 1]
    assert last
    for node in last:
        best = sorted(found.outputs(node), key=lambda edge: -edge.weight)[:5]
        ids = [int(edge.target.removeprefix("logit")) for edge in best]
        assert list(node.promotes) == model.tokenizer.labels(ids)


def test_a_first_token_counts_as_a_constant_only_if_it_says_nothing(deep):
    for first, skip in ((deep.tokenizer.bos_id, 1), (70, 0)):
        found = attribution_graph(deep, [first, *IDS[1:]], max_nodes=20, **WHOLE)
        assert found.origin.settings["skip"] == skip
        assert min(node.position for node in found.nodes if node.kind == "error") == skip
        assert "embedding@0" in [node.name for node in found.nodes]


@pytest.mark.parametrize("name", [None, "per_layer"])
def test_a_prompt_of_one_token(deep, spliced, tmp_path, name):
    found = attribution_graph(spliced(name) if name else deep, [deep.tokenizer.bos_id], verify=1)
    assert units_of(found)
    found.to_html(tmp_path / "page.html")


def test_transcoders_that_are_never_active_leave_only_errors(deep, tmp_path):
    layers = [each._replace(b_enc=each.b_enc - 100) for each in random_layers(4, 96, 8)]
    write_layers(tmp_path / "set", layers, False)
    found = attribution_graph(deep.splice(research.SAE.load(tmp_path / "set")), IDS, verify=10)
    assert {node.kind for node in found.nodes} == {"embedding", "error", "logit"}
    assert (found.top(), found.verification) == ([], None)
    found.save(tmp_path / "graph.json")
    research.load_result(tmp_path / "graph.json").to_html(tmp_path / "page.html")
    assert not research.compare_results(found, found).names
    with pytest.raises(EmberError, match="no neuron or feature to remove"):
        found.verify()


def test_a_saved_graph_of_an_image_is_verified_on_that_image(seeing, tmp_path):
    image = ember.Image(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8))
    found = attribution_graph(seeing, [image, "the"], max_nodes=5, verify=2)
    found.save(path := tmp_path / "graph.json")
    assert bits(research.load_result(path, seeing).verify(2)) == bits(found.verification)
    assert research.replay(path, seeing).ok


def test_the_same_bits_at_every_level(tiny_file, tmp_path):
    write_set(tmp_path, 2, 96, 50, True, dtype="BF16")
    for coders in ([], [research.SAE.load(tmp_path)]):
        models = [load_at(level, tiny_file()) for level in LEVELS]
        graphs = [attribution_graph(x.splice(*coders) if coders else x, IDS) for x in models]
        assert all(bits(each) == bits(graphs[0]) for each in graphs)


def test_a_saved_graph_is_read_without_its_model_and_verified_with_it(graph, deep, tmp_path):
    graph.save(path := tmp_path / "graph.json")
    loaded = research.load_result(path)
    assert (loaded.nodes, loaded.edges) == (graph.nodes, graph.edges)
    assert bits(loaded.verification) == bits(graph.verification)
    assert research.replay(path).ok
    with pytest.raises(EmberError, match="give its model"):
        loaded.verify()
    for again in (research.load_result(path, deep), pickle.loads(pickle.dumps(graph))):
        assert bits(again.verify(3)) == bits(graph.verification)


@pytest.mark.parametrize(
    ("key", "value"),
    [("kept", 10**6), ("sources", -1), ("targets", 10**6), ("promoted", 307), ("all.kinds", 6)],
)
def test_a_damaged_file_is_refused(deep, tmp_path, key, value):
    attribution_graph(deep, IDS[:2], 5, max_nodes=2).save(path := tmp_path / "graph.json")
    array = (document := json.loads(path.read_text()))["values"]
    for name in key.split("."):
        array = array[name]
    array["data"] = np.full(np.shape(array["data"]), value).tolist()
    path.write_text(json.dumps(document))
    with pytest.raises(EmberError, match=f"damaged at values.{key}"):
        research.load_result(path)


def test_graphs_are_compared_across_quantizations(tiny_file, tmp_path):
    write_set(tmp_path, 2, 96, 50)
    exact, rounded = (ember.load(tiny_file("llama", kind)) for kind in ("f32", "q8_0"))
    for model in (exact, exact.splice(research.SAE.load(tmp_path))):
        found = attribution_graph(model, IDS, max_nodes=60)
        compared = research.compare_results(found, rounded.path)
        assert list(compared.names) == [node.name for node in units_of(found)]
        assert compared.saved.tolist() == [node.effect for node in units_of(found)]
        assert 0.9 < compared.correlation < 1
        again = research.compare_results(found, compared.other_result)
        assert again.other.tolist() == compared.other.tolist()
        logits = [
            {x.name for x in y.nodes if x.kind == "logit"} for y in (found, again.other_result)
        ]
        assert logits[0] == logits[1]


def test_only_graphs_of_the_same_logits_and_features_are_compared(deep, spliced, tiny_file):
    first, second = (attribution_graph(spliced(name), IDS) for name in ("per_layer", "cross_layer"))
    for other in (second, spliced("cross_layer")):
        with pytest.raises(EmberError, match="other SAEs or transcoders"):
            research.compare_results(first, other)
    checked = attribution_graph(spliced("per_layer"), IDS, verify=1)
    assert research.compare_results(first, checked).largest_difference == 0
    plain = ember.load(tiny_file())
    tuned = plain.with_adapter(tiny.FROZEN / "adapter-llama.gguf", 5)
    with pytest.raises(EmberError, match=r"settings\.right.*give that model"):
        research.compare_results(*(attribution_graph(x, IDS, max_nodes=5) for x in (plain, tuned)))


def test_a_checkpoint_serves_any_verification(deep, tmp_path):
    options = {"max_nodes": 9, "checkpoint": tmp_path / "kept"}
    attribution_graph(deep, IDS, **options)
    assert attribution_graph(deep, IDS, verify=2, **options).origin.settings["verify"] == 2


def test_a_set_that_reads_before_a_norms_gain_needs_such_a_norm(tiny_file, tmp_path):
    model = ember.load(tiny_file("olmo2", "f32"))
    write_set(tmp_path, 2, model.info.hidden_size, 8, hooks=("ln2.hook_normalized", "hook_mlp_out"))
    with pytest.raises(EmberError, match="has no norm before 0:mlp_input"):
        model.splice(research.SAE.load(tmp_path))


@pytest.mark.parametrize("name", [None, "cross_layer"])
def test_the_viewers_file(deep, spliced, tmp_path, name):
    found = attribution_graph(spliced(name) if name else deep, IDS, **WHOLE)
    found.save_graph(tmp_path / "my-graph.json")
    written = json.loads((tmp_path / "my-graph.json").read_text())
    about, ids = written["metadata"], [node["node_id"] for node in written["nodes"]]
    assert (about["slug"], about["scan"]) == ("my-graph", "deep" if name else "deep-neurons")
    assert about["prompt_tokens"] == deep.tokenizer.labels(IDS)
    assert len(set(ids)) == len(ids)
    named = dict(zip(ids, (node.name for node in found.nodes), strict=True))
    links = [(named[x["source"]], named[x["target"]], x["weight"]) for x in written["links"]]
    assert links == found.edges
    for node, own in zip(found.nodes, written["nodes"], strict=True):
        n, i, at = node.layer, node.index, node.position
        expected = {
            "embedding": ("embedding", f"E_{i}_{at}", "E", at, f"E_{i}-{at}"),
            "logit": ("logit", f"5_{i}_{at}", "5", i, f"L_{i}-{at}"),
            "error": ("mlp reconstruction error", own["node_id"], str(n), -1, own["jsNodeId"]),
        }.get(node.kind)
        pair = sum(range(n + i + 1)) + i
        expected = expected or (
            "cross layer transcoder",
            f"{n}_{i}_{at}",
            str(n),
            pair,
            f"{n}_{i}-0",
        )
        keys = "feature_type", "node_id", "layer", "feature", "jsNodeId"
        assert (*map(own.get, keys), own["ctx_idx"]) == (*expected, at)
        assert ("(p=" in own["clerp"]) == (node.kind == "logit")
    assert sum(node.get("is_target_logit", 0) for node in written["nodes"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"node_threshold": 80}, "node_threshold is a share"),
        ({"edge_threshold": 0}, "edge_threshold is a share"),
        ({"edge_threshold": "0.9"}, "edge_threshold must be a finite number"),
        ({"max_nodes": 0}, "max_nodes must be"),
        ({"skip": 7}, "only 7 token"),
        ({"wrong": 5}, "wrong needs right"),
        ({"right": []}, "right is empty"),
        ({"right": 5, "wrong": 5}, "must differ"),
        ({"right": [[5, 6]]}, "must be one token"),
        ({"right": 307}, "307"),
    ],
)
def test_bad_arguments(deep, arguments, message):
    with pytest.raises(EmberError, match=message):
        attribution_graph(deep, IDS, **arguments)


def test_bad_nodes(graph):
    with pytest.raises(EmberError, match=r"no node 'n9\.9@9'"):
        graph.inputs("n9.9@9")
    with pytest.raises(EmberError, match="can be removed, not embedding@1"):
        graph.verify("embedding@1")


def test_a_graph_needs_a_transcoder_in_every_layer(deep, spliced):
    with pytest.raises(EmberError, match=r"lacks layers 1, 3\. For a graph of neurons"):
        attribution_graph(deep.splice(spliced("per_layer").saes[::2]), IDS)
    sae = research.SAE.from_arrays(np.eye(96), np.eye(96), site="1:after_layer")
    with pytest.raises(EmberError, match="needs transcoders that stand for the MLPs"):
        attribution_graph(deep.splice(sae), IDS)


def test_the_command_verifies_by_default(deep, spliced, cli, tmp_path):
    flags = "graph", "-m", deep.path, "--ids", "-p", ",".join(map(str, IDS)), "--right", "5,9"
    outputs = "--save", "s.json", "--viewer", "v.json", "--json", "r.json", "--html", "p.html"
    coders = "--sae", spliced("cross_layer").saes[0].path.parent
    for model, more in ((deep, ()), (spliced("cross_layer"), coders)):
        code, out, err = cli(*flags, "--wrong", "11", *more, *outputs, "--scan", "mine", prefix=())
        assert code == 0, err
        expected = attribution_graph(model, IDS, [5, 9], 11, verify=10)
        assert bits(research.load_result("s.json")) == bits(expected)
        assert f"{round(10 * expected.verification.same_sign)} of 10 have the estimated sign" in out
        report = json.loads((tmp_path / "r.json").read_text())
        assert list(map(tuple, report["edges"])) == expected.edges
        assert report["verification"]["exact"] == expected.verification.exact.tolist()
        assert json.loads((tmp_path / "v.json").read_text())["metadata"]["scan"] == "mine"
        assert cli("replay", "s.json", prefix=())[0] == 0
    code, _, err = cli(*flags, "--save", "s.json", "--viewer", "s.json", prefix=())
    assert (code, "s.json" in err) == (1, True)


@pytest.fixture(scope="module")
def gpt2(real_file):
    return ember.load(real_file("openai-community/gpt2", "f32"))


def test_gpt2_has_the_edges_and_effects_of_pytorch(gpt2):
    """The figures are from a plain float32 model, in which the first position is not skipped."""
    found = attribution_graph(gpt2, IOI, " Mary", " John", skip=0, **WHOLE)
    [logit] = (node for node in found.nodes if node.kind == "logit")
    direct = {edge.source: edge.weight for edge in found.inputs(logit)}
    embedded = sum(weight for name, weight in direct.items() if name.startswith("embedding"))
    parts = logit.value, embedded, sum(direct.values()) - embedded, logit.bias
    assert parts == pytest.approx((3.3367, 1.0220, 4.1018, -1.7871), abs=2e-4)
    names = ["n5.1319@4", "n0.1457@4"]
    assert [direct[name] for name in names] == pytest.approx([0.2822, 0.1442], abs=1e-4)
    assert found.verify(names).exact == pytest.approx([-0.1319, -0.4183], abs=2e-4)


def test_gpt2s_strongest_nodes_have_the_real_effects_sign(gpt2):
    assert attribution_graph(gpt2, IOI).verify(10).same_sign >= 0.8
