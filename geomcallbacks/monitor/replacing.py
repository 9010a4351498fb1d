"""Which of the suite's measures stand back for one that the user gave beside it."""

from collections.abc import Sequence

from geomcallbacks.history.metrics import DEFAULT_GROUP
from geomcallbacks.measures.base import BaseMeasure
from geomcallbacks.model import HeldOut


def standing(measures: Sequence[BaseMeasure]) -> list[tuple[BaseMeasure, BaseMeasure]]:
    """Those that run, each with the one whose data and schedule it has: mostly itself."""
    replaced = {id(a): a for a in measures for b in measures if _replaces(b, a)}
    found = []
    for measure in (each for each in measures if id(each) not in replaced):
        lenders = (each for each in replaced.values() if _replaces(measure, each))
        found.append((measure, next(lenders, measure) if _is_bare(measure) else measure))
    return found


def _replaces(given: BaseMeasure, default: BaseMeasure) -> bool:
    """One with a prefix or with groups of its own records other keys, so both can run."""
    if given.is_default or not default.is_default or type(given) is not type(default):
        return False
    return not given.name and (_is_bare(given) or bool(_groups(given) & _groups(default)))


def _is_bare(measure: BaseMeasure) -> bool:
    return (measure.held_out or HeldOut()).identity() == HeldOut().identity()


def _groups(measure: BaseMeasure) -> set[str]:
    spec = measure.held_out or HeldOut()
    return set(spec.groups or [spec.data if isinstance(spec.data, str) else DEFAULT_GROUP])
