"""Folders on a server, and buckets that are mounted."""

import errno
from pathlib import Path

import pytest
from kit import fit
from servers import ftp_server

from geomcallbacks import History, RankMe
from geomcallbacks.reporting import write_report

pytestmark = pytest.mark.filterwarnings("error::geomcallbacks.MeasurementWarning")


@pytest.fixture
def ftp(tmp_path):
    with ftp_server(tmp_path / "served", "word") as url:
        yield url


def train_resume_and_report(folder):
    fit([RankMe(every=2, dirpath=folder)], max_steps=4).save_checkpoint("4.ckpt")
    fit([RankMe(every=2, dirpath=folder)], ckpt_path="4.ckpt")
    assert History.load(folder).series("rankme/val")[0] == [0, 2, 4, 6, 8]
    return write_report(folder, f"{folder}/report.html")


def test_a_url_keeps_its_host(ftp):
    assert train_resume_and_report(f"{ftp}/runs/a") == f"{ftp}/runs/a/report.html"
    assert History.load(ftp).path == f"{ftp}/runs/a/geometry.jsonl"


def test_a_mounted_bucket_that_cannot_seek_or_rename(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    real = Path.open
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(
        Path,
        "open",
        lambda p, mode="r", *a, **k: (refuse if "+" in mode else real)(p, mode, *a, **k),
    )
    train_resume_and_report("bucket")
    assert sorted(path.name for path in Path("bucket").iterdir()) == [
        "geometry.jsonl",
        "report.html",
    ]
