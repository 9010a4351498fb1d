"""A secret in any setting reaches no file, message or request."""

import copy
import multiprocessing
import os
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import wandb
import yaml
from kit import Classifier, ConfigurableClassifier, blobs, fit, small_mlp
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from servers import ftp_server, webhook_server

import geomcallbacks as g
from geomcallbacks.cli import main
from geomcallbacks.engine.handover import Handover

pytestmark = pytest.mark.slow

SECRET = "s3cr3t"


class Configured(Classifier):
    def __init__(self, rank, detector):
        super().__init__()
        self.save_hyperparameters()

    def configure_callbacks(self):
        return [self.hparams.rank, g.TaskAccuracy(every=1), self.hparams.detector]


@pytest.fixture
def ftp(tmp_path):
    with ftp_server(tmp_path / "served", SECRET) as url:
        yield url


def test_every_setting_every_file_every_message_and_every_request(ftp, capfd, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())  # noqa: PTH109
    monkeypatch.setattr(sys, "argv", ["train"])
    said = []
    with webhook_server(SECRET) as server, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        fit(g.geometry_suite(every=1, dirpath=f"{ftp}/small"))
        rank = g.RankMe(every=1, dirpath=f"{ftp}/")
        hook = server.url
        detector = g.PhaseDetector(webhook=hook, reference=f"{ftp}/small", dirpath=f"{ftp}/")
        loggers = [TensorBoardLogger("board"), CSVLogger("table"), WandbLogger(save_dir=".")]
        model = Configured(rank, detector)
        fit([], model, logger=loggers, enable_checkpointing=True).save_checkpoint("8.ckpt")
        wandb.finish()
        history = model.hparams.rank.history
        Handover().leave(history)

        # The password of the new folder opens the old one.
        fit(
            [again := g.RankMe(every=1, dirpath=f"{ftp}/on")],
            ckpt_path="8.ckpt",
            weights_only=False,
        )
        assert again.history.series("rankme/val") == history.series("rankme/val")
        g.analyze([small_mlp()], [g.RankMe(g.HeldOut(blobs()))], out=f"{ftp}/analysis")
        assert main(["report", f"{ftp}/small", f"{ftp}/on", "--out", "both.html"]) == 0
        assert main(["report", f"{ftp}/small"]) == main(["replay", f"{ftp}/on", "--json"]) == 0
        assert main(["report", f"{ftp}/missing"]) == 2
        with pytest.raises(g.SetupError) as several:
            fit([g.RankMe(dirpath=f"{ftp}/a"), g.LiDAR(augment=id, dirpath=f"{ftp}/b")])
        fit([g.RankMe(dirpath=ftp.replace("user", "stranger"))], max_steps=1)

        given = {"webhook": hook, "dirpath": f"{ftp}/cli", "reference": f"{ftp}/small"}
        callbacks = [{"class_path": "geomcallbacks.PhaseDetector", "init_args": given}]
        trainer = {
            "max_steps": 1,
            "callbacks": [*callbacks, {"class_path": "geomcallbacks.RankMe"}],
        }
        LightningCLI(ConfigurableClassifier, args={"fit": {"trainer": trainer}})
        said += [several.value, history, rank, detector, yaml.dump(detector), *warned]
        said += [pickle.dumps(g.PhaseDetector(reference=history))]

    assert server.received and server.paths == {f"/{SECRET}"}
    files = {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for name in ("hparams.yaml", ".wandb", "config.yaml", "report.html", "cli/geometry.jsonl"):
        assert any(path.endswith(name) for path in files), name
    texts = [*capfd.readouterr(), *said, *server.received]
    assert [path for path in files if SECRET.encode() in files[path]] == []
    assert [text for text in map(str, texts) if SECRET in text] == []


def test_a_copy_and_a_spawned_worker_keep_the_secrets():
    urls = [f"http://127.0.0.1:9/{SECRET}", f"ftp://me:{SECRET}@127.0.0.1:9/run"]
    detector = copy.deepcopy(g.PhaseDetector(webhook=urls[0], dirpath=urls[1]))
    ours, theirs = (context := multiprocessing.get_context("spawn")).Pipe()
    work = "pipe.send([d.webhook.get_secret_value(), d.dirpath.get_secret_value()])"
    worker = context.Process(target=eval, args=(work, {"d": detector, "pipe": theirs}))
    worker.start()
    assert ours.poll(120) and ours.recv() == urls
    worker.join()


def test_an_unpickled_detector_is_small_and_says_how_to_get_its_webhook_back(monkeypatch):
    with webhook_server(SECRET) as server:
        stored = pickle.dumps(g.PhaseDetector(webhook=server.url))
        assert len(stored) < 3000
        with pytest.warns(g.MeasurementWarning, match="GEOMCALLBACKS_WEBHOOK"):
            fit([*g.geometry_suite(every=1), pickle.loads(stored)])
        assert not server.received
        monkeypatch.setenv("GEOMCALLBACKS_WEBHOOK", server.url)
        fit([*g.geometry_suite(every=1), pickle.loads(stored)])
        count, detector = len(server.received), pickle.loads(stored)
        monkeypatch.delenv("GEOMCALLBACKS_WEBHOOK")
        detector.webhook = server.url
        fit([*g.geometry_suite(every=1), detector])
        assert len(server.received) == 2 * count > 0
