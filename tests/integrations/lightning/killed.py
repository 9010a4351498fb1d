"""Kills a run at 20 random moments, resumes it each time, and lets the last attempt finish."""

import multiprocessing
import random
import time
from pathlib import Path

from kit import Classifier, blobs, fit, loaders
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from geomcallbacks import History, geometry_suite

STEPS, KILLS = 150, 20
fork = multiprocessing.get_context("fork")  # so that the imports are paid for once


class Announce(Callback):
    """Says when to start the clock, and holds back an attempt that is about to be killed."""

    def __init__(self, reached, after):
        self.reached, self.after, self.batches = reached, after, 0

    def on_train_batch_start(self, *_):
        self.batches += 1
        if self.batches == self.after:
            self.reached.set()
        if self.batches == self.after + 3:
            time.sleep(60)


def checkpoints(root):
    return sorted(Path(root, "saved").glob("*.ckpt"), key=lambda path: int(path.stem[5:]))


def train(root, *extra):
    saver = ModelCheckpoint(f"{root}/saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(
        [*geometry_suite(every=1), saver, *extra],
        Classifier(lr=0.001),
        (DataLoader([blobs().tensors] * STEPS, None), loaders()[1]),
        ckpt_path=next(reversed(checkpoints(root)), None),
        default_root_dir=root,
        enable_checkpointing=True,
        max_steps=STEPS,
    )


if __name__ == "__main__":
    rng = random.Random(0)
    train("whole")
    for _ in range(KILLS):
        reached = fork.Event()
        attempt = fork.Process(target=train, args=("killed", Announce(reached, rng.randint(1, 4))))
        attempt.start()
        assert reached.wait(120)
        time.sleep(rng.uniform(0, 0.06))
        attempt.kill()
        attempt.join()
        saved = max((int(path.stem[5:]) for path in checkpoints("killed")), default=0)
        assert History.load("killed").series("rankme/val")[0][: saved + 1] == list(range(saved + 1))
    train("killed")
