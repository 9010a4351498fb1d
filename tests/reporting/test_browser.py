"""The report as Chromium shows it: its links, and what it says."""

import csv
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from reporting.made_up_runs import AWKWARD, LEARNED, RANK, STEPS, made_up_run

from geomcallbacks.history import Event, History, Measurement
from geomcallbacks.reporting import write_report

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)

pytestmark = [
    pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH"),
    pytest.mark.filterwarnings("error:Can't draw"),
    pytest.mark.xdist_group("browser"),
]


@pytest.fixture(scope="module")
def browser():
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=offline)


@pytest.fixture
def show(browser):
    page = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True)
    faults = []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda asked: asked.url.startswith("http") and faults.append(asked.url))

    def opened(runs):
        page.goto(Path(write_report(runs, "report.html")).resolve().as_uri())
        page.evaluate("[...document.images].forEach(image => image.loading = 'eager')")
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        lost = "[...document.links].filter(a => !document.getElementById(a.hash.slice(1))).length"
        assert page.evaluate(lost) == 0
        return page

    yield opened
    page.close()
    assert not faults


def stalled(history, group, step):
    history.add(Event("stalled", group, step, step, "at most 1% likely"))
    return history


def curves(steps=STEPS, **by_metric):
    rows = zip(steps, *by_metric.values(), strict=False)
    keys = [f"{metric}/val" for metric in by_metric]
    return History(Measurement(step, dict(zip(keys, row, strict=True))) for step, *row in rows)


@pytest.mark.slow
def test_a_task_links_to_all_of_its_figures_and_numbers_and_back(show):
    page = show(made_up_run(AWKWARD, rich=False))
    name = AWKWARD[3]
    page.locator("#overview").get_by_role("link", name=name).click()
    section = page.locator("section:target")
    expect(section.get_by_role("heading")).to_contain_text(name)
    expect(section.get_by_role("heading")).to_be_in_viewport()
    expect(section.locator("figcaption")).to_have_text(["Timeline", "RankMe by layer"])
    section.get_by_text("Latest values by layer").click()
    expect(section.get_by_role("row", name="blocks.1")).to_contain_text("16.5")
    section.get_by_role("link", name="back to the overview").click()
    expect(page.locator("tr:target")).to_contain_text(name)
    expect(page.locator("tr:target")).to_be_in_viewport()
    assert all(page.evaluate("name => find(name, true, false, true)", each) for each in AWKWARD)


@pytest.mark.slow
def test_it_owns_up_to_a_stall_that_was_wrong(show):
    page = show(stalled(made_up_run(["add", "mul", "sort"], ()), "add", 200))
    expect(page.locator("header")).to_contain_text(
        "Of 3 alarms: 2 right and 1 wrong. "
        "Wrong: add was called stalled at step 200, but was acquired at step 1,000."
    )
    page.get_by_role("link", name="See them all").click()
    expect(page.locator("#alarms").get_by_role("row", name="add stalled 200")).to_contain_text(
        "wrong"
    )
    expect(page.locator("#group-1")).to_contain_text("stalled (wrong)")


@pytest.mark.slow
def test_a_live_run_withdraws_a_stall_and_awaits_confirmation(show):
    history = stalled(made_up_run(["add", "mul"], ()), "mul", 200)
    page = show(history)
    expect(page.locator("#row-2")).to_contain_text("recovering, stall withdrawn")
    expect(page.locator("header")).to_contain_text("but that was withdrawn at step 400")
    expect(page.locator("header")).to_contain_text("the run is still going")
    history.add(Measurement(2200, {"heldout_accuracy/mul": 0.6}))
    page = show(history)
    expect(page.locator("#row-2")).to_contain_text("awaits confirmation")
    expect(page.locator("#group-2")).to_contain_text("at step 2,200, which awaits confirmation")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("history", "headline"),
    [
        (curves(heldout_accuracy=LEARNED), "accuracy reached the target of 0.5 at step 1,000"),
        (curves(heldout_accuracy=LEARNED[:8]), "is 0.3 at step 700, short of the target of 0.5"),
        (curves(rankme=RANK[:6]), "The representation has collapsed: RankMe is 4 at step 200"),
        (curves(rankme=[20] * 6), "The representation shows no collapse: RankMe is 20"),
    ],
)
def test_it_leads_with_the_target_or_the_health(history, headline, show):
    expect(show(history).locator("h1")).to_contain_text(headline)


def test_a_comparison_says_who_won_at_equal_length(show):
    short, long = curves(heldout_accuracy=[0.1, 0.2, 0.4]), curves(heldout_accuracy=LEARNED)
    page = show({"long": long, "short": short})
    expect(page.locator("h1")).to_have_text(
        "“short” did best: held-out accuracy 0.4 against 0 for “long”, at step 20"
    )
    expect(page.locator("header")).to_contain_text(
        "Going on, “long” ends best, with 1 at step 2,000"
    )


@pytest.mark.slow
def test_a_sweep_without_labels_is_ranked_and_a_crashed_run_is_not(show):
    runs = {f"lr {n}": curves(rankme=[n + 10] * 11, lidar=[n] * 11) for n in (2, 3, 1)}
    page = show(runs | {"crashed": curves(rankme=[50, 50], lidar=[9, 9])})
    expect(page.locator("#ranking td:first-child")).to_have_text(
        ["lr 3", "lr 2", "lr 1", "crashed"]
    )
    expect(page.locator("#ranking th")).to_contain_text(["RankMe at step 2,000", "LiDAR"])
    expect(page.locator("header")).to_contain_text("Not ranked, for lack of a score")


def drawn(page):
    """The lines on the explorer's chart, by name."""
    page.locator("#explorer .scatterlayer .trace").first.wait_for(state="attached")
    traces = page.evaluate("document.querySelector('[data-part=chart]').data")
    return [(each["name"], each["y"]) for each in traces if each["mode"] != "text"]


@pytest.mark.slow
def test_the_explorer_reads_a_value_overlays_tasks_and_zooms(show):
    history = made_up_run(layers=["blocks.0"])
    values = {"llc/add": 12.3456789, "llc_stderr/add": 0.25}
    history.add(Measurement(2100, values, {"llc/add": "the chains didn't mix"}))
    page = show(history)
    explorer, shifted = page.locator("#explorer"), [rank + 0.5 for rank in RANK]
    assert drawn(page) == [("add", RANK), ("add", LEARNED)]
    explorer.get_by_label("held-out accuracy", exact=True).uncheck()
    explorer.get_by_label("mul", exact=True).check()
    assert drawn(page) == [("add", RANK), ("mul", shifted)]

    point = explorer.locator(".scatterlayer .trace").first.locator(".point").nth(STEPS.index(1000))
    point.hover(force=True)
    expect(explorer.locator(".hovertext")).to_contain_text("step 1,000: 16acquired at step 1,000")
    point.click(force=True)
    rows = explorer.locator("tbody tr")
    expect(rows).to_have_text(["RankMeadd100016", "RankMemul100016.5"])

    explorer.locator(".nsewdrag").scroll_into_view_if_needed()
    area = explorer.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 2, middle := area["y"] + area["height"] / 2)
    page.mouse.down()
    page.mouse.move(area["x"] + 0.2 * area["width"], middle, steps=3)
    page.mouse.up()
    last_shown = "document.querySelector('[data-part=chart]').layout.xaxis.range[1]"
    assert 250 < page.evaluate(last_shown) < 400
    explorer.get_by_label("RankMe by layer").check()
    assert ("mul · blocks.0", shifted) in drawn(page)
    assert 250 < page.evaluate(last_shown) < 400

    explorer.get_by_label("LLC", exact=True).check()
    explorer.get_by_label("Values at step").fill("2100")
    cells = rows.filter(has_text="LLC").locator("td")
    expect(cells).to_have_text(
        ["LLC", "add", "2100", "12.3456789", "0.25", "the chains didn't mix"]
    )


@pytest.mark.slow
def test_the_explorer_overlays_runs_whose_names_stay_text_also_in_its_csv(show):
    names = ['=HYPERLINK("x"), 加', "</script><b>%{x}</b> &amp;"]
    page = show({names[0]: curves(rankme=RANK), names[1]: curves(rankme=[-1.5, None, 2.0])})
    assert [values for _, values in drawn(page)] == [RANK, [-1.5, 2]]
    expect(page.locator("#explorer .legendtext")).to_have_text([f"{n} · val" for n in names])
    with page.expect_download() as saving:
        page.get_by_role("button", name="Save as CSV").click()
    with saving.value.path().open(encoding="utf-8-sig", newline="") as file:
        rows = [(x["run"], int(x["step"]), float(x["value"])) for x in csv.DictReader(file)]
    assert rows == [
        *((f"'{names[0]}", *point) for point in zip(STEPS, RANK, strict=True)),
        (names[1], 0, -1.5),
        (names[1], 20, 2),
    ]


def test_without_scripts_the_first_screen_still_reads(browser):
    page = browser.new_page(java_script_enabled=False, offline=True)
    page.goto(Path(write_report(curves(heldout_accuracy=LEARNED), "a.html")).resolve().as_uri())
    expect(page.locator("h1")).to_contain_text("reached the target of 0.5")
    expect(page.locator("#row-1")).to_be_in_viewport()
    expect(page.locator("#explorer")).to_be_hidden()
    page.close()


def test_a_comparison_says_why_a_run_failed_and_links_to_it(show):
    broken = curves(heldout_accuracy=LEARNED[:8], rankme=[20] * 8)
    for step in (800, 900, 1000):
        broken.add(
            Measurement(step, {"heldout_accuracy/val": 0, "rankme/val": 1, "nan_share/val": 1})
        )
    page = show({"good": curves(heldout_accuracy=LEARNED), "broken": broken})
    told = page.locator("header dd", has_text="More on this run").first
    expect(told).to_contain_text("Degenerate at step 800")
    told.get_by_role("link").click()
    expect(page.locator("section:target h2")).to_contain_text("broken")
