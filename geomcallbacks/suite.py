"""The measures that most runs want."""

from typing import Any

from lightning.pytorch import Callback

from .engine.schedules import Every
from .measures.drift import Drift
from .measures.layer_health import LayerHealth
from .measures.layerwise_collapse import LayerwiseCollapse
from .measures.probes.linear import LinearProbe
from .measures.rankme import RankMe
from .measures.task_accuracy import TaskAccuracy, TrainingAccuracy
from .model import HeldOut, Layer, Layers
from .phase_detector import PhaseDetector
from .training_health import TrainingHealth


def geometry_suite(
    held_out: HeldOut | None = None,
    *,
    train: HeldOut | None = None,
    every: Every | None = None,
    layer: Layer | None = None,
    layers: Layers | None = None,
    dirpath: str | None = None,
    strict: bool = False,
) -> list[Callback]:
    """Returns the usual callbacks, to give to a Trainer or a ``Monitor``.

    They are ``RankMe``, ``LayerwiseCollapse``, ``TaskAccuracy``, ``LinearProbe``, ``LayerHealth``
    and ``Drift``, which share one forward pass, with ``TrainingHealth`` and ``PhaseDetector``.
    Those that need targets stay idle if the data has none.
    A callback that you add beside them takes the place of the one of its class. If it has no
    ``HeldOut``, it gets the suite's data, and its schedule too unless it has one.
    ``train``, such as ``HeldOut("train")``, adds ``TrainingAccuracy`` on those examples.
    """
    suite: list[Any] = [
        RankMe(held_out, every=every, strict=strict, layer=layer, dirpath=dirpath),
        LayerwiseCollapse(held_out, every=every, strict=strict, layers=layers),
        TaskAccuracy(held_out, every=every, strict=strict, required=False),
        LinearProbe(held_out, every=every, strict=strict, layers=layers, required=False),
        LayerHealth(held_out, every=every, strict=strict, layers=layers),
        Drift(held_out, every=every, strict=strict, layers=layers),
        *([TrainingAccuracy(train, every=every, strict=strict)] if train else []),
        TrainingHealth(every=every, strict=strict),
        PhaseDetector(strict=strict),
    ]
    for callback in suite:
        callback.is_default = True
    return suite
