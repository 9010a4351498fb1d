"""Modules that a release had, kept importable for the checkpoints that name them.

``save_hyperparameters`` pickles a ``HeldOut``, a schedule or a callback by its module's path.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

_PATHS = ("geomcallbacks.access.", "geomcallbacks.callbacks.", "geomcallbacks.functional.langevin.")
_HOMES = (
    "api",
    "measures.schedules",
    "measures.event_counts",
    "monitor.responses",
    "integrations.lightning.handover",
)
# Left on a callback by its last run. The next run makes them anew.
_LEFTOVERS = ("Site", "RowChoice", "Plan", "Sampling")


class _RetiredModules:
    """A finder and loader for ``sys.meta_path``."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if f"{name}.".startswith(_PATHS) else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _moved


def _moved(name: str) -> Any:
    if name in _LEFTOVERS:
        return SimpleNamespace
    for home in _HOMES if not name.startswith("_") else ():
        if found := getattr(import_module(f"geomcallbacks.{home}"), name, None):
            return found
    raise AttributeError(f"{name} has moved. Import public names from geomcallbacks itself.")


def install() -> None:
    sys.meta_path.append(_RetiredModules())
