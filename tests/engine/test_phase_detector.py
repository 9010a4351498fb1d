"""PhaseDetector in a real Trainer, on metrics that follow a script."""

import json
from pathlib import Path

import pytest
import torch
from detection.curves import hard_task, hopeless_task
from kit import Classifier, fit
from lightning.pytorch.callbacks import ModelCheckpoint
from servers import webhook_server

from geomcallbacks import (
    History,
    MeasurementWarning,
    PhaseDetector,
    RankMe,
    geometry_suite,
    replay,
)
from geomcallbacks.engine.detecting.messages import message_for

pytestmark = pytest.mark.slow

GROUPS = {"fast": "acc_fast", "<!slow>": "acc_slow"}


class Scripted(Classifier):
    def __init__(self, slowness=1):
        super().__init__()
        self.slowness = slowness

    def training_step(self, batch, index):
        step = (self.global_step + 1) / self.slowness
        self.log_dict({"acc_fast": float(step >= 3), "acc_slow": float(step >= 9)})
        return super().training_step(batch, index)


def scripted(**options):
    return PhaseDetector(signal=None, behavior=GROUPS, horizon=None, **options)


@pytest.fixture
def webhook():
    with webhook_server("secret-token") as server:
        yield server


def test_live_events_and_forecasts_equal_replayed_ones():
    suite = geometry_suite(every=2)
    fit(suite, Classifier(lr=0.002), max_steps=60)
    detector, again = suite[-1], replay(History.load("."))
    assert "acquired" in [event.kind for event in detector.events]
    assert (again.events, again.forecasts) == (detector.events, detector.forecasts)
    made = [(f.step, f.probability) for f in detector.forecasts if f.probability is not None]
    assert (
        made
        and list(zip(*detector.history.series("forecast_probability/val"), strict=True)) == made
    )


@pytest.mark.parametrize(("task", "alarm"), [(hard_task, "precursor"), (hopeless_task, "stalled")])
def test_stopping_on_a_forecast(task, alarm):
    series = task()

    class Reciting(Classifier):
        def training_step(self, batch, index):
            self.log_dict(
                {role: float(series[role][self.global_step + 1]) for role in ("signal", "behavior")}
            )
            return super().training_step(batch, index)

    detector = PhaseDetector(signal="signal", behavior="behavior", threshold=0.5, stop_on=alarm)
    trainer = fit([detector], Reciting(), max_steps=80)
    expected = replay(
        range(1, 81), series["signal"][1:], series["behavior"][1:], threshold=0.5, horizon=80
    )
    assert trainer.global_step == next(e.detected_at for e in expected.events if e.kind == alarm)


def test_a_detector_beside_the_suite_replaces_its_own():
    suite, own = geometry_suite(every=1), PhaseDetector(behavior="val_acc", patience=1)
    fit([*suite, own])
    assert [event.step for event in suite[-1].events if event.kind == "acquired"] == [2]
    assert own.history.series("val_acc/val")[0] == list(range(9))
    assert own.history.series("val_acc")[0] == [6]
    assert suite[-1].events == own.events


def test_a_per_epoch_metric_counts_once_per_epoch(capsys):
    detector = PhaseDetector(behavior="val_acc")
    fit([RankMe(every=1), detector], max_epochs=4)
    assert detector.history.series("val_acc")[0] == [6, 12, 18, 24]
    [acquired] = [event for event in detector.events if event.kind == "acquired"]
    assert (acquired.step, acquired.detected_at) == (6, 18)
    assert "chance: 0;" in capsys.readouterr().out


def test_a_metric_that_never_comes_warns_once_with_those_there_are():
    with pytest.warns(MeasurementWarning, match="'val_accuracy'.*val_acc") as caught:
        fit([RankMe(), PhaseDetector(behavior="val_accuracy")], max_epochs=3)
    assert sum(warning.category is MeasurementWarning for warning in caught) == 1


@pytest.mark.parametrize(
    ("groups", "options", "step"),
    [
        ("all", {}, 11),
        ("any", {}, 5),
        (["fast"], {}, 5),
        ("any", {"min_steps": 8}, 8),
        ("any", {"min_epochs": 2}, 12),
    ],
)
def test_stopping(groups, options, step):
    trainer = fit(
        [scripted(stop_on="acquired", stop_groups=groups)], Scripted(), max_steps=30, **options
    )
    assert trainer.global_step == step
    saved = f"checkpoints/stopped-step={step}.ckpt"
    assert torch.load(saved, weights_only=True)["global_step"] == step
    again = scripted(stop_on="acquired", stop_groups=groups)
    assert fit([again], Scripted(), max_steps=20, ckpt_path=saved).global_step == 20


def test_checkpoints_and_a_raising_function_on_events():
    seen = []

    def on_event(event):
        seen.append((event.group, event.step))
        raise RuntimeError("mistake")

    with pytest.warns(MeasurementWarning, match="on_event failed"):
        fit([scripted(checkpoint_on="acquired", on_event=on_event)], Scripted(), max_steps=14)
    assert seen == [("fast", 3), ("<!slow>", 9)]
    saved = {path.name for path in Path("checkpoints").iterdir()}
    assert saved == {"acquired-step=5.ckpt", "acquired-step=11.ckpt"}


def test_alerts_are_not_sent_again_after_any_resume(webhook):
    def run(steps, ckpt_path=None):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
        detector = scripted(webhook=webhook.url)
        options = {"logger": True, "enable_checkpointing": True, "max_steps": steps}
        fit([detector, saver], Scripted(), ckpt_path=ckpt_path, **options)
        return detector

    run(7)
    run(12, "saved/step=4.ckpt")
    assert len(run(12, "saved/step=2.ckpt").events) == 2
    fast, slow = webhook.received
    assert "fast: acquired at step 3" in fast["text"] and "&lt;!slow&gt;" in slow["text"]
    assert slow["events"][0]["group"] == "<!slow>"


def test_an_alert_is_on_record_in_an_object_store_as_it_is_sent(webhook, tmp_path):
    folder, stored = f"memory://{tmp_path.name}", []

    def look(event):
        stored.append(len(History.load(folder).info("alert")))

    fit([scripted(webhook=webhook.url, dirpath=folder, on_event=look)], Scripted(), max_steps=12)
    assert stored[1] >= 1  # long before the next regular upload


def test_a_slow_webhook_does_not_stall_training(webhook):
    class Releasing(Scripted):
        def on_train_batch_start(self, *_):
            if self.global_step == 13:
                assert not webhook.received  # training got here with both alerts unanswered
                webhook.may_answer.set()

    webhook.may_answer.clear()
    fit([scripted(webhook=webhook.url)], Releasing(), max_steps=14)
    assert len(webhook.received) == 2


def test_discord_gets_content_that_mentions_nobody():
    with webhook_server("api/webhooks/123/secret") as discord:
        fit([scripted(webhook=discord.url)], Scripted(), max_steps=12)
    last = discord.received[-1]
    assert last.keys() == {"content", "allowed_mentions"}
    assert last["allowed_mentions"] == {"parse": []}
    assert "<!slow>: acquired at step 9" in last["content"]
    long = message_for(discord.url, "```@everyone" + "😀" * 3000, [])["content"]
    assert long.count("```") == 2 and len(long.encode("utf-16-le")) <= 2 * 2000


@pytest.mark.parametrize(
    "path", ["workflows/abc/triggers/manual/paths/invoke?sig=x", "webhookb2/x"]
)
def test_teams_gets_an_adaptive_card_without_markup(path):
    with webhook_server(path) as teams:
        teams.status = 202
        fit([scripted(webhook=teams.url)], Scripted(), max_steps=12)
    assert teams.received[-1]["type"] == "message"
    [attachment] = teams.received[-1]["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    [run] = attachment["content"]["body"][-1]["inlines"]
    assert run["type"] == "TextRun" and run["text"].startswith("<!slow>: acquired at step 9")
    assert len(json.dumps(message_for(teams.url, "加\n" * 30_000, []))) < 28_000


def test_an_alert_that_the_server_puts_off_is_sent_again(webhook, recwarn):
    webhook.refusals = [429, 503]
    fit([scripted(webhook=webhook.url)], Scripted(), max_steps=7)
    assert len(webhook.received) == 3
    assert not [each for each in recwarn if each.category is MeasurementWarning]


@pytest.mark.parametrize(
    ("status", "advice"),
    [(404, "Check its URL"), (301, "final URL"), (429, "limits the rate"), (500, "its server's")],
)
def test_a_webhook_that_takes_no_alert_warns_without_its_url(webhook, capsys, status, advice):
    webhook.status = status
    with pytest.warns(MeasurementWarning, match=f"status {status}.*{advice}") as caught:
        fit([scripted(webhook=webhook.url)], Scripted(), max_steps=12)
    said = "".join([*capsys.readouterr(), *(str(warning.message) for warning in caught)])
    assert "secret-token" not in said


def test_a_reference_run_is_a_roadmap_at_this_runs_pace():
    fit([scripted(dirpath="small")], Scripted(), max_steps=12)
    detector = scripted(reference="small")
    assert detector.roadmap == {"fast": 3, "<!slow>": 9}
    fit([detector], Scripted(slowness=2), max_steps=10)
    assert detector.roadmap == {"<!slow>": 18}
    assert detector.history.series("roadmap_step/<!slow>")[1] == [9] * 7 + [18] * 3
