"""The rules that find events besides a group's phases and forecasts, a line each.

They run in this order, so that one can refer to what an earlier one has found.
"""

from ..kinds import Rule
from .blowups import Blowups as Blowups
from .idle_weights import IdleWeights as IdleWeights
from .layers import SaturatedLayers as SaturatedLayers
from .overfitting import Overfitting as Overfitting
from .regression import Regression as Regression
from .stage_boundaries import StageBoundaries as StageBoundaries
from .unused_features import UnusedFeatures as UnusedFeatures

RULES = Rule.__subclasses__()
