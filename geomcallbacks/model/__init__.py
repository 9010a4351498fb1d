"""Reading a model without changing it: data, isolation, layers, pooling and losses."""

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
