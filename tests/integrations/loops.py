"""One model and one order of batches, trained by each kind of loop.

Run as a script, it trains them all on two gloo ranks, and each rank saves what it saw.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
from kit import blobs, make_trainer
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, SequentialSampler

from geomcallbacks import (
    LLC,
    GradientRank,
    HeldOut,
    HessianSpectrum,
    Monitor,
    PhaseDetector,
    geometry_suite,
)
from geomcallbacks.integrations.transformers import GeometryCallback

STEPS, BATCH, LR = 12, 16, 0.2


def examples(count, seed):
    return [{"x": x, "labels": y} for x, y in blobs(count, seed)]


TRAIN, VAL = examples(STEPS * BATCH, 0), examples(70, 1)


def measures(folder, held_out=None, **detector):
    held_out = held_out or HeldOut(VAL, batch_size=16, model="net", forward=run)
    rare = {"every": 6, "strict": True}
    return [
        *geometry_suite(held_out, every=2, dirpath=folder, strict=True),
        HessianSpectrum(held_out, k=1, density_probes=0, **rare),
        GradientRank(held_out, **rare),
        LLC(held_out, chains=2, draws=8, step_size=1e-4, **rare),
        PhaseDetector(patience=2, strict=True, **detector),
    ]


def run(net, batch):
    return net(batch["x"])


class Net(pl.LightningModule):
    """A plain module to all loops but Lightning's."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        hidden = [nn.Linear(8, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 12), nn.Tanh()]
        self.net = nn.Sequential(*hidden, nn.Linear(12, 3))

    def forward(self, x, labels):
        logits = self.net(x)
        return {"loss": cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch, _):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def batches(start=0):
    """This rank's half of each batch, if there are two."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return DataLoader(TRAIN[start * BATCH :][rank::size], BATCH // size)


def lightning_loop(model, callbacks, folder, resume=None, ranks=1):
    class Ordered(pl.LightningDataModule):
        def train_dataloader(self):
            return iter(list(batches(resume or 0)))  # no length, or a resume would cut it short

    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    trainer = make_trainer(
        [*callbacks, saver],
        max_steps=STEPS,
        enable_checkpointing=True,
        **options if ranks > 1 else {},
    )
    trainer.fit(model, Ordered(), ckpt_path=resume and f"{folder}/step={resume}.ckpt")
    return trainer.global_step


def _by_hand(model, optimizer, backward, callbacks, folder, resume):
    def learn(batch):
        optimizer.zero_grad()
        backward(loss := model(**batch)["loss"])
        optimizer.step()
        return loss

    if not callbacks:
        return len([learn(batch) for batch in batches()])
    saved = resume and torch.load(f"{folder}/{resume}.pt", weights_only=True)
    Path(folder).mkdir(exist_ok=True)
    with Monitor(model, callbacks, total_steps=STEPS) as monitor:
        if saved:
            monitor.load_state_dict(saved["monitor"])
            model.load_state_dict(saved["model"])
        for step, batch in enumerate(batches(resume or 0), start=(resume or 0) + 1):
            monitor.step({"loss": learn(batch)})
            if not dist.is_initialized() or dist.get_rank() == 0:
                state = {"monitor": monitor.state_dict(), "model": model.state_dict()}
                torch.save(state, f"{folder}/{step}.pt")
            if monitor.should_stop:
                break
    return step


def plain_loop(model, callbacks, folder, resume=None, ranks=1):
    optimizer = model.configure_optimizers()
    wrapped = DistributedDataParallel(model) if ranks > 1 else model
    return _by_hand(wrapped, optimizer, torch.Tensor.backward, callbacks, folder, resume)


def fabric_loop(model, callbacks, folder, resume=None, ranks=1):
    fabric = Fabric(accelerator="cpu", strategy="ddp" if ranks > 1 else "auto", devices=ranks)
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
    return _by_hand(wrapped, optimizer, fabric.backward, callbacks, folder, resume)


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return SequentialSampler(self.train_dataset)


def hugging_face_trainer(model, callbacks, folder, ranks=1, kind=InOrder, **options):
    given = {
        name: options.pop(name) for name in ("eval_dataset", "compute_metrics") if name in options
    }
    arguments = {
        "use_cpu": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH // ranks,
        "per_device_eval_batch_size": 16,
        "optim": "sgd",
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "save_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
        "ddp_backend": "gloo" if ranks > 1 else None,
    }
    return kind(
        model,
        transformers.TrainingArguments(folder, **arguments | options),
        train_dataset=TRAIN,
        callbacks=[GeometryCallback(callbacks)] if callbacks else [],
        **{"eval_dataset": VAL} | given,
    )


def hugging_face_loop(model, callbacks, folder, resume=None, ranks=1, **options):
    trainer = hugging_face_trainer(model, callbacks, folder, ranks, **options)
    trainer.train(resume and f"{folder}/checkpoint-{resume}")
    return trainer.state.global_step


LOOPS = {
    "lightning": lightning_loop,
    "plain": plain_loop,
    "fabric": fabric_loop,
    "hugging_face": hugging_face_loop,
}


def train(loop, folder, callbacks=None, dropout=0.0, **options):
    callbacks, model = measures(folder) if callbacks is None else callbacks, Net(dropout)
    steps = LOOPS[loop](model, callbacks, folder, **options)
    return SimpleNamespace(
        steps=steps,
        outcome=(model.state_dict(), torch.get_rng_state()),
        entries=callbacks[0].history.entries if callbacks else [],
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in LOOPS:
        scenarios = {
            "measured": train(name, name, ranks=2),
            "noisy": train(name, f"{name}-noisy", dropout=0.3, ranks=2),
            "bare": train(name, f"{name}-bare", [], dropout=0.3, ranks=2),
            "resumed": train(name, name, resume=5, ranks=2),
            "stopped": train(
                name, folder := f"{name}-stop", measures(folder, stop_on="acquired"), ranks=2
            ),
        }
        torch.save(scenarios, f"{name}-{os.environ['RANK']}.pt")
    own_data = geometry_suite(every=2, dirpath="eval_dataset", strict=True)
    train("hugging_face", "eval_dataset", own_data, ranks=2)
    dist.destroy_process_group()
