"""Training logs of any origin as histories, with a record of how they were read."""

from .finding import find_logs
from .reading import Choices, Reading, read_run, read_runs

__all__ = ["Choices", "Reading", "find_logs", "read_run", "read_runs"]
