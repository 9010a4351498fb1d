import io
import warnings
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image
from reporting.made_up_runs import ALPHA, AWKWARD, LEARNED, RANK, STEPS, made_up_run, saved

from geomcallbacks import reporting
from geomcallbacks.history import Curve, Event, History, Measurement
from geomcallbacks.history.catalog import Catalog
from geomcallbacks.reporting.gallery import dashboard_sections
from geomcallbacks.reporting.plots import lettering
from geomcallbacks.reporting.series import Series
from geomcallbacks.reporting.view import RunView


def texts(figure):
    return [element.text for element in ElementTree.fromstring(figure.svg()).findall(".//{*}text")]


def lines(axes):
    return [tuple(np.asarray(xy, float).tolist() for xy in line.get_data()) for line in axes.lines]


def test_a_timeline_shows_the_series_the_events_and_the_open_forecast():
    figure = reporting.plot_timeline(made_up_run(), ["add", "mul"])
    rank, accuracy, _, waiting = figure.axes
    assert (STEPS, RANK) in lines(rank)
    assert (STEPS, LEARNED) in lines(accuracy)
    assert ([20], [12]) in lines(rank)  # the collapse
    assert ([1000], [0.8]) in lines(accuracy)  # the acquisition
    assert ([800, 1600], [0.5, 0.5]) in lines(accuracy)  # as forecast at the precursor
    assert ([2400, 3800], [0.5, 0.5]) in lines(waiting)
    assert waiting.get_xlim() == (0, 3800)
    shaded = [tuple(path.get_extents().intervalx) for path in rank.collections[0].get_paths()]
    assert shaded == [(0, 20), (20, 400), (400, 1000), (1000, 2000)]
    labels = {"RankMe", "held-out accuracy", "step (log scale)", "72% likely to be acquired"}
    assert labels <= set(texts(figure))


def test_the_overview_gives_phase_floor_probability_and_expected_step():
    found = texts(reporting.plot_overview(made_up_run()))
    assert {"add", "mul", "recovering", "3.5", "1,000", "72%"} <= set(found)
    assert "3,000 (2,400 to 3,800)" in found


def test_the_tiles_give_every_group_its_phase_a_cardful_at_a_time():
    groups = [f"task_{number}" for number in range(26)]
    tiles = dashboard_sections(RunView(made_up_run(groups, ())))[0].figures
    assert list(tiles) == ["1", "2"]
    title, key, *rest = texts(tiles["1"]())
    assert (title, key) == (
        "13 of 26 tasks acquired by step 2,000",
        "✓ acquired   % likely by step 4,000",
    )
    assert rest[:4] == ["task_0 ✓", "acquired", "task_1", "recovering 72%"]
    assert "task_25" in texts(tiles["2"]())


def test_a_stalled_tile_keeps_its_phase_and_probability():
    history = made_up_run()
    history.add(Event("stalled", "mul", 2000, 2000, ""))
    found = texts(dashboard_sections(RunView(history))[0].figures[""]())
    assert {"mul ✕", "recovering 72%"} <= set(found)
    assert "✕ stalled" in found[1]


def test_the_timeline_marks_the_floor():
    assert "floor 3" in texts(reporting.plot_timeline(made_up_run(), "add"))


def test_a_long_shot_gets_no_expected_step():
    history = made_up_run()
    history.add(Measurement(STEPS[-1], {"forecast_probability/mul": 0.004}))
    figure = reporting.plot_overview(history)
    assert {"<1%", "unlikely"} <= set(texts(figure))
    assert figure.axes[0].get_xlim() == (0, STEPS[-1])


def test_a_forecast_is_not_open_once_the_run_has_reached_its_horizon():
    assert "72%" not in texts(reporting.plot_overview(made_up_run(horizon=STEPS[-1])))


def test_a_heatmap_has_each_value_at_its_layer_and_step():
    values = {"first": [1.0, 2.0, 3.0], "last": [4.0, None, 5.0]}
    rows = []
    for index, step in enumerate([1, 10, 100]):
        row = {f"rankme_layers/val/{layer}": column[index] for layer, column in values.items()}
        rows.append(Measurement(step, row, {k: "failed" for k in row if row[k] is None}))
    figure = reporting.plot_layers(History(rows))
    pixels, axes = figure.pixels(), figure.axes[0]
    names = {text.get_text(): text.get_position()[1] for text in figure.texts}
    for layer, column in values.items():
        for step, value in zip([1.2, 10, 90], column, strict=True):
            x, y = axes.transData.transform((step, 0))[0], (1 - names[layer]) * len(pixels)
            color = pixels[round(y), round(x)] / 255
            if value is None:
                assert np.ptp(color) < 0.05  # grey
            else:
                expected = matplotlib.colormaps["viridis"]((value - 1) / 4)[:3]
                assert color == pytest.approx(expected, abs=0.01)


def test_the_fitted_line_lies_on_an_exact_power_law():
    figure = reporting.plot_spectrum(made_up_run(["add"], rich=True))
    ranks, fitted = lines(figure.axes[0])[-1]
    assert ranks == [12, 100]
    assert fitted == pytest.approx([(1 + STEPS[-1]) * rank**-ALPHA for rank in ranks])
    assert "α = 1.5 at step 2,000" in texts(figure)


def test_the_llc_has_its_band_stages_and_chains():
    figure = reporting.plot_llc(made_up_run(["add"], rich=True))
    estimates, traces = figure.axes
    assert tuple(estimates.collections[0].get_paths()[0].get_extents().intervaly) == (8, 40)
    assert [200, 200] in [x for x, _ in lines(estimates)]
    assert {"stage 1", "stage 2"} <= set(texts(figure))
    assert len(traces.lines) == 3


def test_gaps_break_a_line_and_doubts_are_marked():
    key = "alpha_req/val"
    notes = {10: {key: "poor fit"}, 20: {key: "failed"}}
    points = {0: 1.0, 10: 2.0, 20: None, 30: 4.0, 40: 5.0}
    history = History(Measurement(s, {key: v}, notes.get(s, {})) for s, v in points.items())
    line, doubts = reporting.plot_metric(history, "alpha_req").axes[0].lines
    np.testing.assert_equal(line.get_ydata(), [1, 2, np.nan, 4, 5])
    assert list(doubts.get_xdata()) == [10]


def test_thinning_keeps_a_spike_and_a_gap():
    values = np.ones(50_000)
    values[[31_234, 40_001, 45_000]] = 99, -7, np.nan
    thin = Series(np.arange(50_000.0), values, np.zeros(50_000, bool)).thinned()
    assert len(thin) < 1000
    assert {0, 31_234, 40_001, 45_000, 49_999} <= set(thin.steps)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "layers"), [(1, 2), (100, 80)])
def test_no_labels_overlap_or_leave_the_figure(groups, layers):
    names = [f"task_{number}" for number in range(groups)]
    deep = [f"model.encoder.layers.{number}.feed_forward" for number in range(layers)]
    history = made_up_run(names, ())
    overview = reporting.plot_overview(history)
    assert set(names) <= set(texts(overview))
    by_layer = reporting.plot_layers(made_up_run(["val"], deep))
    assert f"…{layers - 1}…" in texts(by_layer)
    for figure in (overview, by_layer, reporting.plot_metric(history, "rankme")):
        figure.pixels()
        boxes = np.array([t.get_window_extent().extents for t in figure.texts if t.get_text()])
        assert (boxes >= 0).all()
        assert (boxes[:, 2:] <= figure.bbox.size).all()
        starts, ends = boxes[:, :2] + 1, boxes[:, 2:] - 1
        overlaps = ((starts[:, None] < ends) & (ends[:, None] > starts)).all(-1)
        assert overlaps.sum() == len(boxes)  # each with itself


@pytest.mark.filterwarnings("error")
def test_names_stay_text_in_both_formats():
    history = made_up_run([*AWKWARD, "bell\x07\udc80"], AWKWARD[1:4])
    overview = reporting.plot_overview(history)
    assert {*AWKWARD, r"bell\x07\udc80"} <= set(texts(overview))
    by_layer = reporting.plot_layers(history, "en/fr")
    assert set(AWKWARD[1:4]) <= set(texts(by_layer))
    for figure in (overview, by_layer):
        figure.savefig(io.BytesIO())  # the unclosed fraction would raise as mathematics
        assert "加法" in [text.get_text() for text in figure.findobj(Text)]


def test_a_character_that_no_font_has_is_spelled_out():
    text = Text(text="α\U0010fffd")
    with lettering.in_installed_fonts(text):
        assert text.get_text() == r"α\U0010fffd"
    assert text.get_text() == "α\U0010fffd"


def test_the_users_matplotlib_settings_neither_matter_nor_change():
    history = made_up_run(["add"])
    plain = reporting.plot_timeline(history).pixels()
    theirs = {"figure.facecolor": "k", "axes.facecolor": "k", "text.color": "w", "axes.grid": True}
    with matplotlib.rc_context(theirs | {"figure.autolayout": True, "font.size": 30}):
        before = dict.copy(matplotlib.rcParams)
        figure = reporting.plot_timeline(history)
        np.testing.assert_array_equal(figure.pixels(), plain)
        figure.svg()
        assert dict.copy(matplotlib.rcParams) == before


@pytest.mark.slow
def test_one_call_gives_every_figure_to_a_notebook(tmp_path):
    history = made_up_run(["<b>"], rich=True)
    history.add(Measurement(2000, {"weight_norm": 3.0, "pass@k/<b>": 0.5}))
    history.add(Curve(2000, "by_position/<b>", {"position": [1, 2], "loss": [2.0, None]}))
    gallery = reporting.figures(saved(history, tmp_path))
    kinds = ["timeline", "rankme_layers", "probe_layers", "pga_layers", "eigenspectrum"]
    kinds += ["hessian_density", "llc", "stages", "curvature", "by_position"]
    others = {"overview", "metrics/weight_norm", "metrics/pass@k"}
    assert {f"{kind}/<b>" for kind in kinds} | others <= set(gallery)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        page = gallery._repr_html_()
    assert page.count("<img") >= 13
    assert "<b>" not in page
    assert Image.open(io.BytesIO(gallery["llc/<b>"]._repr_png_())).format == "PNG"


def test_keys_are_split_whatever_slashes_their_names_hold():
    places = {
        "rankme/en/fr": ("rankme", "en/fr"),
        "rankme/en": ("rankme", "en"),
        "rankme/llc": ("rankme", "llc"),
        "a/b/rankme/en/fr": ("a/b/rankme", "en/fr"),
        "rankme_layers/en/fr/x/y": ("rankme_layers", "en/fr"),
        "rankme_layers/en/x/y": ("rankme_layers", "en"),
        "isotropy/en/fr/blocks.0": ("isotropy", "en/fr"),
        "mine/bleu/en/fr": ("mine/bleu", "en/fr"),
        "previous_token_heads/en/blocks.0/3": ("previous_token_heads", "en"),
        "val_acc": ("val_acc", ""),
    }
    catalog = Catalog(History([Measurement(0, dict.fromkeys(places, 1.0))]))
    assert catalog.places == places
    assert list(catalog.layers["rankme_layers"]["en/fr"]) == ["x/y"]
    assert list(catalog.layers["previous_token_heads"]["en"]) == ["blocks.0/3"]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda run: reporting.plot_timeline(run, "sub"), "'sub'. It has add and mul"),
        (lambda run: reporting.plot_layers(run, metric="pga_layers"), "It has rankme_layers"),
        (lambda run: reporting.plot_metric(run, "rank"), "It has rankme, heldout_accuracy"),
        (reporting.plot_hessian, "Add HessianSpectrum"),
        (reporting.plot_llc, "Add LLC"),
        (lambda _: reporting.plot_overview(History()), "two steps or more"),
    ],
)
def test_asking_for_what_was_not_measured_says_what_there_is(draw, message):
    with pytest.raises(ValueError, match=message):
        draw(made_up_run())
