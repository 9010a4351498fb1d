"""The docs' command lines and YAML work as written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from kit import ConfigurableClassifier, loaders
from lightning.pytorch.cli import LightningCLI
from manual import fenced
from reporting.made_up_runs import made_up_run, saved

from geomcallbacks import History
from geomcallbacks.cli import main
from geomcallbacks.detection.adapting import _Fitter
from geomcallbacks.detection.forecast.model import bundled_forecaster

pytestmark = pytest.mark.slow


def unrolled(line):
    if not (loop := re.fullmatch(r"for (\w+) in (.*?); do (.*); done", line)):
        return [line]
    name, values, body = loop.groups()
    return [body.replace(f"${name}", value) for value in values.split()]


def documented(*commands):
    """A test for each line that calls one of these, with the words after ``geomcallbacks``."""
    lines = "".join(fenced("sh")).replace("\\\n", "").splitlines()
    calls = (call for line in lines for each in unrolled(line) for call in each.split("&&"))
    found = {
        shlex.join(words[1:]): words[1:]
        for words in (shlex.split(call, comments=True) for call in calls)
        if words and Path(words[0]).name == "geomcallbacks" and words[1] in commands
    }
    assert {words[0] for words in found.values()} == set(commands)
    return pytest.mark.parametrize("arguments", found.values(), ids=found)


def write_log(path, midpoint, counter="step", accuracy="val_acc", loss="val_loss", scale=1):
    steps = np.arange(20) * 10
    learned = 1 / (1 + np.exp((midpoint - steps) / 12))
    columns = {counter: steps, accuracy: scale * learned, loss: 2.1 - 2 * learned}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns | {"rankme/val": 5 + 10 * learned}).to_csv(path, index=False)


@pytest.fixture
def logs_that_the_docs_name():
    timm = {"counter": "epoch", "accuracy": "eval_top1", "loss": "eval_loss", "scale": 100}
    write_log("metrics.csv", 100)
    write_log("output/summary.csv", 100, **timm)
    for midpoint in (100, 180):
        write_log(f"sweep/{midpoint}/summary.csv", midpoint, **timm)
    for version in range(8):
        write_log(f"lightning_logs/version_{version}/metrics.csv", 80 + 20 * version)
    for name in ("quick", "nano", "micro", "algorithmic-quick"):
        saved(made_up_run(("ADD1", "MUL2")), Path("runs", name))


@documented("list", "replay", "report", "backtest")
@pytest.mark.usefixtures("logs_that_the_docs_name")
def test_commands_that_read_logs_run(arguments, capsys, monkeypatch):
    # The cross-validation of --fit takes half a minute, and test_backtest.py runs it.
    monkeypatch.setattr(_Fitter, "best", lambda *_: bundled_forecaster())
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    if arguments[0] == "report":
        assert "acquired" in Path(printed.rpartition("Wrote ")[2].strip()).read_text("utf-8")
    else:
        expected = {"list": "algorithmic/quick", "replay": "acquired", "backtest": "Runs: 8."}
        assert expected[arguments[0]] in printed


@documented("train")
def test_train_commands_parse(arguments, capsys):
    """They would train for minutes. The recipes' own tests run them briefly."""
    with pytest.raises(SystemExit) as ended:
        main([*arguments, "--print_config"])
    assert ended.value.code == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["class_path"].startswith("geomrecipes")


@documented("analyze")
def test_analyze_commands_parse(arguments, monkeypatch):
    """They name models that would have to be downloaded or trained."""
    parsed = []
    monkeypatch.setattr("geomcallbacks.cli.analyze.run", parsed.append)
    assert main(arguments) == 0
    assert [options.overrides for options in parsed] == [[]]


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.filterwarnings("ignore:Budget.* pays for about")
def test_the_yaml_configures_a_run_that_measures():
    [block] = fenced("yaml")
    Path("given.yaml").write_text(block, "utf-8")
    arguments = ["--config=given.yaml", "--seed_everything=false", "--trainer.max_epochs=1"]
    quiet = {"accelerator": "cpu", "logger": False}
    cli = LightningCLI(ConfigurableClassifier, args=arguments, run=False, trainer_defaults=quiet)
    cli.trainer.fit(cli.model, *loaders())
    history = History.load(".")
    assert history.last("rankme/val")[1] > 1
    assert history.info("detector")[-1].data["names"]["behavior"] == "val_acc"
