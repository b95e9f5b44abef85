"""`to_frame`, `to_csv`, `top` and `token_values`."""

import csv
import pickle
import sys

import numpy as np
import pytest
from helpers import log_softmax
from shown_cases import AWKWARD, CLEAN, CORRUPT, KINDS, METRIC, PROMPT

import ember
from ember import EmberError, research
from ember.experiments import PerPrompt
from ember.formats.tables import write_csv


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("kind", KINDS)
def test_a_csv_has_the_frames_exact_values_and_no_formula(result_of, kind, tmp_path):
    result = result_of(kind)
    for mean in (False, True):
        frame = result.to_frame(mean=mean)
        result.to_csv(tmp_path / "a.csv", mean=mean)
        header, *rows = read(tmp_path / "a.csv")
        assert (header, len(rows)) == (list(frame.columns), len(frame))
        for name, cells in zip(header, zip(*rows, strict=True), strict=True):
            if frame[name].dtype.kind == "f":
                finite = frame[name].where(np.isfinite(frame[name]))
                np.testing.assert_array_equal([float(c or "nan") for c in cells], finite)
            else:
                assert not any(cell.startswith("=") for cell in cells)
    if kind != "strengths":
        row = result.top(1)[0]
        assert [*row._fields, *vars(row)] == header


def test_a_command_prints_one_table_of_the_largest_with_its_intervals(cli, model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "abc"}\n{"prompt": "xyz"}')
    prompts = "--input", tmp_path / "in.jsonl"
    code, out, err = cli("ablate", "-m", model.path, *prompts, "--metric", "loss", prefix=())
    assert code == 0, err
    headers = [line.split() for line in out.splitlines() if line.startswith("layer")]
    assert headers == [["layer", "head", "change", "low", "high"]]


def test_a_token_that_is_a_formula_gets_an_apostrophe(result_of, tmp_path):
    result_of("score").to_csv(tmp_path / "a.csv")
    expected = [f"'{token}" if token == "=1+1" else token for token in AWKWARD]
    assert [row[1] for row in read(tmp_path / "a.csv")[1:]] == expected
    assert list(result_of("score").to_frame().token) == AWKWARD


def test_only_what_a_spreadsheet_would_run_is_guarded(tmp_path):
    run = ["=", "=A1", "-ing", "+A1", "@SUM(1)", "-1+1", "- a", " =1+1", "\t=A1", "-(1)", "-\nA1"]
    text = ["'s", "'", " 33", "007", "-3", "+1.5", "-", " -", "--", " =", "@", "TRUE", "\n", "a=b"]
    write_csv(tmp_path / "a.csv", ["token"], [run, text, [-1.5, 2, float("nan")]])
    guarded = [f"'{cell}" for cell in run]
    assert read(tmp_path / "a.csv")[1:] == [guarded, text, ["-1.5", "2", ""]]


def test_only_a_frame_needs_pandas(result_of, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    result_of("heads").to_csv(tmp_path / "a.csv")
    assert len(read(tmp_path / "a.csv")) == 1 + result_of("heads").values.size
    with pytest.raises(EmberError, match="`pandas` extra"):
        result_of("heads").to_frame()


def test_each_row_of_a_sweep_names_its_own_cell(result_of):
    sweep = result_of("heads")
    frame = sweep.to_frame()
    assert len(frame) == sweep.values.size
    np.testing.assert_array_equal(
        frame.value, sweep.values[frame.prompt, frame.layer, frame["head"]]
    )
    np.testing.assert_array_equal(frame.clean, sweep.clean[frame.prompt])
    shares = (frame.value - frame.corrupt) / (frame.clean - frame.corrupt)
    np.testing.assert_array_equal(frame.recovered, shares)
    means = sweep.to_frame(mean=True)
    np.testing.assert_array_equal(means.recovered, sweep.recovered[means.layer, means["head"]])


def test_noising_lists_the_share_that_is_lost(result_of):
    sweep = result_of("estimates")
    [(layer, position, _, lost)] = sweep.top(1)
    assert lost == 1 - sweep.recovered[layer, position]
    assert abs(lost) == np.abs(1 - sweep.recovered).max()


def test_each_prompt_has_its_own_layers_positions_and_tokens(awkward_model):
    options = {"metric": METRIC, "layers": [1], "positions": PerPrompt([[1, 4], [3, 6]])}
    frame = research.patch_sweep(awkward_model, CLEAN, CORRUPT, "mlp", **options).to_frame()
    assert frame[["prompt", "layer", "position", "token"]].to_numpy().tolist() == [
        [0, 1, 1, AWKWARD[0]],
        [0, 1, 4, AWKWARD[3]],
        [1, 1, 3, AWKWARD[-3]],
        [1, 1, 6, AWKWARD[0]],
    ]


@pytest.mark.parametrize("seed", range(10))
def test_top_is_by_magnitude_and_leaves_out_cells_that_do_not_exist(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(3, *random.integers(1, 6, 2)))
    values[:, random.random(values.shape[1:]) < 0.3] = np.nan
    layers, columns = list(range(5, 5 + values.shape[1])), list(map(str, range(values.shape[2])))
    axes = {"layers": layers, "positions": None}
    sweep = research.AblationSweep("keys", "m", columns, values, "zero", np.zeros(3), **axes)
    cells = [(5 + row, head, mean) for (row, head), mean in np.ndenumerate(values.mean(axis=0))]
    expected = sorted((cell for cell in cells if cell[2] == cell[2]), key=lambda c: -abs(c[2]))
    assert sweep.top(4) == expected[:4]
    assert sweep.top(99) == expected
    assert len(sweep.to_frame()) == 3 * len(expected)


def test_top_prints_as_a_table_and_can_be_pickled(result_of):
    rows = result_of("score").top(6)
    header, *lines = repr(rows).splitlines()
    assert header.split() == ["position", "token", "id", "logprob", "rank"]
    assert len(lines) == 6
    assert any("“<img·src=x>”" in line for line in lines)
    assert "“&lt;img·src=x&gt;”" in rows._repr_html_()
    assert rows[0].logprob == result_of("score").logprobs.min()
    assert pickle.loads(pickle.dumps(rows)) == rows


@pytest.mark.parametrize("k", [0, -1, 1.5, "3", None])
def test_top_needs_a_count(result_of, k):
    with pytest.raises(EmberError, match="k must"):
        result_of("heads").top(k)


def test_the_parts_of_an_attribution_add_up(result_of):
    found = result_of("attribution")
    frame = found.to_frame()
    np.testing.assert_allclose(frame.groupby("prompt").value.sum(), found.total, atol=1e-12)
    row = frame.query("prompt == 1 and part == 'head' and layer == 1 and head == 2")
    assert row.value.item() == found.heads[1, 1, 2]
    assert frame.query("part == 'mlp' and layer == 1").value.tolist() == found.mlps[:, 1].tolist()


def test_a_circuit_lists_every_edge(result_of):
    circuit = result_of("circuit")
    frame = circuit.to_frame()
    assert list(zip(frame.edge, frame.score, strict=True)) == list(circuit.scores.items())
    assert list(frame.edge[frame.in_circuit]) == circuit.edges
    assert list(frame.sender + "->" + frame.receiver) == list(frame.edge)


def test_head_scores_list_the_best_of_each_kind(result_of):
    found = result_of("head_scores")
    kinds = {kind: getattr(found, kind) for kind in vars(found) if kind[0] != "_"}
    best = [(k, *np.unravel_index(v.argmax(), v.shape), v.max()) for k, v in kinds.items()]
    assert found.top(1) == best


def test_attention_lists_the_lower_triangle_and_its_top_leaves_out_position_0(result_of):
    found, n = result_of("patterns"), len(PROMPT)
    frame = found.to_frame()
    assert len(frame) == 2 * n * (n + 1) // 2
    for row in frame.itertuples():
        assert row.weight == found.patterns[row.layer, row.head][row.query, row.key]
        assert (row.query_token, row.key_token) == (found.labels[row.query], found.labels[row.key])
    assert found.top(1)[0].weight == max(cells[:, 1:].max() for cells in found.patterns.values())


def test_a_run_and_a_lens_list_the_likeliest_tokens(result_of, awkward_model):
    run, lens = result_of("run"), result_of("lens")
    shares = np.exp(log_softmax(run.logits))
    assert [row.next_id for row in run.top(3)] == np.argsort(-run.logits[-1])[:3].tolist()
    frame = run.to_frame()
    np.testing.assert_allclose(frame.probability, shares[frame.position, frame.next_id], rtol=1e-9)
    assert list(frame.next_token) == awkward_model.tokenizer.labels(list(frame.next_id))
    last = lens.to_frame().query("site == '1:after_layer'").drop(columns="site")
    assert last.to_numpy().tolist() == frame.to_numpy().tolist()
    assert lens.top(1)[-1][1:] == run.top(1)[0]
    assert awkward_model.run(PROMPT).top(2) == run.top(2)


def test_gradients_give_a_norm_for_each_site_and_token(result_of):
    found = result_of("gradients")
    norms = found.to_frame().set_index(["site", "position"]).norm
    expected = np.linalg.norm(found["1:before_layer"], axis=1)
    np.testing.assert_allclose(norms["1:before_layer"], expected, rtol=1e-6)
    assert norms["after_logits", len(PROMPT) - 1] == np.sqrt(2)


def test_a_batch_stacks_its_items(result_of, awkward_model):
    scores, strengths = result_of("scores"), result_of("strengths")
    assert list(scores.to_frame().query("prompt == 1").logprob) == scores[1].logprobs.tolist()
    assert list(strengths.to_frame().query("strength == 1").id) == strengths[1].tokens
    assert [row[1:] for row in result_of("runs").top(1)] == [
        awkward_model.run(prompt).top(1)[0] for prompt in CLEAN
    ]


def test_a_batch_that_was_sorted_or_cut_keeps_its_prompts_numbers(awkward_model, result_of):
    scores = awkward_model.score_batch([*CLEAN, *CORRUPT])
    expected = {number: scores[number].logprobs.min() for number in (3, 2, 1)}
    scores.reverse()
    scores.pop()
    assert {row.prompt: row.logprob for row in scores.top(1)} == expected
    scores.append(result_of("scores")[1])  # It has another batch's number, so places must do.
    assert [row.prompt for row in scores.top(1)] == [0, 1, 2, 3]


def test_a_streams_completion_shows_its_tokens_as_text(awkward_model):
    list(stream := awkward_model.stream(PROMPT, 3))
    done = stream.completion
    assert list(done.to_frame().token) == awkward_model.tokenizer.labels(done.tokens)


@pytest.mark.parametrize("added", ["score", None])
def test_a_batch_with_something_else_in_it_is_refused(awkward_model, result_of, added):
    batch = awkward_model.run_batch([PROMPT])
    batch.insert(0, added and result_of(added))
    with pytest.raises(EmberError, match="results of one kind"):
        batch.to_frame()
    assert "results of one kind" in batch._repr_html_()


def test_a_result_says_what_it_lacks(awkward_model):
    bare = awkward_model.run(PROMPT, ["0:heads"], "none")
    with pytest.raises(EmberError, match="no logits"):
        bare.top()
    with pytest.raises(EmberError, match="logprobs=0"):
        awkward_model.complete(PROMPT, 1).top()
    assert "0:heads" in bare._repr_html_()


@pytest.mark.parametrize("kind", ["residual", "circuit", "lens", "survey", "scores", "strengths"])
def test_a_loaded_result_has_the_same_table_and_display(result_of, kind, tmp_path):
    result_of(kind).save(tmp_path / "a.json")
    loaded = research.load_result(tmp_path / "a.json")
    assert loaded.to_frame().equals(result_of(kind).to_frame())
    assert loaded._repr_html_() == result_of(kind)._repr_html_()


def test_loaded_runs_name_the_next_tokens_of_every_position(awkward_model, tmp_path):
    (runs := awkward_model.run_batch([PROMPT], logits="all")).save(tmp_path / "a.json")
    assert research.load_result(tmp_path / "a.json").to_frame().equals(runs.to_frame())


def test_own_values_for_one_prompt_or_many(model):
    values = np.array([0.5, np.nan, -2])
    one = research.token_values(model, [5, 6, 7], values)
    values[0] = 9
    assert [(row.position, row.value) for row in one.top()] == [(2, -2), (0, 0.5)]
    many = research.token_values(model, [[5], [6, 7]], [[True], [0, 3]]).to_frame()
    assert many[["prompt", "position", "value"]].to_numpy().tolist() == [
        [0, 0, 1],
        [1, 0, 0],
        [1, 1, 3],
    ]


@pytest.mark.parametrize(
    ("prompts", "values", "message"),
    [
        ([5, 6], [1], r"has 2 tokens, but its values have the shape \(1,\)"),
        ([5, 6], np.ones((2, 3)), r"shape \(2, 3\)"),
        ([5, 6], 1.0, r"shape \(\)"),
        ([5, 6], ["1", "2"], "must be numbers"),
        ([5, 6], [1, None], "must be numbers"),
        ([[5], [6]], [[1]], "2 prompts, but values for 1"),
        ([[5], [6]], [[1], [1, 2]], "prompt 1 has 1 tokens"),
    ],
)
def test_own_values_must_fit_the_tokens(model, prompts, values, message):
    with pytest.raises(ember.EmberError, match=message):
        research.token_values(model, prompts, values)
