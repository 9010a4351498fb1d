"""Series in, events and forecasts out. Nothing here needs torch or Lightning."""

from geomcallbacks.history import Event

from .comparison import Agreement, compare_runs
from .forecast import Forecast, Forecaster
from .replaying import replay
from .stages import Stage, stage_boundaries, stages
from .summary import GroupSummary, summarize

__all__ = [
    "Agreement",
    "Event",
    "Forecast",
    "Forecaster",
    "GroupSummary",
    "Stage",
    "compare_runs",
    "replay",
    "stage_boundaries",
    "stages",
    "summarize",
]
