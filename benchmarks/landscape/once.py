"""One measurement of a model, from nothing, as a Trainer would take it."""

import contextlib
import io
import math
import time

from geomcallbacks.functional import Estimate
from geomcallbacks.monitor import Host, Monitor


def measure_once(model, measure):
    """Values by metric. Drawing the examples and rehearsing the model are included."""
    monitor = Monitor(Host(model), [measure])
    with contextlib.redirect_stdout(io.StringIO()):
        monitor.open()
    monitor.measure(first=True)
    found = monitor.history.entries[-1]
    return {
        key.partition("/")[0]: Estimate(math.nan if value is None else value, found.notes.get(key))
        for key, value in found.values.items()
    }


def timed(function, *arguments, **keywords):
    """The result and the CPU seconds."""
    began = time.process_time()
    result = function(*arguments, **keywords)
    return result, time.process_time() - began
