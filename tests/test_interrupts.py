"""Signals that arrive while a measure runs."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from kit import Classifier, blobs, fit, make_trainer, small_mlp
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.nn.functional import cross_entropy

import geomcallbacks as g
from geomcallbacks import interrupts

pytestmark = pytest.mark.slow

STEPS, CHECKPOINTS, SIGNALS_A_RUN = 4, 3, 3
TOKENS = torch.randint(6, (24, 5), generator=torch.Generator().manual_seed(1))


@contextmanager
def handled(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


class TinyLM(pl.LightningModule):
    """Draws its batches from the global generator, and keeps that in its checkpoints."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(6, 8, max_norm=2.0)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(5), nn.Linear(8, 6)
        self.block.norm1.eval()
        self.saved_rng = None

    def forward(self, x):
        return self.head(self.norm(self.block(self.embed(x))))

    def training_step(self, *_):
        if self.saved_rng is not None:
            torch.set_rng_state(self.saved_rng)
            self.saved_rng = None
        tokens = torch.randint(6, (8, 5))
        return cross_entropy(self(tokens).flatten(0, 1), tokens.flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def moment(self):
        modes = torch.tensor([module.training for module in self.modules()])
        return {"modes": modes, "rng": torch.get_rng_state()}

    def on_save_checkpoint(self, checkpoint):
        checkpoint["moment"] = self.moment()

    def on_load_checkpoint(self, checkpoint):
        self.saved_rng = checkpoint["moment"]["rng"]


class Truth(pl.Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_start(self, trainer, module, *_):
        weights = {name: value.clone() for name, value in module.state_dict().items()}
        self.by_step[trainer.global_step] = weights | module.moment()

    on_train_batch_end = on_train_start


def vandal(module, batches):
    module.train()
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter))
    return {"vandal": module(batches[0][0]).mean()}


def is_right(output, batch):
    return output.argmax(-1) == batch[1]


MEASURES = {
    g.RankMe: {},
    g.LayerwiseCollapse: {},
    g.LayerHealth: {},
    g.Drift: {},
    g.TaskAccuracy: {},
    g.TrainingAccuracy: {},
    g.LinearProbe: {"layers": "block"},
    g.KNNProbe: {"layer": "block"},
    g.LiDAR: {
        "layer": "block",
        "augment": lambda batch: (torch.randint_like(batch[0], 6), batch[1]),
        "views": 2,
    },
    g.SubspacePGA: {"layers": "block", "k": 2, "subspaces": 4},
    g.AttentionPatterns: {},
    g.EventFactorization: {"events": {"right": is_right}},
    g.Measure: {"function": vandal, "metrics": "vandal"},
    g.HessianSpectrum: {"k": 1, "trace_probes": 2, "density_probes": 0, "max_products": 6},
    g.GradientRank: {"per_example": False},
    g.LLC: {"chains": 2, "draws": 4, "step_size": 1e-4},
}


def train_lm(kind=None, extra=(), ckpt_path=None, dirpath=None):
    held_out = g.HeldOut((TOKENS, TOKENS), batch_size=12)
    options = {"every": 2, "strict": True, "dirpath": dirpath}
    measures = [kind(held_out, **options, **MEASURES[kind])] if kind else []
    trainer = make_trainer([*extra, *measures], max_steps=STEPS)
    return trainer, measures, lambda: trainer.fit(TinyLM(), range(99), ckpt_path=ckpt_path)


@contextmanager
def signalled_at(calls):
    """Sends SIGUSR1 at those of the Python calls that our hooks make. It yields their count."""
    hooks = {"on_train_start", "on_train_batch_start", "on_train_batch_end"}
    count, inside = [0], [None]

    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and inside[0] is None:
            is_ours = code.co_name in hooks and "geomcallbacks" in code.co_filename
            inside[0] = frame if is_ours else None
        elif event == "return" and frame is inside[0]:
            inside[0] = None
        elif event == "call":
            count[0] += 1
            if count[0] in calls:
                os.kill(os.getpid(), signal.SIGUSR1)

    def keep_watching(*_):  # an exception from a profile function switches it off
        sys.setprofile(watch)

    keep_watching()
    try:
        yield count, keep_watching
    finally:
        sys.setprofile(None)


def test_every_measuring_callback_is_signalled():
    exported = (getattr(g, name) for name in g.__all__)
    kinds = {
        each for each in exported if isinstance(each, type) and issubclass(each, g.BaseMeasure)
    }
    assert kinds - {g.BaseMeasure} == set(MEASURES)


def saved_on_signals(kind, name, calls):
    """A run's history, and the checkpoints that a handler saved during it."""
    trainer, [measure], run = train_lm(kind, dirpath=name)
    saved = []

    def save(*_):
        sys.setprofile(None)
        trainer.save_checkpoint(path := f"{name}-{len(saved)}.ckpt")
        saved.append(path)
        keep_watching()

    with handled(signal.SIGUSR1, save), signalled_at(calls) as (_, keep_watching):
        run()
    return measure.history, saved


@pytest.mark.parametrize("kind", MEASURES)
def test_a_checkpoint_saved_on_a_signal_is_true_and_resumes_exactly(kind, monkeypatch):
    truth = Truth()
    train_lm(extra=[truth])[2]()
    train_lm(kind)[2]()  # the first run also imports and fills caches
    _, [unbroken], run = train_lm(kind)
    with signalled_at(()) as (count, _):
        run()

    rng, distinct = random.Random(kind.__name__), {}
    for grace in (0, 60):  # the measurement gives way, or is finished first
        monkeypatch.setattr(interrupts, "GRACE", grace)
        paths = []
        while len(paths) < CHECKPOINTS:
            calls = set(rng.sample(range(count[0]), SIGNALS_A_RUN))
            history, saved = saved_on_signals(kind, f"run{grace}-{len(paths)}", calls)
            assert history.to_frame().equals(unbroken.history.to_frame())
            paths += saved
        for path in paths:
            checkpoint = torch.load(path)
            expected = truth.by_step[checkpoint["global_step"]]
            found = dict(checkpoint["state_dict"]) | checkpoint["moment"]
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            distinct[repr([checkpoint["loops"], checkpoint.get("geomcallbacks")])] = path

    for path in distinct.values():  # equal checkpoints would resume alike
        trainer, [measure], run = train_lm(kind, ckpt_path=path)
        run()
        weights = trainer.lightning_module.state_dict()
        assert all(torch.equal(weights[name], truth.by_step[STEPS][name]) for name in weights)
        assert measure.history.to_frame().equals(unbroken.history.to_frame())


def sending(number, at_step, calls, after=3):
    """A loss that sends a signal on one of its calls at a step, and counts those calls."""

    def loss(module, batch):
        if module.global_step == at_step:
            calls.append(None)
            if len(calls) == after:
                os.kill(os.getpid(), number)
        return cross_entropy(module(batch[0]), batch[1])

    return g.HeldOut(loss=loss)


def test_slurm_requeues_the_true_weights_without_waiting_for_the_sampler(monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE", 0)
    job = {"JOB_ID": "1", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    calls, at_requeue = [], []
    llc = g.LLC(sending(signal.SIGUSR1, 8, calls, 20), every=[8], chains=1, draws=50)
    scontrol = "lightning.pytorch.trainer.connectors.signal_connector.call"
    with mock.patch(scontrol, lambda _: at_requeue.append(len(calls)) or 0):
        trainer = fit([llc], plugins=[SLURMEnvironment(auto_requeue=True)])
    saved = torch.load("hpc_ckpt_1.ckpt")["state_dict"]
    torch.testing.assert_close(saved, trainer.lightning_module.state_dict(), rtol=0, atol=0)
    assert at_requeue == [20]
    assert llc.history.series("llc/val")[0] == [0, 8]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_run_that_is_told_to_end_does_so_and_its_resume_retakes_the_step(number, monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE", 0)
    calls, options = [], {"every": 4, "chains": 1, "draws": 20}
    callbacks = [g.LLC(sending(number, 4, calls), **options), OnExceptionCheckpoint(".")]
    with handled(signal.SIGINT, signal.default_int_handler), pytest.raises(SystemExit):
        fit(callbacks, enable_checkpointing=True)
    assert len(calls) == 3
    llc = g.LLC(sending(number, None, []), **options)
    fit([llc], ckpt_path="on_exception.ckpt")
    assert llc.history.series("llc/val")[0] == [0, 4, 8]


def test_a_handler_that_asks_for_a_stop_is_not_kept_waiting_by_the_last_measurement(monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE", 0)
    calls = []
    trainer = make_trainer([g.LLC(sending(signal.SIGUSR1, 4, calls), every=4, chains=1, draws=20)])
    with handled(signal.SIGUSR1, lambda *_: setattr(trainer, "should_stop", True)):
        trainer.fit(Classifier(), *[torch.utils.data.DataLoader(blobs(), 16)] * 2)
    assert (trainer.global_step, len(calls)) == (4, 3)


def test_a_signal_that_keeps_coming_cannot_starve_a_measure(monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE", 0)

    def forward(module, batch):
        os.kill(os.getpid(), signal.SIGUSR1)
        return module(batch[0])

    rank = g.RankMe(g.HeldOut(forward=forward), every=1)
    with handled(signal.SIGUSR1, lambda *_: None):
        fit([rank])
    assert {1, 8} <= set(rank.history.series("rankme/val")[0])


def test_a_function_that_never_polls_gives_way_and_a_plain_loop_makes_up_for_it():
    seen = []

    def stubborn(module, batches):
        if len(steps) == 2:
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(600)
        return {"one": 1}

    steps, model = [], small_mlp()
    measure = g.Measure(g.HeldOut(blobs()), function=stubborn, metrics="one", every=2)
    with handled(signal.SIGUSR1, lambda *_: seen.append(model.training)):
        monitor = g.Monitor(model, measure)
        for step in range(4):
            steps.append(step)
            monitor.step()
    assert seen == [True]
    assert measure.history.series("one/val")[0] == [0, 3, 4]


def test_a_signal_without_a_handler_still_ends_the_process():
    program = (
        "import os, signal; from geomcallbacks.interrupts import signals_deferred\n"
        "with signals_deferred(): os.kill(os.getpid(), signal.SIGTERM); print('alive')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=200)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, b"")
