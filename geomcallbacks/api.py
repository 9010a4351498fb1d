"""Everything that ``geomcallbacks`` exports."""

from .analysis import analyze
from .console import MeasurementWarning
from .detection import Event, Forecast, replay
from .errors import SetupError
from .history import History
from .integrations.lightning.callbacks import geometry_suite
from .integrations.lightning.freeze_layers import FreezeLayers
from .measures.attention_patterns import AttentionPatterns
from .measures.event_factorization import EventFactorization
from .measures.function import Measure
from .measures.landscape.gradient_rank import GradientRank
from .measures.landscape.hessian_spectrum import HessianSpectrum
from .measures.landscape.llc import LLC
from .measures.layerwise_collapse import LayerwiseCollapse
from .measures.linear_probe import LinearProbe
from .measures.rankme import RankMe
from .measures.schedules import Budget, Epochs, Every, LogSpaced
from .measures.subspace_pga import SubspacePGA
from .measures.task_accuracy import TaskAccuracy, TrainingAccuracy
from .model.data.held_out import HeldOut
from .monitor.measuring import MeasurementError
from .monitor.phase_detector import PhaseDetector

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
