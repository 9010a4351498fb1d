"""Training logs of any origin as histories, with a record of how they were read."""

from .finding import find_logs, is_history
from .reading import Choices, Reading, read_run, read_runs

__all__ = ["Choices", "Reading", "find_logs", "is_history", "read_run", "read_runs"]
