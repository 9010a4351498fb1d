"""One measurement of a model, from nothing, as a Trainer would take it."""

import time

from geomcallbacks.measures.landscape.llc_sweep import standalone_subject
from geomcallbacks.measures.shared_pass import SharedPass
from geomcallbacks.model.ranks import Ranks


def measure_once(model, callback):
    """Values by metric. Drawing the examples and rehearsing the model are included."""
    subject = standalone_subject(model, callback.held_out)
    callback.bind(subject)
    shared = SharedPass(subject, subject.groups["val"], step=0)
    callback.request(shared)
    shared.run(Ranks())
    return {key.partition("/")[0]: value for key, value in callback.measure(shared)}


def timed(function, *arguments, **keywords):
    """The result and the CPU seconds."""
    began = time.process_time()
    result = function(*arguments, **keywords)
    return result, time.process_time() - began
