"""The kinds of event, and the cases that pair runs with them."""

from .case import Case
from .loops import lit

DIVERGED, SPIKE, STUCK, DEAD = "diverged", "spike", "not_learning", "dead_units"
SATURATED, OVERFIT, REGRESSED = "attention_saturated", "overfitting", "regressed"


def sick(name, twin, *events, layers=(), onset=0, **fault):
    """Makes the case that differs from its healthy twin by ``fault``."""
    prefix = "net." if twin.host is lit else ""
    return Case(name, twin.but(**fault), events, tuple(prefix + n for n in layers), onset, twin)


def healthy(runs):
    return [Case(name, run) for name, run in runs.items()]
