"""The measures and the detector as the package exports them: Lightning callbacks too."""

import copy
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback
from torch import nn
from torch.serialization import add_safe_globals

from geomcallbacks.errors import SetupError
from geomcallbacks.measures import (
    attention_patterns,
    base,
    event_factorization,
    function,
    layerwise_collapse,
    lidar,
    rankme,
    subspace_pga,
    task_accuracy,
)
from geomcallbacks.measures.landscape import gradient_rank, hessian_spectrum, llc
from geomcallbacks.measures.landscape.llc_sweep import Sweep, run_sweep
from geomcallbacks.measures.probes import knn, linear
from geomcallbacks.measures.schedules import (
    Budget,
    Epochs,
    Every,
    Interval,
    Listed,
    LogSpaced,
    Planned,
)
from geomcallbacks.model import HeldOut, Layer, Layers
from geomcallbacks.monitor import Host, Monitor, phase_detector

from .handover import Handover
from .hooks import Hooks


class BaseMeasure(Hooks, base.BaseMeasure): ...


class RankMe(BaseMeasure, rankme.RankMe): ...


class LayerwiseCollapse(BaseMeasure, layerwise_collapse.LayerwiseCollapse): ...


class TaskAccuracy(BaseMeasure, task_accuracy.TaskAccuracy): ...


class LinearProbe(BaseMeasure, linear.LinearProbe): ...


class KNNProbe(BaseMeasure, knn.KNNProbe): ...


class LiDAR(BaseMeasure, lidar.LiDAR): ...


class SubspacePGA(BaseMeasure, subspace_pga.SubspacePGA): ...


class AttentionPatterns(BaseMeasure, attention_patterns.AttentionPatterns): ...


class EventFactorization(BaseMeasure, event_factorization.EventFactorization): ...


class Measure(BaseMeasure, function.Measure): ...


class HessianSpectrum(BaseMeasure, hessian_spectrum.HessianSpectrum): ...


class GradientRank(BaseMeasure, gradient_rank.GradientRank): ...


class TrainingAccuracy(TaskAccuracy, task_accuracy.TrainingAccuracy): ...


class PhaseDetector(Hooks, phase_detector.PhaseDetector): ...


class LLC(BaseMeasure, llc.LLC):
    def sweep(
        self,
        step_sizes: Sequence[float] | None = None,
        localizations: Sequence[float] | None = None,
        *,
        model: nn.Module | None = None,
        group: str | None = None,
    ) -> Sweep:
        """Estimate the LLC on a grid of ε × γ, with this measure's other settings.

        Args:
            step_sizes: Default to a range around the calibrated one.
            localizations: Default to a tenth of this measure's, its own, and ten times that.
            model: Any module, such as a checkpoint's. Defaults to the one that was trained.
            group: Defaults to the first.
        """
        measure = self if model is None else copy.copy(self)
        if model is not None:
            Monitor(Host(model), [measure]).open()
        if measure.bound is None:
            raise SetupError("This LLC has seen no model. Call sweep after fit, or pass model=.")
        return run_sweep(measure.bound, group, step_sizes, localizations)


# A library may save its callbacks with the model, and ``torch.load`` takes only what is listed.
add_safe_globals(
    [each for each in globals().values() if isinstance(each, type) and issubclass(each, Hooks)]
)
add_safe_globals([Handover, HeldOut, Interval, Listed, LogSpaced, Planned, Epochs, Budget])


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
    """Return the usual callbacks, to give to a Trainer or a ``Monitor``.

    They are ``RankMe``, ``LayerwiseCollapse``, ``TaskAccuracy``, ``LinearProbe`` and
    ``PhaseDetector``.
    They share one forward pass. Those that need targets stay idle if the data has none.
    A callback that you add beside them takes the place of the one of its class. If it has no
    ``HeldOut``, it gets the suite's data, and its schedule too unless it has one.
    ``train``, such as ``HeldOut("train")``, adds ``TrainingAccuracy`` on those examples.
    """
    suite: list[Any] = [
        RankMe(held_out, every=every, strict=strict, layer=layer, dirpath=dirpath),
        LayerwiseCollapse(held_out, every=every, strict=strict, layers=layers),
        TaskAccuracy(held_out, every=every, strict=strict, required=False),
        LinearProbe(held_out, every=every, strict=strict, layers=layers, required=False),
        *([TrainingAccuracy(train, every=every, strict=strict)] if train else []),
        PhaseDetector(strict=strict),
    ]
    for callback in suite:
        callback.is_default = True
    return suite
