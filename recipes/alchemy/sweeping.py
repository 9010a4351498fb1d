"""What the sweeps share: runs of a bundled config that stop early, and are never done twice."""

import argparse
import io
import json
import logging
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from datetime import timedelta
from importlib.resources import files
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI

from geomcallbacks import History

from .events import STAGES

_CHECKPOINT_INTERVAL = timedelta(minutes=1)
_LEAN = [
    "--model.geometry=false",
    "--model.stop_when_complete=true",
    "--trainer.devices=1",
    "--trainer.logger=false",
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
]


@dataclass(frozen=True)
class Outcome:
    """Holds each stage's step, or ``None`` if it wasn't complete by ``last_step``."""

    completed: dict[str, int | None]
    last_step: int
    accuracy: float
    cpu_seconds: float
    """Since the run was last resumed."""

    def describe(self, stage: str) -> str:
        return f">{self.last_step}" if self.completed[stage] is None else str(self.completed[stage])


@dataclass(frozen=True)
class Run:
    """Holds a config with LightningCLI overrides, and trains it in a folder of its own."""

    folder: Path
    config: str
    seed: int
    overrides: Sequence[str]

    def build(self, callbacks: Sequence[Callback] = ()) -> LightningCLI:
        config = files("geomrecipes.configs") / "alchemy" / f"{self.config}.yaml"
        seeds = [f"--seed_everything={self.seed}", f"--model.seed={self.seed}"]
        with _quiet():
            return LightningCLI(
                args=[f"--config={config}", *_LEAN, *self.overrides, *seeds],
                run=False,
                auto_configure_optimizers=False,
                save_config_callback=None,
                trainer_defaults={"default_root_dir": str(self.folder), "callbacks": [*callbacks]},
            )

    def outcome(self, callbacks: Sequence[Callback] = (), origin: Path | None = None) -> Outcome:
        """Trains from ``origin`` or from scratch, unless that is under way or done already."""
        path = self.folder / "outcome.json"
        if not path.exists():
            outcome = self._train(callbacks, origin)
            _write_json(path, asdict(outcome))
            (self.folder / "last.ckpt").unlink(missing_ok=True)
            stages = ", ".join(f"{stage} {outcome.describe(stage)}" for stage in STAGES)
            print(f"{self.folder}: {stages} ({outcome.cpu_seconds:.0f} s)", flush=True)
        return Outcome(**json.loads(path.read_text(encoding="utf-8")))

    def history(self) -> History:
        return History.load(self.folder)

    def _train(self, callbacks: Sequence[Callback], origin: Path | None) -> Outcome:
        began, last = time.process_time(), self.folder / "last.ckpt"
        if not last.exists():  # a history that no checkpoint stands for
            (self.folder / "geometry.jsonl").unlink(missing_ok=True)
        latest = ModelCheckpoint(
            self.folder,
            "last",
            train_time_interval=_CHECKPOINT_INTERVAL,
            enable_version_counter=False,
        )
        cli = self.build([*callbacks, latest])
        with _quiet(), redirect_stdout(io.StringIO()):
            cli.trainer.fit(cli.model, ckpt_path=last if last.exists() else origin)
        if cli.trainer.interrupted:
            raise KeyboardInterrupt
        history = self.history()
        found = {stage: history.first(f"event_{stage}_completed/val") for stage in STAGES}
        return Outcome(
            {stage: record and int(record[1]) for stage, record in found.items()},
            cli.trainer.global_step,
            history.series("heldout_accuracy/val")[1][-1],
            time.process_time() - began,
        )


class SaveAt(Checkpoint):
    """Saves ``step=<n>.ckpt`` for branches to start from."""

    def __init__(self, folder: Path, steps: Collection[int]) -> None:
        self.folder, self.steps = folder, steps

    def path(self, step: int) -> Path:
        return self.folder / f"step={step}.ckpt"

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step in self.steps:
            trainer.save_checkpoint(self.path(trainer.global_step), weights_only=False)


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m geomrecipes.alchemy.{name}",
        description=description,
        epilog="Other arguments go to LightningCLI, such as --trainer.max_steps 1000.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="run it again to resume or extend"
    )
    parser.add_argument(
        "--scale", choices=("quick", "paper"), default="quick", help="which configs to use"
    )
    parser.add_argument("--seeds", type=at_least(0), nargs="+", default=[0, 1, 2])
    return parser


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def claim_folder(out: Path, settings: dict[str, Any]) -> None:
    """Records the sweep's settings, and refuses a folder whose runs were made with others."""
    path = out / "settings.json"
    earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else settings
    if earlier != settings and any(out.rglob("geometry.jsonl")):
        raise SystemExit(
            f"{out} holds a sweep with other settings: {earlier}. Repeat those, or choose "
            "another --out."
        )
    out.mkdir(parents=True, exist_ok=True)
    _write_json(path, settings)


def _write_json(path: Path, data: Any) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(data, indent=1), encoding="utf-8")
    partial.replace(path)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences Lightning, which would say the same things for each of a hundred runs."""
    earlier = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            for message in (
                "LightningCLI's args parameter",
                "You're resuming from a checkpoint that ended before",  # batches go by step
                "Checkpoint directory .* exists and is not empty",
                "The dirpath has changed",
                ".*LeafSpec",
            ):
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        logging.disable(earlier)
