"""The cheap callbacks, in one line."""

from lightning.pytorch import Callback

from geomcallbacks.measures.layerwise_collapse import LayerwiseCollapse
from geomcallbacks.measures.linear_probe import LinearProbe
from geomcallbacks.measures.rankme import RankMe
from geomcallbacks.measures.schedules import Every
from geomcallbacks.measures.task_accuracy import TaskAccuracy, TrainingAccuracy
from geomcallbacks.model.activations.layers import Layer, Layers
from geomcallbacks.model.data.held_out import HeldOut
from geomcallbacks.monitor.phase_detector import PhaseDetector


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
