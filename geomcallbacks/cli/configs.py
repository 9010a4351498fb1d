"""``geomcallbacks list``: the configs that ship in the package."""

import argparse
import difflib
from importlib.resources import files
from pathlib import Path

from geomcallbacks.errors import SetupError
from geomcallbacks.reporting.terminal import format_table


def bundled_configs() -> dict[str, Path]:
    root = Path(str(files("geomrecipes.configs")))
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(root.glob("*/*.yaml"))}


def find_config(name: str) -> Path:
    """Returns the bundled config of this name, or else the user's file."""
    bundled = bundled_configs()
    if name in bundled:
        return bundled[name]
    if Path(name).is_file():
        return Path(name)
    near = [known for known in bundled if known.startswith(f"{name}/")]
    near = near or difflib.get_close_matches(name, bundled)
    hint = f"Did you mean {', '.join(near)}? " if near else ""
    raise SetupError(f"There is no config {name!r}. {hint}`geomcallbacks list` shows them all.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, since the command takes no arguments."""


def run(options: argparse.Namespace) -> None:
    rows = [
        (name, path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# "))
        for name, path in bundled_configs().items()
    ]
    print(format_table(rows, left=2))
