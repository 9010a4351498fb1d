"""Reads training logs of any origin as histories."""

from .finding import find_logs, is_history
from .reading import LoggedRun, ReadOptions, read_run, read_runs

__all__ = ["LoggedRun", "ReadOptions", "find_logs", "is_history", "read_run", "read_runs"]
