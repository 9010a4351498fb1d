"""How sharp the loss is: the extreme eigenvalues, trace and density of its Hessian."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from geomcallbacks.checks import require
from geomcallbacks.console import progress
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.errors import SetupError
from geomcallbacks.functional import Estimate, NoteKind
from geomcallbacks.functional.landscape.hessian import (
    Eigenspectrum,
    check_settings,
    hessian_spectrum,
)
from geomcallbacks.model import Group, Ranks
from geomcallbacks.model.derivatives.curvature import CurvatureName, CurvatureOf, Operator
from geomcallbacks.model.derivatives.landscape import Landscape, Part
from geomcallbacks.model.parallel.ranks import is_first_rank

from .base import GIB, JointReadings, LandscapeMeasure, space_of, with_caveats

_INEXACT = NoteKind("finite_differences", "{method}", "None, if that accuracy is enough.")
_ONE_BATCH = NoteKind(
    "no_halves", "the data can't be halved", "Lower HeldOut's batch_size.", inline=True
)


@dataclass(eq=False, kw_only=True)
class HessianSpectrum(LandscapeMeasure):
    """Measures the loss's curvature: the Hessian's extreme eigenvalues, trace and density.

    It runs Lanczos iteration on a group's mean loss, on the model's device.

    Args:
        k: How many of the largest eigenvalues to find.
        curvature: ``"gauss_newton"`` leaves out the model's own curvature.
        smallest: Also find the smallest eigenvalue: the most negative one.
        trace_probes: Random vectors for the trace, one product each. 0 skips it.
        density_probes: Random vectors for the density, 24 products each. They also reveal
            repeated eigenvalues, which Lanczos alone finds once. 0 skips it.
        halves: Also report how far the top eigenvalue differs between two halves of the data.
        tolerance: Lanczos stops when each residual is this share of its eigenvalue.
        max_products: Or after this many products, with a note.
        memory_gb: For the Lanczos basis and for graphs kept between products, half each.
        parameters: Names, globs or module types. Defaults to the trainable ones.
    """

    k: int = 5
    curvature: CurvatureName = "hessian"
    smallest: bool = True
    trace_probes: int = 16
    density_probes: int = 3
    halves: bool = False
    tolerance: float = 1e-3
    max_products: int = 150
    memory_gb: float = 2.0

    incidental = (
        "smallest",
        "trace_probes",
        "density_probes",
        "halves",
        "max_products",
        "memory_gb",
    )

    def check_settings(self) -> None:
        probes = self.trace_probes, self.density_probes
        check_settings(self.k, *probes, self.tolerance, self.max_products, self.memory_gb)
        is_known = self.curvature in get_args(CurvatureName)
        require("curvature", self.curvature, is_known, "'hessian' or 'gauss_newton'")
        self.smallest = self.smallest and self.curvature == "hessian"  # or it is about zero

    def prepare(self) -> str:
        description = super().prepare()
        if self.k > self.size:
            raise SetupError(f"{self.label} has k={self.k} for {self.size} weights. Lower k.")
        return f"{description}; top {self.k}" + "; Gauss-Newton" * (self.curvature != "hessian")

    def metric_names(self, group: Group) -> list[str]:
        names = [f"top_{rank}" for rank in range(2, self.k + 1)]
        names += ["min"] * self.smallest + ["trace", "trace_stderr"] * bool(self.trace_probes)
        names += ["top_spread"] * self.halves
        return [f"hessian_{name}" for name in ("top", *names)]

    def collect(self, shared: SharedPass) -> None:
        shared.request(JointReadings, self._measure)

    def compute(self, shared: SharedPass) -> Readings:
        yield from shared.result(JointReadings, self._measure).readings

    def _measure(self, group: Group, ranks: Ranks) -> Readings:
        names, memory = self.weight_names, self.memory_gb * GIB / 2
        curvature = CurvatureOf(self.model, group.name, names, self.curvature, memory, ranks)
        with progress(f"{self.label} of {group.name}", "product", shown=is_first_rank()) as tick:
            (found, spread), method = curvature.apply(partial(self._decompose, group, tick))
        note = method and _INEXACT(method=method)
        values = [*found.top, found.smallest, found.trace, found.trace_stderr, spread]
        asked = [with_caveats(value, group, note) for value in values if value is not None]
        yield from zip(self.metric_names(group), asked, strict=True)
        if found.density:
            columns = ("eigenvalue", "density", "stderr")
            yield "hessian_density", {name: getattr(found.density, name) for name in columns}

    def _decompose(
        self,
        group: Group,
        tick: Callable[[int], None],
        landscape: Landscape,
        operator_of: Callable[[Sequence[Part]], Operator],
    ) -> tuple[Eigenspectrum, Estimate | None]:
        def spectrum(parts: Sequence[Part], in_full: bool) -> Eigenspectrum:
            operator = operator_of(parts)

            def product(vector: Tensor) -> Tensor:
                tick(1)
                return operator(vector)

            return hessian_spectrum(
                product,
                torch.empty(landscape.size, dtype=landscape.dtype, device=landscape.device),
                k=self.k if in_full else 1,
                smallest=self.smallest and in_full,
                trace_probes=self.trace_probes * in_full,
                density_probes=self.density_probes * in_full,
                tolerance=self.tolerance,
                max_products=self.max_products,
                memory_gb=self.memory_gb / 2,
                seed=self.model.spec.seed,
                space=space_of(landscape),
            )

        spread = None
        if self.halves and (halves := _halves(landscape.examples, not group.is_separable)):
            first, second = (spectrum(half, in_full=False).top[0] for half in halves)
            spread = Estimate(abs(first - second), first.note or second.note)
        elif self.halves:
            spread = Estimate.gap(_ONE_BATCH())
        return spectrum(landscape.whole, in_full=True), spread


def _halves(examples: Sequence[int], coupled: bool) -> list[list[Part]]:
    """Splits the data by alternate examples, or micro-batches if the loss needs those whole."""
    halves: list[list[Part]] = [[], []]
    for index, count in enumerate(examples):
        if coupled:
            halves[index % 2].append(Part(index))
            continue
        for first in range(min(2, count)):
            halves[(index + first) % 2].append(Part(index, tuple(range(first, count, 2))))
    return halves if all(halves) else []
