"""The docs' Python blocks and the tutorial run, and they cover the public names."""

import importlib
import inspect
import re
import warnings

import lightning.pytorch as pl
import nbformat
import pytest
import torch
import transformers
from integrations import loops
from kit import Classifier, loaders
from manual import CONFIGS, DOCS, PAGES, ROOT, fenced
from nbclient import NotebookClient

import geomcallbacks
from geomcallbacks import History, MeasurementWarning
from geomcallbacks.cli import main
from geomcallbacks.engine.adapter import ANALYSIS
from geomcallbacks.engine.engine import Engine
from geomcallbacks.measures import SharedPass

TUTORIAL = DOCS / "tutorial.ipynb"
PUBLIC = ["", ".detection", ".functional", ".history", ".measures", ".reporting"]
PUBLIC += [".integrations.optuna", ".integrations.transformers"]


def label(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page):
    if page == TUTORIAL:
        return [cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "code"]
    return fenced("python", [page])


def brief_trainer(**options):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(**quiet | options | {"max_steps": 6})


WATCHED = re.compile(r"step_loss|learning_rate|(gradient|update|distance)_layers")


def run_blocks(page, monkeypatch):
    """Every engine that a block opens must measure, record and write."""
    monitors, bind = [], Engine.open

    def remembered(engine, now):
        if engine.run.loop is not ANALYSIS:  # that of a sweep, which records nothing
            monitors.append(engine)
        bind(engine, now)

    monkeypatch.setattr(Engine, "open", remembered)
    train_loader, val_loader = loaders()
    model, quiet = Classifier(), {"disable_tqdm": True, "use_cpu": True, "report_to": []}
    names = {
        "model": model,
        "Classifier": Classifier,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "train_loader": train_loader,
        "val_loader": val_loader,
        "train_set": train_loader.dataset,
        "val_set": val_loader.dataset,
        "Trainer": brief_trainer,
        "hf_model": loops.Net(),
        "training_args": transformers.TrainingArguments("output", max_steps=6, **quiet),
        "train_dataset": loops.TRAIN,
        "eval_dataset": loops.VAL,
    }
    with warnings.catch_warnings():
        warnings.simplefilter("error", MeasurementWarning)
        for block in blocks_of(page):
            exec(compile(block, page.name, "exec"), names)
            assert monitors or not re.search(
                r"(?m)^(?! ).*(\b(fit|train|Monitor|analyze)\()", block
            )
            while monitors:
                history = monitors.pop().history
                measured = [key for key in history.keys() if not WATCHED.match(key)]  # noqa: SIM118
                assert any(map(history.last, measured)) or "TrainingHealth()" in block, block
                assert history.path is None or History.load(history.path).entries == history.entries


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=label)
def test_python_blocks_run(page, monkeypatch):
    run_blocks(page, monkeypatch)


@pytest.mark.parametrize(
    ("owner", "method"), [(Engine, "_measure"), (Engine, "start"), (SharedPass, "run")]
)
def test_they_fail_when_recording_is_broken(owner, method, monkeypatch):
    monkeypatch.setattr(owner, method, lambda *_, **__: None)
    with pytest.raises((AssertionError, MeasurementWarning)):
        run_blocks(PAGES[0], monkeypatch)


def test_they_fail_when_a_measurement_does(monkeypatch):
    monkeypatch.setattr(SharedPass, "_forward", lambda *_: 1 / 0)
    with pytest.raises(MeasurementWarning, match="ZeroDivisionError"):
        run_blocks(PAGES[0], monkeypatch)


TUTORIAL_BEFORE = """
import warnings, geomcallbacks
warnings.simplefilter("error", geomcallbacks.MeasurementWarning)
"""
TUTORIAL_AFTER = """
assert history.last("heldout_accuracy/val")[1] > 0.9
assert history.first("probe_accuracy/val")[1] > 0.8
assert "acquired" in [event.kind for event in history.events]
assert "stalled" in [event.kind for event in detector.events] and slow.global_step < 600
assert "degenerate" in [event.kind for event in watchdog.events] and dead.global_step < 100
assert "acquired" in open(report).read()
"""


@pytest.mark.slow
def test_the_tutorial_runs_and_shows_what_it_says():
    notebook, cell = nbformat.read(TUTORIAL, 4), nbformat.v4.new_code_cell
    notebook.cells = [cell(TUTORIAL_BEFORE), *notebook.cells, cell(TUTORIAL_AFTER)]
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for each in notebook.cells for output in each.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 2
    assert main(["report", "runs"]) == 0


def test_the_tutorial_fails_when_a_measurement_does(monkeypatch):
    monkeypatch.setattr(SharedPass, "_forward", lambda *_: 1 / 0)
    monkeypatch.setattr("logging.disable", lambda _: None)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # restored after seed_everything sets it
    with warnings.catch_warnings(), pytest.raises(MeasurementWarning, match="ZeroDivisionError"):
        exec("\n".join([TUTORIAL_BEFORE, *blocks_of(TUTORIAL)]), {})


@pytest.mark.parametrize("page", PAGES, ids=label)
def test_links_and_configs_exist(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    assert set(re.findall(r"geomcallbacks train (\w+/[\w-]+)\s", text)) <= CONFIGS


def test_the_readme_leads_to_every_page():
    listings = [PAGES[0], *DOCS.glob("*/index.md")]
    linked = {
        (page.parent / target).resolve()
        for page in listings
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))
    }
    copies = {DOCS / "changelog.md", DOCS / "contributing.md"}
    assert {*PAGES[1:], TUTORIAL} - linked == copies


def test_every_callback_has_a_reference_section_with_its_arguments():
    pages = [page.read_text("utf-8") for page in DOCS.glob("callbacks/*.md")]
    common = {*inspect.signature(geomcallbacks.BaseMeasure).parameters, "parameters"}
    for name in geomcallbacks.__all__:
        if inspect.isclass(kind := getattr(geomcallbacks, name)) and issubclass(kind, pl.Callback):
            section = re.compile(rf"(?ms)^(#+) {name}\n.*?(?=^\1 |\Z)")
            [page] = [found[0] for found in map(section.search, pages) if found]
            own = inspect.signature(kind).parameters.keys() - common
            assert [each for each in own if not re.search(rf"[`(]{each}[`=]", page)] == [], name


COMMAND_PAGES = {
    "analyze": "guide/analyze.md",
    "backtest": "how-to/reach-a-target.md",
    "replay": "guide/replay.md",
    "report": "guide/dashboards.md",
    "train": "recipes/index.md",
}


@pytest.mark.parametrize("command", COMMAND_PAGES)
def test_every_option_is_on_its_commands_page(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    page = (DOCS / COMMAND_PAGES[command]).read_text("utf-8")
    if "replay.md#options)" in page:
        page += (DOCS / COMMAND_PAGES["replay"]).read_text("utf-8")
    options = re.findall(r"\[(--[\w-]+)", capsys.readouterr().out)
    assert options and [option for option in options if option not in page] == []


def test_the_api_page_names_everything_that_the_package_exports():
    words = set(re.findall(r"\w+", (DOCS / "reference/api.md").read_text("utf-8")))
    assert set(geomcallbacks.__all__) - words == set()


@pytest.mark.parametrize("module", PUBLIC)
def test_every_public_name_has_a_docstring_that_opens_with_a_sentence(module):
    module = importlib.import_module(f"geomcallbacks{module}")
    for name in module.__all__:
        if callable(public := getattr(module, name)):
            assert inspect.cleandoc(public.__doc__).splitlines()[0].endswith("."), name
