"""The rules that find events besides a group's phases and forecasts, a line each."""

from ..kinds import Rule
from .stage_boundaries import StageBoundaries as StageBoundaries

RULES = Rule.__subclasses__()
