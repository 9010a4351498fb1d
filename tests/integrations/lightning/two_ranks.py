"""Scenarios for two gloo ranks. Each rank saves what it saw as ``<scenario>-<rank>.pt``."""

import signal
import sys

import optuna
import torch
from integrations.lightning import sharded_models
from kit import Classifier, blobs, make_trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import F1Score, Metric

from geomcallbacks import (
    LLC,
    Budget,
    GradientRank,
    HeldOut,
    HessianSpectrum,
    LayerwiseCollapse,
    LinearProbe,
    PhaseDetector,
    RankMe,
    SetupError,
    SubspacePGA,
    TaskAccuracy,
    interrupts,
)

SIGNALS = []


def deep_net():
    def block():
        return nn.Sequential(nn.Linear(24, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Dropout(0.1))

    return nn.Sequential(nn.Linear(8, 24), block(), block(), nn.Linear(24, 6))


class Sharded(Classifier):
    def configure_model(self):

        for part in (self.net[1], self.net[2], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def data():
    """The 71 held-out examples make five micro-batches, the last of them short."""
    return DataLoader(blobs(classes=6), 8, shuffle=True), DataLoader(blobs(71, 1, classes=6), 16)


def activation_measures(held_out=None):
    options = {"every": 2, "strict": True}
    return [
        RankMe(held_out, **options),
        LayerwiseCollapse(held_out, **options),
        TaskAccuracy(held_out, **options),
        TaskAccuracy(held_out, metric=F1Score("multiclass", num_classes=6), name="f1", **options),
        TaskAccuracy(held_out, metric=PlainAccuracy(), name="plain", **options),
        LinearProbe(held_out, **options),
        SubspacePGA(held_out, k=3, **options),
    ]


def gradient_measures():
    llc = LLC(every=100, chains=4, draws=30, step_size=1e-4, strict=True)
    options = {"every": 100, "strict": True}
    hessian = HessianSpectrum(k=1, halves=True, trace_probes=0, density_probes=0, **options)
    return [llc, hessian, GradientRank(**options)]


class Shard(IterableDataset):
    """Each rank reads its own stretch of the held-out examples, and one has fewer."""

    def __iter__(self):
        examples = list(blobs(71, 1, classes=6))
        return iter(examples[40:] if torch.distributed.get_rank() else examples[:41])


class PlainAccuracy(Metric):
    """As users write one: it says nothing of how its states may be merged."""

    def __init__(self):
        super().__init__()
        self.add_state("hits", [])

    def update(self, predictions, targets):
        self.hits.append(predictions.argmax(-1) == targets)

    def compute(self):
        return torch.cat(self.hits).float().mean()


def signalled_on_rank_one(module, batch):
    if module.global_rank == 1 and module.global_step == 2 and not SIGNALS:
        signal.raise_signal(signal.SIGUSR1)
    return module(batch[0])


def train(name, callbacks, model=None, strategy="ddp", steps=4, data=data, **options):
    torch.manual_seed(0)
    model = model or Classifier(deep_net)
    options |= {"strategy": strategy, "devices": 2, "default_root_dir": name, "max_steps": steps}
    trainer = make_trainer(callbacks, **options)
    try:
        trainer.fit(model, *data())
    except SetupError as error:
        seen = {"refused": str(error)}
    except optuna.TrialPruned:
        seen = {"pruned": trainer.global_step}
    else:
        state = model.state_dict()
        seen = {
            "weights": {
                k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()
            },
            "rng": torch.get_rng_state(),
            "step": trainer.global_step,
            "records": callbacks[0].history.to_frame().to_json() if callbacks else None,
        }
    torch.save(seen, f"{name}-{trainer.global_rank}.pt")


def failing_on_rank_one(module, batch):
    if module.global_rank == 1 and module.global_step == 2:
        raise MemoryError("only here")
    return module(batch[0])


def gathering(module, batch):
    return module.all_gather(module(batch[0]))[module.global_rank]


def prune(event):
    raise optuna.TrialPruned


def fsdp():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


def let_old_fsdp_run_on_a_cpu():
    """In torch 2.6, a CPU's streams lack two methods, and its copy counts as a write."""
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    torch.ops.fsdp.split_with_sizes_copy = lambda whole, sizes, dim, out: (
        torch.split_with_sizes_copy(whole, sizes, dim=dim, out=[part.data for part in out])
    )


def spawned():
    rank = RankMe(every=2)
    make_trainer([rank], strategy="ddp_spawn", devices=2).fit(Classifier(deep_net), *data())
    torch.save(rank.history.series("rankme/val")[0], "steps.pt")


def launched():
    train("plain", [])
    train("ddp", [*activation_measures(), *gradient_measures()])
    train("mixed", activation_measures(), precision="bf16-mixed")
    train("error", [RankMe(HeldOut(forward=failing_on_rank_one), every=2)])
    train("sharded", activation_measures(HeldOut(DataLoader(Shard(), 16))))
    interrupts.GRACE = 0
    signal.signal(signal.SIGUSR1, lambda *_: SIGNALS.append(None))
    train("signalled", [RankMe(HeldOut(forward=signalled_on_rank_one), every=2)])
    train("gathering", [RankMe(HeldOut(forward=gathering), every=2)])
    detector = PhaseDetector(behavior="val_acc", threshold=0.2, patience=2, stop_on="acquired")
    train("decisions", [RankMe(every=Budget(0.9)), detector], steps=200)
    train("pruned", [TaskAccuracy(every=1), PhaseDetector(signal=None, target=0, on_event=prune)])
    train("fsdp-plain", [], Sharded(deep_net), fsdp())
    train("fsdp", activation_measures(), Sharded(deep_net), fsdp())
    train("fsdp-mixed", activation_measures(), Sharded(deep_net), fsdp(), precision="bf16-mixed")
    train("fsdp-talks", [LLC(HeldOut(forward=gathering), strict=True)], Sharded(deep_net), fsdp())
    language()


def language():
    whole, text = sharded_models.WholeWeights(), sharded_models.text
    for name, make in (
        ("plain", list),
        ("all", sharded_models.measures),
        ("failing", sharded_models.failing),
    ):
        torch.manual_seed(0)
        train(f"language-{name}", make(), sharded_models.ShardedTempered(), fsdp(), 2, text)
    train("language-ddp", sharded_models.failing(), sharded_models.Tempered(), steps=2, data=text)
    torch.save(whole.peak, f"peak-{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    if not hasattr(torch.cpu.Stream, "record_event"):
        let_old_fsdp_run_on_a_cpu()
    spawned() if sys.argv[1:] == ["spawn"] else launched()
