"""A history as figures, and as ``report.html``. Nothing here needs torch or Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # On demand, so that a table in the terminal doesn't wait for matplotlib.
    if name in ("__all__", "figures") or name.startswith(("plot_", "write_")):
        return getattr(import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
