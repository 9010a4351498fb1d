"""Everything that ``geomcallbacks`` exports."""

from .access.errors import SetupError
from .access.held_out import HeldOut
from .analysis import analyze
from .callbacks.attention_patterns import AttentionPatterns
from .callbacks.custom_measure import Measure
from .callbacks.engine.console import MeasurementWarning
from .callbacks.engine.measurer import MeasurementError
from .callbacks.event_factorization import EventFactorization
from .callbacks.freeze_layers import FreezeLayers
from .callbacks.gradient_rank import GradientRank
from .callbacks.hessian_spectrum import HessianSpectrum
from .callbacks.layerwise_collapse import LayerwiseCollapse
from .callbacks.linear_probe import LinearProbe
from .callbacks.llc import LLC
from .callbacks.phase_detector import PhaseDetector
from .callbacks.rankme import RankMe
from .callbacks.schedules import Budget, Epochs, Every, LogSpaced
from .callbacks.subspace_pga import SubspacePGA
from .callbacks.suite import geometry_suite
from .callbacks.task_accuracy import TaskAccuracy, TrainingAccuracy
from .detection import Event, Forecast, replay
from .history import History

__all__ = [
    "LLC",
    "AttentionPatterns",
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
    "LayerwiseCollapse",
    "LinearProbe",
    "LogSpaced",
    "Measure",
    "MeasurementError",
    "MeasurementWarning",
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
