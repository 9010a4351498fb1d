"""Programs written against a release still run, and what it stored still opens."""

import json
import shutil
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from kit import fit, needs
from releases import programs

from geomcallbacks import History, replay
from geomcallbacks.cli import main
from geomcallbacks.reporting import write_report

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")


@pytest.fixture(autouse=True, params=["12e6777"])
def stored(request):
    """The release's files, moved to another folder than they were written in."""
    shutil.copytree(Path(__file__).parent / request.param, ".", dirs_exist_ok=True)


def assert_same_values(history, expected, until):
    """A forecast may have improved, and a sampler's path depends on the last bit."""
    keys = [key for key in expected.keys() if not key.startswith(("forecast", "llc"))]  # noqa: SIM118
    assert len(keys) > 10
    for key in keys:
        found, wanted = (
            {step: value for step, value in zip(*each.series(key), strict=True) if step <= until}
            for each in (history, expected)
        )
        assert found == pytest.approx(wanted, rel=2e-3, abs=2e-3), key


def test_every_public_name_takes_its_arguments():
    now = programs.surface()
    for name, arguments in json.loads(Path("surface.json").read_text()).items():
        assert arguments.items() <= now[name].items(), name
        by_place = [argument for argument, kind in arguments.items() if kind != "KEYWORD_ONLY"]
        assert list(now[name])[: len(by_place)] == by_place, name


@pytest.mark.slow
def test_a_program_records_what_it_did_then():
    programs.train("again", 4)
    again, then = History.load("again"), History.load("fit")
    assert set(then.keys()) - set(again.keys()) <= {k for k in then.keys() if "forecast" in k}  # noqa: SIM118
    assert_same_values(again, then, until=4)


@pytest.mark.slow
def test_a_history_opens_whole():
    history = History.load("fit")
    assert len(history.entries) == len(Path("fit/geometry.jsonl").read_text().splitlines()) - 1
    again, stored = ([astuple(e)[:4] for e in x.events] for x in (replay(history), history))
    assert again == stored != []  # but for the wording
    page = Path(write_report(history, "fit")).read_text("utf-8")
    assert "<img" in page and "can't be drawn" not in page


@pytest.mark.slow
def test_a_checkpoint_resumes():
    then = History.load("fit")
    programs.train("resumed", 8, "fit/step4.ckpt")
    resumed = History.load("resumed")
    assert resumed.entries[: len(then.entries)] == then.entries
    assert resumed.series("rankme/a")[0] == [0, 2, 4, 6, 8]
    assert resumed.series("llc/b")[0] == [0, 4, 8]


@pytest.mark.slow
def test_callbacks_that_were_pickled_as_hyperparameters_still_measure():
    model = programs.Configured.load_from_checkpoint("fit/step4.ckpt", weights_only=False)
    model.load_state_dict(programs.Classifier().state_dict())
    model.hparams.measures[0].dirpath = "unpickled"
    fit([], model, max_steps=4)
    assert_same_values(History.load("unpickled"), History.load("fit"), until=4)


@pytest.mark.slow
def test_a_recipe_resumes_in_its_folder():
    then = History.load("recipe")
    assert main([*programs.RECIPE, "--trainer.max_steps=8", "--resume"]) == 0
    resumed = History.load("recipe")
    assert resumed.entries[: len(then.entries)] == then.entries
    assert resumed.series("rankme/task1-degree2")[0] == [0, 2, 4, 6, 8]
    assert torch.load("recipe/checkpoints/last.ckpt")["global_step"] == 8


@pytest.mark.slow
@needs(lightning="2.6")  # which wrote the config, with all of its Trainer's arguments
def test_a_recipes_saved_config_trains_again():
    assert main(["train", "recipe/config.yaml", "--out", "again"]) == 0
    assert_same_values(History.load("again"), History.load("recipe"), until=4)


@pytest.mark.slow
def test_an_analysis_goes_on_in_its_folder():
    then = History.load("analysis")
    history = programs.analyze([0, 10, 20])
    assert history.entries[: len(then.entries)] == then.entries
    assert History.load("analysis").series("rankme/a")[0] == [0, 10, 20]
    shutil.rmtree("analysis")
    assert_same_values(programs.analyze([0, 10]), then, until=10)
