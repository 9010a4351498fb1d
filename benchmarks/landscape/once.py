"""One measurement of a model, from nothing, as a Trainer would take it."""

import contextlib
import io
import math
import time

from geomcallbacks.engine.adapter import ANALYSIS, StepInfo
from geomcallbacks.engine.engine import Engine
from geomcallbacks.functional import Estimate
from geomcallbacks.model import Host


def measure_once(model, measure):
    """Values by metric. Drawing the examples and rehearsing the model are included."""
    engine = Engine(Host(model), [measure], ANALYSIS)
    with contextlib.redirect_stdout(io.StringIO()):
        engine.open(StepInfo(0))
    engine.measure_all(StepInfo(0), first=True)
    found = engine.history.entries[-1]
    return {
        key.partition("/")[0]: Estimate(math.nan if value is None else value, found.notes.get(key))
        for key, value in found.values.items()
    }


def timed(function, *arguments, **keywords):
    """The result and the CPU seconds."""
    began = time.process_time()
    result = function(*arguments, **keywords)
    return result, time.process_time() - began
