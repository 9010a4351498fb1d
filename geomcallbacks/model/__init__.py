"""Running the user's model on held-out examples, without affecting training.

``data`` draws the examples once. A ``BoundModel`` makes a dry run on them (``inspection``), to find
the step to run, its targets and its layers. Each measurement then runs that ``Step`` on every
micro-batch inside ``isolation``, while hooks hand the layers' ``activations`` to the measures.
"""

from .activations.pooling import Activation
from .activations.tracing import Site
from .bound import BoundModel
from .data.held_out import HeldOut
from .host import Host
from .names import Layer, Layers
from .objective import Group, MicroBatch
from .parallel.ranks import Ranks

__all__ = [
    "Activation",
    "BoundModel",
    "Group",
    "HeldOut",
    "Host",
    "Layer",
    "Layers",
    "MicroBatch",
    "Ranks",
    "Site",
]
