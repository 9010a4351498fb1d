"""Measures that show what the loss hides: collapse, recovery and acquisition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .retired import install as _install

if TYPE_CHECKING:
    from .api import *  # noqa: F403

__version__ = "0.2.0"

_LIGHT = {
    "Event": "detection",
    "Forecast": "detection",
    "replay": "detection",
    "History": "history",
}
_PARTS = ("detection", "functional", "history", "measures", "reporting")
_install()


def __getattr__(name: str) -> Any:
    # On demand, so that histories, detection and the maths can be used without loading Lightning.
    if name in _PARTS:
        return import_module(f".{name}", __name__)
    if name == "__all__":
        return sorted(each for each in vars(import_module(".api", __name__)) if each[0] != "_")
    if not name.startswith("_"):
        source = import_module(f".{_LIGHT.get(name, 'api')}", __name__)
        if hasattr(source, name):
            return getattr(source, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_PARTS, "__version__"]
