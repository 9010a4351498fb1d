"""The bundled recipes' quick configs as healthy runs, with the suite in place of their measures."""

from functools import partial
from importlib.resources import files

from lightning.pytorch.cli import LightningCLI

from geomrecipes.recipe import Recipe

from .case import Case

NAMES = "algorithmic grokking icl_regression induction parity recall self_supervised three_phases"
QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


def train(name, suite):
    config = files("geomrecipes.configs") / name / "quick.yaml"
    arguments = [f"--config={config}", *(f"--trainer.{option}=false" for option in QUIET)]
    options = {"run": False, "subclass_mode_model": True, "save_config_callback": None}
    cli = LightningCLI(Recipe, args=arguments, **options)
    held_out = cli.model.measures()[0].held_out
    cli.model.measures = lambda: suite(held_out)
    cli.trainer.fit(cli.model)
    return []


CASES = [Case(f"recipe/{name}", partial(train, name)) for name in NAMES.split()]
