"""The Monitor, which runs the measures and the detector under any training loop."""

from .host import Host
from .monitor import STATE_KEY, Monitor

__all__ = ["STATE_KEY", "Host", "Monitor"]
