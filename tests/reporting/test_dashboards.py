import html
import io
import json
import random
import re
import sys
from types import SimpleNamespace

import lightning.pytorch as pl
import numpy as np
import pytest
import pytorch_lightning
import torch
from kit import Classifier, Classifying, blobs, fit, loaders
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from PIL import Image
from reporting import logger_files
from reporting.logger_files import last_layout, last_text, tensorboard_events
from reporting.made_up_runs import AWKWARD, made_up_run
from tensorboard.plugin_util import markdown_to_safe_html

from geomcallbacks import HeldOut, MeasurementWarning, RankMe, geometry_suite
from geomcallbacks.console import Console
from geomcallbacks.detection.phases import describe_phases, events_by_group
from geomcallbacks.history import Event
from geomcallbacks.integrations.lightning.loggers import adapt
from geomcallbacks.reporting import gallery
from geomcallbacks.reporting.dashboards.refreshing import Dashboards
from geomcallbacks.reporting.dashboards.tensorboard import TensorBoard
from geomcallbacks.reporting.plots.sheet import Sheet
from geomcallbacks.reporting.view import RunView

GROUPS = ["../en/fr", "加法 (1+1)"]
STEPS = 14


@pytest.fixture(autouse=True)
def nothing_fails_quietly(recwarn):
    yield
    assert [str(w.message) for w in recwarn if w.category is MeasurementWarning] == []


def suite():
    held_out = HeldOut(groups={name: blobs(70, seed) for seed, name in enumerate(GROUPS, 1)})
    return geometry_suite(held_out, every=2)


def random_state():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def seeded_fit(*arguments, **options):
    random.seed(0)
    np.random.seed(0)
    return fit(*arguments, max_steps=STEPS, **options)


class OwnLayout(Classifier):
    def on_fit_start(self):
        self.logger.experiment.add_custom_scalars({"Mine": {"loss": ["Multiline", ["train"]]}})


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """One fit with both loggers. W&B's run is the user's own, so Lightning sets no axis."""
    import wandb

    folder = tmp_path_factory.mktemp("logged")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(folder))
        run = wandb.init(dir=folder, mode="offline")
        loggers = [TensorBoardLogger(folder, prefix="p"), WandbLogger(experiment=run)]
        callbacks = suite()
        try:
            trainer = seeded_fit(callbacks, OwnLayout(), logger=loggers)
            state = random_state()
        finally:
            run.finish()
            wandb.teardown()
    return trainer, callbacks[0].history, folder, state


@pytest.mark.slow
def test_dashboards_leave_training_and_its_random_numbers_alone(logged):
    trainer, _, _, state = logged
    plain = seeded_fit(suite())
    assert random_state() == state
    torch.testing.assert_close(plain.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert plain.callback_metrics.keys() == trainer.callback_metrics.keys()


def test_tensorboard_has_scalars_figures_and_text(logged):
    trainer, history, *_ = logged
    events = tensorboard_events(trainer.loggers[0])
    key = f"rankme/{GROUPS[0]}"
    assert [e.value for e in events.Scalars(f"p-{key}")] == pytest.approx(history.series(key)[1])
    kinds = ("_timeline", "figures/rankme_layers", "figures/probe_layers", "figures/eigenspectrum")
    for tag in ("_overview/now", "_overview/phases", *(f"{kind}/{GROUPS[0]}" for kind in kinds)):
        image = events.Images(f"p-{tag}")[-1]
        assert image.step == events.Scalars("p-train_loss_step")[-1].step
        assert np.array(Image.open(io.BytesIO(image.encoded_image_string))).std() > 10
    assert "2 of 2 tasks acquired" in last_text(events, "p-_overview/summary")
    table = last_text(events, "p-_timeline/events")
    assert history.events
    by_task = dict(part.split("\n", 1) for part in table.split("#### ")[1:])
    assert all(f"{e.kind} at step {e.step}." in by_task[e.group] for e in history.events)


@pytest.mark.slow
def test_the_layout_joins_related_curves_and_keeps_the_users(logged):
    events = tensorboard_events(logged[0].loggers[0])
    layout = last_layout(events)

    def curves(patterns):
        return {tag for tag in events.Tags()["scalars"] if re.search("|".join(patterns), tag)}

    assert layout["Mine"] == {"loss": ["train"]}
    assert curves(layout["All groups"]["RankMe"]) == {f"p-rankme/{group}" for group in GROUPS}
    layers = {f"p-{k}" for k in logged[1].keys() if k.startswith(f"rankme_layers/{GROUPS[1]}/")}  # noqa: SIM118
    assert curves(layout["By layer: RankMe"][GROUPS[1]]) == layers != set()


def test_wandb_has_scalars_summaries_tables_figures_and_alerts(logged):
    _, history, folder, _ = logged
    files, records = logger_files.wandb_records(folder)
    rows = [logger_files.as_dict(r.history.item) for r in records if r.HasField("history")]
    key, axis = f"rankme/{GROUPS[0]}", "trainer/global_step"
    steps, values = history.series(key)
    expected = [(max(0, step - 1), value) for step, value in zip(steps, values, strict=True)]
    assert [(row[axis], row[key]) for row in rows if key in row] == expected
    axes = {r.metric.glob_name: r.metric.step_metric for r in records if r.HasField("metric")}
    assert axes["rankme/*"] == axes["rankme_layers/*"] == axes["geometry/*"] == axis

    summary = logger_files.as_dict(item for r in records for item in r.summary.update)
    acquired = {event.group: event.step for event in history.events if event.kind == "acquired"}
    assert {group: summary[f"geometry/acquired_step/{group}"] for group in GROUPS} == acquired
    assert summary["geometry/acquired"] == 2

    media = {key: value for row in rows for key, value in row.items() if "geometry/" in key}
    table = json.loads((files / media["geometry/events"]["path"]).read_text())
    assert table["columns"][:3] == ["step", "group", "kind"]
    found = sorted(tuple(row[:3]) for row in table["data"])
    assert found == sorted((event.step, event.group, event.kind) for event in history.events)
    assert media["geometry/timeline"]["captions"][0] == GROUPS[0]
    assert np.array(Image.open(files / media["geometry/timeline"]["filenames"][0])).std() > 10

    alerts = "\n".join(r.alert.text for r in records if r.HasField("alert"))
    assert all(f"{group}: acquired at step {step}" in alerts for group, step in acquired.items())


def test_names_stay_text_in_tensorboards_markdown(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    board, history = TensorBoard(adapt(logger)), made_up_run(AWKWARD, ())
    board.show_events(history, step=0)
    board.show_tables(RunView(history), step=0)
    logger.finalize("success")
    rendered = markdown_to_safe_html(last_text(tensorboard_events(logger), "_timeline/events"))
    assert set(re.findall(r"<(\w+)", rendered)) == {"h4", "ul", "li", "strong"}
    assert set(AWKWARD) == set(map(html.unescape, re.findall("<h4>(.*?)</h4>", rendered)))
    summary = markdown_to_safe_html(last_text(tensorboard_events(logger), "_overview/summary"))
    assert set(re.findall(r"<(\w+)", summary)) == {"h3", "p", "strong", "pre", "code"}
    assert all(f"\n{name}  " in html.unescape(summary) for name in AWKWARD)


def test_the_other_lightning_package_gets_figures_too(tmp_path):
    class Model(Classifying, pytorch_lightning.LightningModule):
        pass

    logger = pytorch_lightning.loggers.TensorBoardLogger(tmp_path)
    fit([RankMe(every=4)], Model(), package=pytorch_lightning, logger=logger)
    assert "_timeline/val" in tensorboard_events(logger).Tags()["images"]


def test_a_figure_that_fails_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(Sheet, "pixels", lambda _: 1 / 0)
    logger = TensorBoardLogger(tmp_path)
    with pytest.warns(MeasurementWarning, match="Drawing .* failed .*ZeroDivisionError"):
        trainer = fit([RankMe(every=4)], logger=logger)
    assert trainer.global_step == 8
    assert "shows no collapse" in last_text(tensorboard_events(logger), "_overview/summary")


def test_without_those_loggers_nothing_is_imported_for_them(tmp_path, monkeypatch):
    boards = "geomcallbacks.reporting.dashboards"
    for name in ("wandb", f"{boards}.refreshing", f"{boards}.wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    fit([RankMe(every=4)], logger=CSVLogger(tmp_path))
    with pytest.warns(MeasurementWarning, match="get no figures"):  # as that would have
        fit([RankMe(every=4)], logger=TensorBoardLogger(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("hours", [0.1, 24])
def test_figures_take_a_few_percent_of_a_run_and_come_while_it_lasts(hours, tmp_path, monkeypatch):
    """On a clock that only training and drawing move, with 0.1 s for each figure."""
    now, drawn = [0.0], []

    def draw(*_, **__):
        drawn.append(now[0])
        now[0] += 0.1
        return SimpleNamespace(pixels=lambda: np.zeros((2, 2, 3), np.uint8))

    for name in ("plot_tiles", "overview_card", "timeline_card", "plot_layers"):
        monkeypatch.setattr(gallery, name, draw)
    history = made_up_run([f"task_{number}" for number in range(30)])
    logger = TensorBoardLogger(tmp_path)
    dashboards = Dashboards([TensorBoard(adapt(logger))], history, Console(True), lambda: now[0])
    for step in range(500):
        now[0] += hours * 3600 / 500
        dashboards.update(step)
    live = len(drawn)
    dashboards.finish(500)
    assert 0 < 0.1 * live <= 0.03 * now[0]
    assert 0.1 * live < 0.1 * len(drawn) <= min(0.05 * now[0], 240)
    logger.finalize("success")
    events = tensorboard_events(logger)
    for number in range(30):
        steps = [image.step for image in events.Images(f"_timeline/task_{number}")]
        assert min(steps) < max(steps) == 500


class Formatting(TQDMProgressBar):
    def get_metrics(self, trainer, module):
        return {k: f"{round(v, 2):.2f}" for k, v in super().get_metrics(trainer, module).items()}


@pytest.mark.slow
@pytest.mark.parametrize("bar", [TQDMProgressBar, Formatting, RichProgressBar])
def test_the_progress_bar_shows_the_phase(bar, capsys):
    if bar is RichProgressBar:
        pytest.importorskip("rich")
    trainer = fit([*suite(), bar()], enable_progress_bar=True, max_steps=STEPS)
    # Rich wraps the text at the terminal's width.
    assert re.search(r"phase(=|:\s+)2/2\s+acquired", capsys.readouterr().out)
    assert "phase" not in trainer.callback_metrics


@pytest.mark.slow
def test_a_phase_that_the_user_logs_is_left_alone():
    class OwnPhase(Classifier):
        def on_train_batch_start(self, *_):
            self.log("phase", 2.0, prog_bar=True)

    class Watcher(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            seen.add(trainer.progress_bar_metrics["phase"])

    seen = set()
    fit([*suite(), Watcher()], OwnPhase(), loaders(), enable_progress_bar=True)
    assert seen == {2.0}


def test_many_phases_are_summed_up():
    kinds = {"a": ["acquired", "compression"], "b": ["collapse"], "c": ["collapse"], "d": []}
    events = [Event(k, g, n, n, "") for g in kinds for n, k in enumerate(kinds[g], 1)]
    assert describe_phases(events_by_group(kinds, events)) == "1/4 acquired 2/4 collapsed"
    assert describe_phases(events_by_group("a", events)) == "compressing"
