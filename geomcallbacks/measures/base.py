"""The base of all measures."""

from geomcallbacks.engine.measure import AnyMeasure
from geomcallbacks.integrations.lightning.callback import Callback


class BaseMeasure(Callback, AnyMeasure):
    """Measures something on held-out data. A subclass gives ``titles``, ``collect``, ``compute``.

    Its methods run on a copy that is bound to a model, and has ``model``, ``groups`` and
    ``history``. So the object that a user makes holds settings alone, and can serve many runs.

    Args:
        held_out: What to measure on. ``None`` takes the training loop's validation data.
        every: A number of steps, a list of steps, ``LogSpaced``, ``Epochs`` or ``Budget``.
            The default is planned from the run's length and batch size.
        name: A prefix for the keys, as ``<name>/``.
        dirpath: Where the run's ``geometry.jsonl`` goes, instead of the logger's folder.
        strict: Raise when a measurement fails, instead of leaving a gap.
        required: Refuse data that lacks what this measure needs, instead of staying idle.
    """
