"""One description of a run, the three hosts that train it, and the parts that runs share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import lightning
import torch
import transformers as hf
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from geomcallbacks import HeldOut, Monitor
from geomcallbacks.integrations.transformers import GeometryCallback

HELD_OUT = 256


def nothing(*_):
    pass


def classify(model, x, y, **options):
    logits = model(x)
    return F.cross_entropy(logits.mT if logits.ndim == 3 else logits, y, **options)


def regress(model, x, y, error=F.mse_loss):
    return error(model(x), y)


def built_in(model, x, y):
    return model(input_ids=x, labels=y).loss


def plain(run, state, suite):
    model, losses = state.model, []
    own = {} if run.loss is classify else {"loss": lambda net, batch: run.loss(net, *batch)}
    held_out = HeldOut(run.held_out(), **own)
    if run.loss is built_in:
        held_out = HeldOut(dict(zip(("input_ids", "labels"), run.held_out(), strict=True)))
    batches = run.batches(state.seed)
    with Monitor(model, suite(held_out), total_steps=run.steps) as monitor:
        for state.step in range(run.steps):
            state.batches, loss = [next(batches) for _ in range(run.accumulate)], 0
            run.before(state)
            run.zero_grad(model)
            for batch in state.batches:
                with torch.autocast("cpu", enabled=run.bf16):
                    part = run.loss(model, *batch) / run.accumulate
                part.backward()
                loss = loss + part.detach()
            if run.clip is not None:
                torch.nn.utils.clip_grad_norm_(model.parameters(), run.clip)
            run.on_grads(state)
            state.optimizer.step()
            state.scheduler.step()
            run.after(state)
            losses.append(loss.item())
            monitor.step({"loss": loss}) if run.reports_loss else monitor.step()
    return losses


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


class Module(lightning.LightningModule):
    def __init__(self, run, state):
        super().__init__()
        self.net, self.run, self.state, self.losses = state.model, run, state, []

    def training_step(self, batch, _):
        return self.run.loss(self.net, *batch)

    def validation_step(self, batch, _):
        self.log("val_loss", self.run.loss(self.net, *batch))

    def configure_optimizers(self):
        return [self.state.optimizer], [{"scheduler": self.state.scheduler, "interval": "step"}]

    def on_train_batch_start(self, *_):
        self.state.step = self.global_step
        self.run.before(self.state)

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())
        self.run.after(self.state)


def lit(run, state, suite):
    module = Module(run, state)
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    lightning.Trainer(
        accelerator="cpu",
        max_steps=run.steps,
        callbacks=suite(),
        accumulate_grad_batches=run.accumulate,
        gradient_clip_val=run.clip,
        precision="bf16-mixed" if run.bf16 else "32-true",
        **dict.fromkeys(off, False),
    ).fit(
        module,
        DataLoader(Stream(partial(run.batches, state.seed)), batch_size=None),
        DataLoader(TensorDataset(*run.held_out()), batch_size=64),
    )
    return torch.tensor(module.losses).view(-1, run.accumulate).sum(1).tolist()


def hugging_face(run, state, suite):
    class Hooks(hf.TrainerCallback):
        def on_step_begin(self, _, progress, *args, **kwargs):
            state.step = progress.global_step
            run.before(state)

        def on_step_end(self, *args, **kwargs):
            run.after(state)

    def rows(batches):
        return ({"input_ids": x, "labels": y} for b in batches for x, y in zip(*b, strict=True))

    with TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=run.steps,
            per_device_train_batch_size=run.batch,
            per_device_eval_batch_size=64,
            gradient_accumulation_steps=run.accumulate,
            max_grad_norm=run.clip or 1.0,
            bf16=run.bf16,
            seed=state.seed,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = hf.Trainer(
            state.model,
            arguments,
            train_dataset=Stream(lambda: rows(run.batches(state.seed))),
            eval_dataset=list(rows([run.held_out()])),
            optimizers=(state.optimizer, state.scheduler),
            callbacks=[Hooks(), GeometryCallback(suite())],
        )
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def using(name, lr, **options):
    return lambda model: getattr(torch.optim, name)(model.parameters(), lr, **options)


def warm(shape, warm_up=0):
    return lambda optimizer, steps: hf.get_scheduler(shape, optimizer, warm_up, steps)


def paced(name, *args, **options):
    return lambda optimizer, _: getattr(torch.optim.lr_scheduler, name)(optimizer, *args, **options)


def at(step, action):
    return lambda state: action(state) if state.step == step else None


def during(start, change, steps=10**6):
    return lambda t, x, y: change(x, y) if start <= t < start + steps else (x, y)


def always(change):
    return during(0, change)


def only(rows):
    return lambda x, y: (x[:rows], y[:rows])


def fill(value, *modules):
    for module in modules:
        for p in module.parameters():
            p.data.fill_(value)


ADAMW, CONSTANT = using("AdamW", 3e-3), warm("constant")


@dataclass(frozen=True)
class Run:
    """Describes a run, which trains when it is called with a suite.

    Attributes:
        setup: Changes the new model in place, before the optimizer is made.
        prepare: Changes the training set once. The held-out set stays as it is.
        feed: ``feed(step, x, y)`` changes a training batch.
        before: Gets the ``step``, ``model``, ``optimizer`` and ``scheduler`` before each step.
        on_grads: Gets them between ``backward`` and the optimizer's step, in a plain loop.
        after: Gets them after each step.
    """

    model: Callable
    data: Callable
    loss: Callable = classify
    optimizer: Callable = ADAMW
    schedule: Callable = CONSTANT
    host: Callable = plain
    steps: int = 300
    batch: int = 32
    accumulate: int = 1
    clip: float | None = None
    bf16: bool = False
    reports_loss: bool = True
    setup: Callable = nothing
    prepare: Callable = lambda x, y: (x, y)
    feed: Callable = lambda step, x, y: (x, y)
    zero_grad: Callable = torch.nn.Module.zero_grad
    before: Callable = nothing
    on_grads: Callable = nothing
    after: Callable = nothing

    def but(self, **changes):
        return replace(self, **changes)

    def held_out(self):
        return tuple(part[:HELD_OUT] for part in self.data())

    def batches(self, seed):
        x, y = self.prepare(*(part[HELD_OUT:] for part in self.data()))
        generator = torch.Generator().manual_seed(seed)
        for i in range(self.steps * self.accumulate):
            rows = torch.randint(len(x), (self.batch,), generator=generator)
            yield self.feed(i // self.accumulate, x[rows], y[rows])

    def __call__(self, suite):
        state = SimpleNamespace(model=self.model(), seed=int(torch.randint(2**31, ())))
        self.setup(state.model)
        state.optimizer = self.optimizer(state.model)
        state.scheduler = self.schedule(state.optimizer, self.steps)
        return self.host(self, state, suite)
