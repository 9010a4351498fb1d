import base64
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from reporting.made_up_runs import AWKWARD, LEARNED, RANK, STEPS, made_up_run, saved

from geomcallbacks.cli import main
from geomcallbacks.engine.measuring import OUT_OF_MEMORY
from geomcallbacks.functional.power_law import POOR_FIT
from geomcallbacks.history import Curve, History, Info, Measurement
from geomcallbacks.reporting import write_report
from geomcallbacks.reporting.contents import group_sections

pytestmark = pytest.mark.filterwarnings("error:Can't draw", "error::RuntimeWarning")

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.images, self.rows, self.words = set(), [], {}, [], []
        self._open = None
        self.feed(source.read_text(encoding="utf-8") if isinstance(source, Path) else source)
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        found, self._open = dict(attributes), tag
        self.tags.add(tag)
        self.links += [found[name] for name in ("src", "href") if name in found]
        if tag == "img":
            self.images[found["alt"]] = base64.b64decode(found["src"].partition(",")[2]).decode()
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if data.strip() and self._open not in ("style", "script"):
            self.words.append(data.strip())
            if self._open in ("td", "th"):
                self.rows[-1].append(data)

    def handle_endtag(self, tag):
        self._open = None


def report(runs, **options):
    return Page(Path(write_report(runs, "report.html", **options)))


@pytest.mark.slow
def test_it_begins_with_what_happened_and_lists_the_doubts():
    history = made_up_run(layers=())
    for step, fit in ((1500, 0.85), (2000, 0.61)):
        values = {"alpha_req/add": 1.0, "alpha_req/mul": None}
        notes = {
            "alpha_req/add": POOR_FIT(r2=fit),
            "alpha_req/mul": OUT_OF_MEMORY(error="out of memory"),
        }
        history.add(Measurement(step, values, notes))
    history.add(Measurement(0, {"forecast_low/add": None}, {"forecast_low/add": "abstains"}))
    page = report(history)
    for sentence in (
        "1 of 2 tasks acquired by step 2,000",
        "The records end at step 2,000 of 4,000",
        "collapsed in 2 of 2 groups (step 20) and recovered in 2 (step 400)",
        "add at step 1,000. The recovery came 600 steps before the acquisition.",
        "mul is 72% likely to be acquired by step 4,000, near step 3,000 (2,400 to 3,800).",
        "Of 48 numbers, 2 are in doubt and 2 are missing.",
    ):
        assert sentence in page.text
    remedy = "Read the eigenspectrum, and not α."
    when = ["alpha_req", "steps 1,500 to 2,000", "2"]
    assert ["in doubt", "poor power-law fit (R² = 0.61…0.85)", remedy, "add", *when] in page.rows
    assert ["missing", "out of memory", "Lower HeldOut's batch_size.", "mul", *when] in page.rows
    assert "abstains" not in page.text
    assert ["add", "acquired", "3", "100", "20", "400", "1,000", "600", "–", "–"] in page.rows


def test_a_task_that_was_lost_again_is_not_passed_off_as_learned():
    history = made_up_run(["add"], ())
    history.add(Measurement(2500, {"heldout_accuracy/add": 0.1}))
    assert "Lost again since: add." in report(history).text


@pytest.fixture(scope="module")
def awkward_report(tmp_path_factory):
    history = made_up_run(AWKWARD, AWKWARD[:2])
    key = f"rankme/{AWKWARD[0]}"
    history.add(Measurement(2100, {key: None}, {key: "<img src=x onerror=alert(1)>"}))
    return Path(write_report({"</title><i>": history}, tmp_path_factory.mktemp("awkward")))


@pytest.mark.slow
def test_it_is_self_contained_and_names_stay_text(awkward_report):
    page = Page(awkward_report)
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert awkward_report.read_text().count("</script>") == 3  # the data, Plotly and the explorer
    assert set(AWKWARD) <= {row[0] for row in page.rows}
    assert "<img src=x onerror=alert(1)>" in page.text
    assert not any("<script" in image for image in page.images.values())


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH")
def test_chromium_shows_it_with_no_network(awkward_report, tmp_path):
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
    options += ["--no-first-run", "--no-proxy-server", f"--user-data-dir={tmp_path / 'profile'}"]
    outputs = ["--window-size=1280,2400", f"--screenshot={tmp_path / 'shot.png'}", "--dump-dom"]
    outputs += ["--virtual-time-budget=5000"]  # the figures load after the page
    command = [CHROMIUM, *offline, *options, *outputs, awkward_report.as_uri()]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=300)
    page = Page(shown.stdout.decode())
    assert set(AWKWARD) <= {row[0] for row in page.rows}
    pixels = np.array(Image.open(tmp_path / "shot.png").convert("RGB")).astype(int)
    # Far more of each than the glossary's swatches have: the images were decoded and drawn.
    collapsed, acquired, darkest_cell = (230, 159, 0), (0, 158, 115), (68, 1, 84)
    for color in (collapsed, acquired, darkest_cell):
        assert (np.abs(pixels - color).max(-1) < 4).sum() > 1000


def test_a_run_without_a_detector_is_replayed():
    rows = zip(STEPS, RANK, LEARNED, strict=True)
    history = History(Measurement(s, {"rankme/a": r, "heldout_accuracy/a": x}) for s, r, x in rows)
    assert "reached the target of 0.5 at step 1,000" in report(history).text


def test_one_finished_model_gets_its_values_and_layer_profiles():
    values = {"rankme/val": 12.5, "pga_layers/val/h.0": -4.0, "pga_layers/val/h.1": 7.0}
    page = report(History([Measurement(0, values, {"rankme/val": "capped"})]))
    assert ["val", "12.5 †"] in page.rows
    assert list(page.images) == ["PGA z-score by layer: val"]
    assert "collapse" not in page.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        [],
        [None, None],
        [0.0, 0.0],
        [1e-38, 3e38],
        [float("nan"), float("inf"), -3.0],
    ],
)
def test_a_run_that_went_wrong_still_has_a_report(values):
    history = History()
    for step, value in enumerate(values):
        keys = ["rankme/val", "heldout_accuracy/val", "rankme_layers/val/0", "llc/val"]
        notes = dict.fromkeys(keys, "failed") if value is None else {}
        history.add(Measurement(step, dict.fromkeys(keys, value), notes))
        history.add(Curve(step, "hessian_density/val", {"eigenvalue": [0], "density": [None]}))
    page = report(history)
    assert ("Nothing has been measured yet" in page.text) == (not values)
    assert bool(page.images) == bool(values)
    has_gaps = any(value is None or not np.isfinite(value) for value in values)
    assert ("are missing" in page.text) == has_gaps


def test_a_figure_that_fails_leaves_its_reason_and_the_rest():
    history = History([Measurement(0, {"rankme/val": 3.0})])
    history.add(Curve(0, "eigenspectrum/val", {"rank": [1, 2], "eigenvalue": [1.0]}))
    with pytest.warns(UserWarning, match="Can't draw 'Eigenspectrum: val'"):
        page = report(history)
    assert "can't be drawn (ValueError" in page.text
    assert ["val", "3"] in page.rows


@pytest.mark.slow
def test_the_figures_are_bounded_and_the_rest_can_be_chosen(monkeypatch):
    monkeypatch.setattr(group_sections, "_MOST_TIMELINES", 1)
    history = made_up_run(["a", "b", "c"], ())
    assert report(history).text.count("Not drawn: Timeline.") == 2
    chosen = report(history, groups=["c"])
    assert [name for name in chosen.images if name.startswith("Timeline")] == ["Timeline: c"]
    with pytest.raises(ValueError, match=r"no group 'd'\. It has a, b and c"):
        report(history, groups=["d"])


@pytest.mark.slow
def test_the_command_reads_a_crashed_run_without_torch(tmp_path):
    history = made_up_run(["add"], ())
    history.add(Info(2000, "stopped", {"on": "precursor"}))
    with (saved(history, tmp_path / "run") / "geometry.jsonl").open("a") as file:
        file.write('{"type":"measurement","step":21')
    program = (
        "import sys; from geomcallbacks.cli import main; status = main(['report', 'run']);"
        "assert not {'torch', 'lightning', 'matplotlib.pyplot'} & set(sys.modules); exit(status)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "cut short" in done.stderr
    assert "It was stopped at step 2,000, on precursor." in Page(tmp_path / "run/report.html").text


def test_several_runs_are_compared(tmp_path):
    saved(made_up_run(["a", "b", "c"], ()), tmp_path / "sweep/small/version_0")
    saved(made_up_run(["c", "b", "a", "d"], ()), tmp_path / "sweep/large/version_0")
    assert main(["report", "sweep", "--groups", "d"]) == 0
    page = Page(tmp_path / "comparison.html")
    names = ["large/version_0", "small/version_0"]
    assert [*names, "-1.00 (3 groups)", "–", "–", "–"] in page.rows  # the floors are reversed
    assert ["group", *names] in page.rows
    assert ["a", "4", "3"] in page.rows
    assert ["d", "–", "n/a"] in page.rows
    assert "RankMe: d" in page.images


def test_finished_models_are_compared_by_depth():
    def model(depth):
        values = {f"rankme_layers/val/{layer}": 5.0 + layer for layer in range(depth)}
        return History([Measurement(0, values | {"rankme/val": 4.0 + depth})])

    analysis = History()  # as analyze numbers them
    for place, (name, depth) in enumerate({"org/small": 2, "org/large": 6}.items()):
        analysis.add(Measurement(place, model(depth).entries[0].values))
        analysis.add(Info(place, "model", {"name": name}))
    assert report(analysis).rows == report({"small": model(2), "large": model(6)}).rows
    page = report(analysis)
    assert ["large", "val", "10"] in page.rows
    assert "relative depth" in page.images["RankMe by depth: val"]
    assert ">large<" in page.images["The colour of each run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no file or folder nowhere"),
        (["empty"], "There is no geometry.jsonl under empty"),
        (["notes.txt"], "has no rows: neither a table"),
        (["run", "--out", "run/geometry.jsonl"], "is the name of a history"),
        (["run", "--out", "notes.txt"], "notes.txt exists, and is no report"),
        (["run", "--out", "notes.txt/report.html"], "Choose a place with --out"),
    ],
)
def test_the_command_explains_bad_input(arguments, message, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("step,rankme\n")
    saved(History(), tmp_path / "run")
    assert main(["report", "run"]) == main(["report", "run"]) == 0
    assert main(["report", *arguments]) == 2
    assert (tmp_path / "notes.txt").read_text() == "step,rankme\n"
    assert message in capsys.readouterr().err


def test_a_history_of_layers_alone_needs_no_choice_of_columns(tmp_path):
    rows = [Measurement(s, {f"rankme_layers/val/{n}": 9.0 for n in "ab"}) for s in (0, 5)]
    assert main(["report", str(saved(History(rows), tmp_path / "run"))]) == 0


def test_options_judge_a_history_anew(tmp_path):
    saved(made_up_run(["add"], ()), tmp_path / "run")
    assert main(["report", "run", "--target", "0.2"]) == 0
    assert "reached the target of 0.2 at step 700" in Page(tmp_path / "run/report.html").text
