"""Measures that show what the loss hides: collapse, recovery and acquisition."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .retired import install

if TYPE_CHECKING:
    from .api import *  # noqa: F403

_LIGHT = {
    "Event": "detection",
    "Forecast": "detection",
    "replay": "detection",
    "History": "history",
}
_PARTS = ("detection", "functional", "history", "measures", "reporting")
install()


def __getattr__(name: str) -> Any:
    # On demand, so that histories, detection and the maths can be used without loading Lightning.
    if name in _PARTS:
        return import_module(f".{name}", __name__)
    if name == "__all__" or not name.startswith("_"):
        source = import_module(f".{_LIGHT.get(name, 'api')}", __name__)
        if name == "__all__" or name in source.__all__:
            return getattr(source, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_PARTS]
