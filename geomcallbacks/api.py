"""Everything that ``geomcallbacks`` exports."""

from .analysis import analyze
from .detection import Event, Forecast, replay
from .errors import MeasurementError, MeasurementWarning, SetupError
from .history import History
from .integrations.lightning.callbacks import (
    LLC,
    AttentionPatterns,
    BaseMeasure,
    EventFactorization,
    GradientRank,
    HessianSpectrum,
    KNNProbe,
    LayerwiseCollapse,
    LiDAR,
    LinearProbe,
    Measure,
    PhaseDetector,
    RankMe,
    SubspacePGA,
    TaskAccuracy,
    TrainingAccuracy,
    geometry_suite,
)
from .integrations.lightning.freeze_layers import FreezeLayers
from .integrations.loop import Monitor
from .measures.schedules import Budget, Epochs, Every, LogSpaced
from .model import HeldOut

__all__ = [
    "LLC",
    "AttentionPatterns",
    "BaseMeasure",
    "Budget",
    "Epochs",
    "Event",
    "EventFactorization",
    "Every",
    "Forecast",
    "FreezeLayers",
    "GradientRank",
    "HeldOut",
    "HessianSpectrum",
    "History",
    "KNNProbe",
    "LayerwiseCollapse",
    "LiDAR",
    "LinearProbe",
    "LogSpaced",
    "Measure",
    "MeasurementError",
    "MeasurementWarning",
    "Monitor",
    "PhaseDetector",
    "RankMe",
    "SetupError",
    "SubspacePGA",
    "TaskAccuracy",
    "TrainingAccuracy",
    "analyze",
    "geometry_suite",
    "replay",
]
