import gc
import logging
import os

import pytest
import torch

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", OMP_NUM_THREADS="1"
)
os.environ["WANDB_BASE_URL"] = "http://127.0.0.1:9"  # in case a release asks its server offline
torch.set_num_threads(1)


def pytest_collection_finish():
    """Searching the imported libraries for cycles would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def outside_the_checkout(tmp_path_factory):
    """A fixture that several tests share runs before ``in_temporary_folder``."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("shared"))
        yield


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    """Default loggers and checkpoints write to the working directory."""
    monkeypatch.chdir(tmp_path)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(package).setLevel(logging.WARNING)
