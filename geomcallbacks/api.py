"""Everything that ``geomcallbacks`` exports, a line each."""

from torch.serialization import add_safe_globals as _add_safe_globals

from . import retired as _retired
from .analysis import analyze as analyze
from .detection import Event as Event
from .detection import Forecast as Forecast
from .detection import replay as replay
from .engine.observer import Observer as _Observer
from .engine.schedules import Budget as Budget
from .engine.schedules import Epochs as Epochs
from .engine.schedules import Every as Every
from .engine.schedules import LogSpaced as LogSpaced
from .errors import MeasurementError as MeasurementError
from .errors import MeasurementWarning as MeasurementWarning
from .errors import SetupError as SetupError
from .freeze_layers import FreezeLayers as FreezeLayers
from .history import History as History
from .integrations.loop import Monitor as Monitor
from .measures.attention_patterns import AttentionPatterns as AttentionPatterns
from .measures.base import BaseMeasure as BaseMeasure
from .measures.drift import Drift as Drift
from .measures.event_factorization import EventFactorization as EventFactorization
from .measures.function import Measure as Measure
from .measures.landscape.gradient_rank import GradientRank as GradientRank
from .measures.landscape.hessian_spectrum import HessianSpectrum as HessianSpectrum
from .measures.landscape.llc import LLC as LLC
from .measures.layer_health import LayerHealth as LayerHealth
from .measures.layerwise_collapse import LayerwiseCollapse as LayerwiseCollapse
from .measures.lidar import LiDAR as LiDAR
from .measures.probes.knn import KNNProbe as KNNProbe
from .measures.probes.linear import LinearProbe as LinearProbe
from .measures.rankme import RankMe as RankMe
from .measures.subspace_pga import SubspacePGA as SubspacePGA
from .measures.task_accuracy import TaskAccuracy as TaskAccuracy
from .measures.task_accuracy import TrainingAccuracy as TrainingAccuracy
from .model import HeldOut as HeldOut
from .phase_detector import PhaseDetector as PhaseDetector
from .suite import geometry_suite as geometry_suite
from .training_health import TrainingHealth as TrainingHealth

# A pickle names a class by its module. So that it outlasts any move, it gets the public one.
_SETTINGS = (_Observer, FreezeLayers, HeldOut, Budget, Epochs, LogSpaced)
_PUBLIC = [x for name, x in globals().items() if not name.startswith("_") and isinstance(x, type)]
_PICKLED = [each for each in _PUBLIC if issubclass(each, _SETTINGS)]
for _each in _PICKLED:
    _each.__module__ = "geomcallbacks"
# A library may save its callbacks with the model, and ``torch.load`` takes only what is listed.
_add_safe_globals([*_PICKLED, *_retired.by_old_path()])
