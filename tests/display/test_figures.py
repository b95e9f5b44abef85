"""`plot`."""

from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from shown_cases import (
    BOUNDED_BARS,
    BOUNDED_MAP,
    BY_SITE,
    BY_SIZE,
    CLEAN,
    CORRUPT,
    CORRUPTED,
    METRIC,
    PROMPT,
    SIZES,
    Viewed,
    bounds,
)

import ember
from ember import EmberError, research
from ember.display import Axis, Curve
from ember.experiments import Scale


def texts_in(path):
    return [each.text for each in ElementTree.parse(path).findall(".//{*}text")]


def caption_of(figure):
    return " ".join(figure.get_supxlabel().split())


def ticks_of(axis):
    return [each.get_text() for each in axis.get_ticklabels()]


def new_axes(count=1):
    return Figure((4 * count, 4)).subplots(1, count)


def sweep_of(cells, over="heads"):
    columns = list(map(str, range(cells.shape[1])))
    axes = {"layers": list(range(len(cells))), "positions": None}
    return research.AblationSweep(over, "metric", columns, cells[None], "zero", np.zeros(1), **axes)


def colour_at(axes, column, row):
    (canvas := FigureCanvasAgg(axes.figure)).draw()
    x, y = axes.transData.transform((column, row))
    return np.asarray(canvas.buffer_rgba())[-int(y), int(x), :3].astype(int)


@pytest.mark.parametrize("kind", ["lens", "patterns", "own", "gradients"])
def test_tokens_stay_text_and_cannot_be_taken_for_positions(result_of, kind, tmp_path):
    grid = new_axes(2 if kind == "patterns" else 1)
    result_of(kind).plot(tmp_path / "a.svg", ax=grid, title=r"$\bad{$ title")
    drawn = set(texts_in(tmp_path / "a.svg"))
    assert {"“<img·src=x>” [1]", r"“$\bad{$” [3]", "“12” [6]"} <= drawn
    assert kind == "patterns" or r"$\bad{$ title" in drawn


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("heads", "mean of 2 prompt pairs"),
        ("sweep", "mean of 2 prompts"),
        ("saliency", "1 prompt"),
        ("head_scores", "2 prompts of 5 random tokens, repeated"),
        ("survey", "12 tokens of 2 prompts"),
    ],
)
def test_the_caption_names_the_model_and_counts_the_prompts(result_of, kind, data):
    assert caption_of(result_of(kind).plot()).startswith(f"m.gguf, {data}.")


def test_the_caption_tells_of_edits_and_can_be_replaced(awkward_model):
    score = awkward_model.score(PROMPT, experiment=Scale("0:after_mlp", 2))
    assert "under an experiment's edits" in caption_of(score.plot())
    assert caption_of(score.plot(caption="Mine.")) == "Mine."
    assert caption_of(score.plot(caption=False)) == ""


def test_the_caption_tells_of_8_bit_activations(awkward_model):
    score = ember.load(awkward_model.path, precision="fast").score(PROMPT)
    assert caption_of(score.plot()).startswith("m.gguf at precision fast, ")


def test_a_map_has_the_values_and_marks_the_corrupted_position(result_of):
    sweep = result_of("residual")
    figure = sweep.plot()
    axes = figure.axes[0]
    np.testing.assert_array_equal(axes.images[0].get_array(), sweep.recovered)
    assert [i for i, text in enumerate(ticks_of(axes.xaxis)) if text[0] == "*"] == [CORRUPTED]
    assert [frame.get_x() for frame in axes.patches] == [CORRUPTED - 0.5]
    assert "where the corrupt prompt differs" in caption_of(figure)


def test_the_rows_of_another_image_are_corrupted_positions(seeing):
    first, second = (ember.Image(np.full((9, 9, 3), shade, np.uint8), False) for shade in (0, 255))
    clean = [first, "x"]
    sweep = research.patch_sweep(seeing, clean, [second, "x"], "residual", metric=METRIC, layers=0)
    [frame], [rows] = sweep.plot(ax=new_axes()).patches, seeing.run(clean).media_positions
    assert (frame.get_x(), frame.get_width()) == (rows[0] - 0.5, len(rows))


def test_given_axes_are_drawn_on_and_returned_and_nothing_else_changes(result_of, tmp_path):
    left, right = new_axes(2)
    left.semilogy([1, 1000])
    before = dict(matplotlib.rcParams)
    assert result_of("heads").plot(tmp_path / "a.svg", ax=right, colorbar=False) is right
    assert (len(left.images), len(right.images), len(left.figure.axes)) == (0, 1, 2)
    assert "m.gguf" in right.texts[0].get_text()
    assert not any("mathdefault" in (text or "") for text in texts_in(tmp_path / "a.svg"))
    assert dict(matplotlib.rcParams) == before


def test_limits_are_given_or_shared():
    small, large = sweep_of(np.array([[0.5, -0.25]])), sweep_of(np.array([[1.0, -3.0]]))

    def image(**options):
        return small.plot(ax=new_axes(), **options).images[0]

    assert image().get_clim() == (-0.5, 0.5)
    assert image(limits=[small, large]).get_clim() == image(limits=[large]).get_clim() == (-3, 3)
    lopsided = image(limits=(-0.1, 1))
    assert (lopsided.get_clim(), lopsided.colorbar.extend) == ((-0.1, 1), "min")
    assert min(lopsided.to_rgba(0.0)[:3]) > 0.95  # Zero is still white.


def test_the_upper_triangle_is_masked_and_position_0_can_be_left_out(result_of):
    found = result_of("patterns")
    cells = found.patterns[0, 1]
    whole = found.plot(ax=new_axes(2))[0].images[0]
    np.testing.assert_array_equal(whole.get_array().mask, np.triu(np.ones(cells.shape, bool), 1))
    assert whole.get_clim() == (0, 1)
    figure = found.plot(skip_first=True)
    rest = figure.axes[0].images[0]
    np.testing.assert_array_equal(rest.get_array().filled(0), cells[1:, 1:])
    assert rest.get_clim() == (0, max(each[:, 1:].max() for each in found.patterns.values()))
    assert ticks_of(figure.axes[0].yaxis)[0] == "“<img·src=x>” [1]"
    assert "Position 0 is left out" in caption_of(figure)


def test_bars_have_the_values(result_of):
    found = result_of("saliency")
    bars = found.plot(ax=new_axes(), skip_first=True).patches
    assert [bar.get_height() for bar in bars] == found.scores[1:].tolist()
    bars = result_of("sweep").plot(ax=new_axes()).patches
    assert [bar.get_width() for bar in bars] == result_of("sweep").change.tolist()


def test_bars_have_their_intervals_and_an_arrow_for_an_end_that_is_infinite():
    figure = Viewed(BOUNDED_BARS).plot()
    [axes] = figure.axes
    edge, right = axes.get_xlim()
    assert edge < -1.5 < 3 < right
    whiskers = [each.tolist() for each in axes.collections[0].get_segments()]
    assert whiskers == [[[1, 0], [3, 0]], [[-1.5, 1], [0.25, 1]], [[edge, 2], [0.75, 2]]]
    arrows = [xy for x in axes.lines if x.get_marker() in "<>" for xy in x.get_xydata().tolist()]
    assert arrows == [[edge, 2]]
    assert "95% interval" in caption_of(figure)


def test_a_dot_marks_the_cells_whose_intervals_exclude_zero():
    figure = Viewed(BOUNDED_MAP).plot()
    assert figure.axes[0].collections[0].get_offsets().tolist() == [[0, 0], [1, 1]]
    assert colour_at(figure.axes[0], 0, 0).tolist() == [255] * 3  # on dark blue
    assert "1 in 20" in caption_of(figure)
    figure = Viewed(replace(BOUNDED_MAP, shares=True)).plot()
    assert (len(figure.axes[0].collections), caption_of(figure)) == (0, "")


def test_curves_stand_on_a_logarithmic_axis_that_has_room_for_0(tmp_path):
    axes = Viewed(BY_SIZE).plot(tmp_path / "a.svg").axes[0]
    found, control, guide = axes.lines
    assert found.get_xydata().tolist() == [[0, 0], [10, 0.25], [100, 0.5], [110, 2 / 3], [1000, 1]]
    assert (control.get_color(), guide.get_ydata()[0]) == ("#858585", 1)
    zero, ten, hundred, _, thousand = axes.transData.transform([(x, 0) for x in SIZES])[:, 0]
    assert hundred - ten == pytest.approx(thousand - hundred)
    assert axes.bbox.x0 < zero < ten - 20 < thousand < axes.bbox.x1
    assert ticks_of(axes.xaxis) == ["0", "10", "100", "1000"]
    assert colour_at(axes, 120, 1.25).tolist() != [255] * 3  # An infinite band fills the height.
    assert colour_at(axes, 40, 0.45).tolist() == [255] * 3  # At 10 there is no interval.
    keys = {"<b>$circuit$ (95% interval)", "random (range of 20)", "whole model"}
    assert keys <= set(texts_in(tmp_path / "a.svg"))
    assert Viewed(BY_SIZE).plot(ax=new_axes(), limits=(0, 0.5)).get_ylim() == (0, 0.5)


def test_the_labels_of_hundreds_of_steps_do_not_overlap():
    figure = Viewed(BY_SITE).plot()
    FigureCanvasAgg(figure).draw()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
    assert len(boxes) >= 10
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


@pytest.mark.parametrize("size", [0, 7])
def test_a_curve_of_one_point_shows_its_band(size):
    curve = Curve("", np.array([0.5]), bounds([0], [1]))
    view = replace(BY_SIZE, axis=Axis.numbered("edges", [size]), sizes=[size], curves=[curve])
    assert colour_at(Viewed(view).plot().axes[0], size, 0.2).tolist() != [255] * 3


def test_a_comparison_has_a_point_for_each_component_and_marks_changed_signs(result_of):
    found = result_of("two_models")
    found = replace(found, other=np.concatenate([-found.saved[:2], found.saved[2:]]))
    axes = found.plot(ax=new_axes())
    same, changed = (each.get_offsets().tolist() for each in axes.collections)
    assert changed + same == np.column_stack([found.saved, found.other]).tolist()
    assert len(changed) == 2
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("llama-q8_0.gguf", "llama-f32.gguf")


def test_a_circuit_shows_its_largest_edges_without_dead_ends(tiny_file):
    model = ember.load(tiny_file("gpt2", "f32"), 1)
    circuit = research.find_circuit(model, CLEAN, CORRUPT, metric=METRIC, method="eap")
    edges = circuit._views_with_edges(3)[0].edges
    assert len(circuit.plot(ax=new_axes(), edges=3).lines) == len(edges)
    assert [edge.name for edge in edges[:3]] == circuit.edges[:3]
    assert len(edges) < len(circuit.edges)
    senders, receivers = {edge.sender for edge in edges}, {edge.receiver for edge in edges}
    assert senders - {"input"} == receivers - {"logits"}


def test_held_out_pairs_and_their_metric_do_not_change_a_circuits_picture(result_of):
    circuit = result_of("circuit")
    [picture, _] = circuit._views()
    for metric in (research.logit_difference(91, 90), research.loss()):
        assert circuit.on(CLEAN, CORRUPT, metric=metric)._views()[0] == picture


def test_partial_bytes_are_shown_as_bytes_and_missing_glyphs_as_escapes(model):
    ids = model.tokenize("东", add_bos=False)
    axes = research.token_values(model, ids, [1, 2, 3]).plot(ax=new_axes(), title="东")
    assert ticks_of(axes.xaxis) == [r"“\xe4” [0]", r"“\xb8” [1]", r"“\x9c” [2]"]
    assert axes.get_title() == r"\u4e1c"


def test_a_pdf_embeds_truetype_fonts(result_of, tmp_path):
    result_of("vector").plot().savefig(tmp_path / "later.pdf")
    result_of("vector").plot(tmp_path / "given.pdf", ax=new_axes())
    for path in tmp_path.iterdir():
        assert b"/FontFile2" in path.read_bytes()
        assert b"/Type3" not in path.read_bytes()


def test_30_layers_fit_half_a_page_and_no_labels_overlap():
    figure = sweep_of(np.ones((30, 32))).plot()
    width, height = figure.get_size_inches()
    assert height <= 4.7
    assert height < width <= 7.5
    FigureCanvasAgg(figure).draw()
    for axis in (figure.axes[0].xaxis, figure.axes[0].yaxis):
        boxes = [label.get_window_extent() for label in axis.get_ticklabels()]
        assert len(boxes) >= 10
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_one_neuron_among_thousands_keeps_its_colour():
    cells = np.full((2, 5001), 0.01)
    cells[1, 3210], cells[0, :100] = -1, np.nan
    figure = sweep_of(cells, "neurons").plot()
    assert colour_at(figure.axes[0], 3210, 1).tolist() == [0x67, 0x00, 0x1F]
    assert colour_at(figure.axes[0], 50, 0).tolist() == [0xBF] * 3
    assert "colour of its largest" in caption_of(figure)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("heads", {"limits": (1, -1)}, "a lower and a higher number"),
        ("heads", {"limits": (0, np.inf)}, "a lower and a higher number"),
        ("heads", {"limits": 1}, "a lower and a higher number"),
        ("heads", {"limits": []}, "a lower and a higher number"),
        ("circuit", {"limits": (0, 1)}, "limits go with heat maps"),
        ("heads", {"skip_first": True}, "not by position"),
        ("heads", {"ax": "left"}, "must be matplotlib's Axes"),
        ("heads", {"title": 3}, "title must be text"),
        ("heads", {"path": "a.jpg"}, "must end in"),
        ("patterns", {"ax": new_axes()}, "needs 2: one each for 0.1, 1.2"),
        ("heads", {"edges": 5}, "only a circuit or a graph has edges"),
        ("circuit", {"edges": 0}, "edges must be"),
        ("runs", {}, "nothing to plot"),
    ],
)
def test_bad_options(result_of, kind, options, message):
    with pytest.raises(EmberError, match=message):
        result_of(kind).plot(**options)
