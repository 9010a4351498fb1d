"""What an epoch of each `alchemy/*-paper` config costs on one thread, from a few timed steps.

python benchmarks/alchemy_epoch_cost.py [--steps 3] [--accelerator cpu]
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback

from geomrecipes.alchemy.sweeping import Run


class StepTimer(Callback):
    """CPU time on a CPU, which other work on the machine doesn't inflate. Otherwise wall time."""

    def __init__(self):
        self.seconds, self.losses = [], []

    def on_train_batch_start(self, trainer, module, *_):
        self.clock = time.process_time if module.device.type == "cpu" else time.perf_counter
        self.began = self.clock()

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(float(outputs["loss"]))  # which waits for the device
        self.seconds.append(self.clock() - self.began)


def measure(task, steps, accelerator, folder):
    overrides = [f"--trainer.max_steps={steps + 1}", f"--trainer.accelerator={accelerator}"]
    overrides += ["--trainer.precision=32"] * (accelerator == "cpu")  # most emulate bf16, slowly
    timer = StepTimer()
    cli = Run(folder, f"{task}-paper", 0, overrides).build([timer])
    model = cli.model
    model.measures = list  # training alone
    cli.trainer.fit(model)
    step = statistics.median(timer.seconds[1:])  # the first one warms up
    per_epoch = math.ceil(len(model.seen) * len(model.task.asked) / model.batch_size)
    return (
        f"{task}: {sum(p.numel() for p in model.parameters()):,} parameters, {step:.2f} s a step, "
        f"{per_epoch} steps and {step * per_epoch / 3600:.2f} hours an epoch; "
        f"loss {timer.losses[0]:.2f} to {timer.losses[-1]:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--accelerator", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for task in ("withheld", "composition", "decomposition"):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(task, options.steps, options.accelerator, Path(folder)), flush=True)
