"""Every Python block in the docs runs, and every link and command in them leads somewhere."""

import re
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
from integrations import loops
from kit import Classifier, loaders

from geomcallbacks import History, MeasurementWarning
from geomcallbacks.cli.configs import bundled_configs
from geomcallbacks.measures import SharedPass
from geomcallbacks.monitor import Host, Monitor

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def brief_trainer(**options):
    quiet = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(**quiet | options | {"max_steps": 6})


def run_blocks(page, monkeypatch):
    """Every Monitor that a block opens must measure, record and write."""
    monitors, bind = [], Monitor.open

    def remembered(monitor):
        if type(monitor.host) is not Host:  # that of a sweep, which records nothing
            monitors.append(monitor)
        bind(monitor)

    monkeypatch.setattr(Monitor, "open", remembered)
    train_loader, val_loader = loaders()
    model, quiet = Classifier(), {"disable_tqdm": True, "use_cpu": True, "report_to": []}
    names = {
        "model": model,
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
        for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            exec(compile(block, page.name, "exec"), names)
            assert monitors or not re.search(r"\.fit\(|\.train\(|Monitor\(|analyze\(", block)
            while monitors:
                history = monitors.pop().history
                assert any(map(history.last, history.keys())), block
                assert history.path is None or History.load(history.path).entries == history.entries


@each_page
def test_python_blocks_run(page, monkeypatch):
    run_blocks(page, monkeypatch)


@pytest.mark.parametrize(
    ("owner", "method"), [(Monitor, "measure"), (Monitor, "start"), (SharedPass, "run")]
)
def test_they_fail_when_recording_is_broken(owner, method, monkeypatch):
    monkeypatch.setattr(owner, method, lambda *_, **__: None)
    with pytest.raises((AssertionError, MeasurementWarning)):
        run_blocks(PAGES[0], monkeypatch)


@each_page
def test_links_and_configs_exist(page):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    assert set(re.findall(r"geomcallbacks train (\w+/[\w-]+)\s", text)) <= bundled_configs().keys()


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
