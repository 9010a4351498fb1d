"""The module, data and callbacks of a LightningCLI ``config.yaml``."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch
import yaml
from jsonargparse import ArgumentError, ArgumentParser

from geomcallbacks.errors import SetupError
from geomcallbacks.integrations.lightning.callback import Callback as OwnCallback
from geomcallbacks.integrations.lightning.idle import TREES, idle_trainer

_BASES = {
    "model": tuple(tree.LightningModule for tree in TREES),
    "data": tuple(tree.LightningDataModule for tree in TREES),
}
_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


@dataclass(frozen=True)
class Experiment:
    module: Any
    datamodule: Any
    callbacks: list[OwnCallback]
    precision: str
    last_step: int | None


def load_experiment(
    path: Path, model_class: str | None, data_class: str | None, overrides: Sequence[str] = ()
) -> Experiment:
    """Imports the classes that the config names. It builds no logger, and no foreign callback."""
    config = _read(path)
    trainer = config.get("trainer") or {}
    if type(seed := config.get("seed_everything")) is int:  # data may be split at random
        lightning.pytorch.seed_everything(seed, workers=True, verbose=False)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    wanted = {"callbacks": _our_callbacks(trainer.get("callbacks") or [])}
    parser.add_argument("--callbacks", type=list[OwnCallback])
    for name, given in (("model", model_class), ("data", data_class)):
        if section := _with_class(name, config.get(name), given, path):
            parser.add_subclass_arguments(_BASES[name], name, fail_untyped=False)
            wanted[name] = section
    if "model" not in wanted:
        raise SetupError(f"{path} names no model. Add --model-class, as in my_package.MyModel.")
    try:
        parsed = parser.parse_args([f"--config={yaml.safe_dump(wanted)}", *overrides])
        # jsonargparse 4.49 renamed the method.
        built = (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed)
    except (ArgumentError, TypeError, KeyError) as error:
        raise SetupError(
            f"The run can't be rebuilt from {path}: {error}\nSupply what the config leaves out, "
            "such as a linked argument, as in --model.classes 10."
        ) from error
    precision = str(trainer.get("precision") or "32")
    steps = trainer.get("max_steps") or -1
    return Experiment(
        built.model,
        built.get("data"),
        _with_module_callbacks(built.callbacks, built.model, steps),
        _PRECISIONS.get(precision, precision),
        steps if steps > 0 else None,
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not a LightningCLI config: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"{path} is not a LightningCLI config, which has a model section.")
    return config.get("fit") or config


def _with_class(name: str, section: Any, given: str | None, path: Path) -> Any:
    """Adds the class to a section. A LightningCLI that got it in code saves only the arguments."""
    if isinstance(section, str):
        section = {"class_path": section}
    if section and "class_path" in section:
        section = section | {"class_path": given or section["class_path"]}
    elif given:
        section = {"class_path": given, "init_args": section or {}}
    elif section:
        raise SetupError(
            f"{path} has the {name}'s arguments but not its class. Add --{name}-class, as in "
            f"--{name}-class my_package.My{name.title()}."
        )
    if section and section["class_path"].startswith("__main__."):
        raise SetupError(
            f"The {name}'s class was defined in the training script. Say where that is, as in "
            f"--{name}-class {section['class_path'].replace('__main__', 'train', 1)}."
        )
    return section


def _our_callbacks(specifications: Any) -> list[Any]:
    listed = specifications if isinstance(specifications, list) else [specifications]
    return [
        each for each in listed if _is_ours(each if isinstance(each, str) else each["class_path"])
    ]


def _is_ours(class_path: str) -> bool:
    module, _, name = class_path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module or "geomcallbacks"), name, None)
    except ImportError:  # then it is of a package that isn't needed here
        return False
    return isinstance(found, type) and issubclass(found, OwnCallback)


def _with_module_callbacks(given: list[OwnCallback], module: Any, steps: int) -> list[OwnCallback]:
    """Adds the module's own callbacks. As in a fit, it may look at the Trainer's to decide."""
    module.trainer = idle_trainer(
        module, accelerator="cpu", devices=1, max_steps=steps, callbacks=list(given)
    )
    own = module.configure_callbacks() or []
    own = [
        each
        for each in (own if isinstance(own, Sequence) else [own])
        if isinstance(each, OwnCallback)
    ]
    return [*(each for each in given if type(each) not in set(map(type, own))), *own]
