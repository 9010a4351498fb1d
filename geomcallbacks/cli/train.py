"""``geomcallbacks train``: a recipe, on LightningCLI."""

import argparse
import itertools
import os
import shlex
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger

from geomcallbacks.engine.observer import Observer
from geomcallbacks.errors import SetupError
from geomcallbacks.history.files import filesystem, is_written
from geomcallbacks.reporting import write_report

from .configs import find_config

# DDP starts its other ranks by running the command again, and they must use the same folder.
_CHOSEN_FOLDER = "GEOMCALLBACKS_RUN_FOLDER"
_CHECKPOINT_INTERVAL = timedelta(minutes=1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a name from `geomcallbacks list`, or a YAML file")
    parser.add_argument("--out", metavar="DIR", help="default: a new folder under runs/")
    parser.add_argument("--resume", action="store_true", help="go on from DIR's last checkpoint")
    parser.set_defaults(overrides=[])
    parser.epilog = (
        "Other arguments go to LightningCLI, such as --trainer.max_steps 1000. "
        "--print_config shows them all."
    )


def run(options: argparse.Namespace) -> None:
    config = find_config(options.config)
    if options.resume and not options.out:
        raise SetupError("--resume needs the run's folder. Add --out DIR.")
    out = options.out or _new_folder(config)
    last = Path(out, "checkpoints", "last.ckpt")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")
        try:
            cli = RecipeCLI(out, ["--config", str(config), *options.overrides])
        except ValueError as error:
            raise _refusal_behind(error) from None
    resumed = cli.config.ckpt_path or (last if options.resume and last.exists() else None)
    first_rank = "LOCAL_RANK" not in os.environ
    if resumed is None and first_rank and is_written(*filesystem(Path(out, "geometry.jsonl"))):
        if not options.resume:
            raise SetupError(f"{out} holds a run already. Add --resume, or choose another --out.")
        Path(out, "geometry.jsonl").replace(Path(out, "geometry.superseded-0.jsonl"))
    with warnings.catch_warnings():
        # A recipe's batches depend on the step alone, so it does resume exactly mid-epoch.
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=resumed)
    if cli.trainer.checkpoint_callback and not cli.config.trainer.fast_dev_run:
        cli.trainer.save_checkpoint(last, weights_only=False)
    if cli.trainer.is_global_zero:
        _write_report(cli.trainer, out)
        print(f"To see the curves: tensorboard --logdir {shlex.quote(out)}")


def _refusal_behind(error: ValueError) -> BaseException:
    """Returns a class's own complaint. jsonargparse buries it among all the types that it tried."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, SetupError):
        cause = cause.__cause__ or cause.__context__
    return cause or error


def _write_report(trainer: Trainer, out: str) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Observer) and callback.history.path:
            print(f"The report is {write_report(callback.history, Path(out, 'report.html'))}")
            return


def _new_folder(config: Path) -> str:
    if "LOCAL_RANK" not in os.environ or _CHOSEN_FOLDER not in os.environ:
        stem = f"runs/{config.parent.name}-{config.stem}"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        os.environ[_CHOSEN_FOLDER] = next(name for name in names if not Path(name).exists())
    return os.environ[_CHOSEN_FOLDER]


class RecipeCLI(LightningCLI):
    """Puts logs and checkpoints straight into ``out``, unless the config says otherwise."""

    def __init__(self, out: str, arguments: list[str]) -> None:
        self._out = out
        super().__init__(
            args=arguments,
            run=False,
            auto_configure_optimizers=False,
            save_config_kwargs={"overwrite": True},
            trainer_defaults={"default_root_dir": out, "enable_model_summary": False},
            parser_kwargs={"prog": "geomcallbacks train CONFIG"},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to resume from.")

    def before_instantiate_classes(self) -> None:
        """Puts back the Trainer's defaults, which an empty ``trainer:`` section wipes out."""
        given = self.config.get("trainer")
        self.config["trainer"] = self.parser.get_defaults()["trainer"]
        for name, value in vars(given).items() if given else ():
            self.config["trainer"][name] = value

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        if given.logger in (None, True):
            kwargs["logger"] = TensorBoardLogger(self._out, "", "", default_hp_metric=False)
        callbacks = given.callbacks or []
        callbacks = callbacks if isinstance(callbacks, list) else [callbacks]
        saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
        if given.enable_checkpointing is not False and not saves:
            folder = Path(self._out, "checkpoints")
            latest = ModelCheckpoint(
                folder,
                "last",
                train_time_interval=_CHECKPOINT_INTERVAL,
                enable_version_counter=False,
            )
            kwargs["callbacks"] = [*callbacks, latest]
        return super().instantiate_trainer(**kwargs)
