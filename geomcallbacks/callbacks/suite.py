"""The cheap callbacks, in one line."""

from lightning.pytorch import Callback

from geomcallbacks.access.held_out import HeldOut
from geomcallbacks.access.layers import Layer, Layers

from .layerwise_collapse import LayerwiseCollapse
from .linear_probe import LinearProbe
from .phase_detector import PhaseDetector
from .rankme import RankMe
from .schedules import Every
from .task_accuracy import TaskAccuracy, TrainingAccuracy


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
    """``RankMe``, ``LayerwiseCollapse``, ``TaskAccuracy``, ``LinearProbe`` and ``PhaseDetector``.

    They share one forward pass. Those that need targets stay idle if the data has none.
    A ``PhaseDetector`` that you add beside them takes the place of this one.
    ``train``, such as ``HeldOut("train")``, adds ``TrainingAccuracy`` on those examples.
    """
    detector = PhaseDetector(strict=strict)
    detector.is_default = True
    return [
        RankMe(held_out, every=every, strict=strict, layer=layer, dirpath=dirpath),
        LayerwiseCollapse(held_out, every=every, strict=strict, layers=layers),
        TaskAccuracy(held_out, every=every, strict=strict, required=False),
        LinearProbe(held_out, every=every, strict=strict, layers=layers, required=False),
        *([TrainingAccuracy(train, every=every, strict=strict)] if train else []),
        detector,
    ]
