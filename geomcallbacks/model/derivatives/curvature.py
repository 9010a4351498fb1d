"""Choosing a way to multiply by the curvature that is right for this model."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor

from geomcallbacks.errors import SetupError

from ..bound import BoundModel
from ..parallel.ranks import Ranks
from .landscape import Landscape, Part, landscape_of
from .products import (
    Curvature,
    DifferenceProduct,
    GaussNewtonProduct,
    HessianProduct,
    NoSecondDerivativeError,
)

CurvatureName = Literal["hessian", "gauss_newton"]
Operator = Callable[[Tensor], Tensor]
T = TypeVar("T")
Use = Callable[[Landscape, Callable[[Sequence[Part]], Operator]], T]
"""Gets the landscape, and a way to make the operator of some parts of the data."""

_RADII = [10.0**power for power in range(-10, -1)]  # relative to the weights' norm
_GOOD_ENOUGH, _USELESS = 1e-5, 1e-2


class _UncheckedError(Exception):
    """Signals custom autograd functions that have to be checked, and names them."""


@dataclass(frozen=True)
class CurvatureOf:
    """Gives exact products where second derivatives exist, and finite differences elsewhere."""

    model: BoundModel
    group: str
    parameters: Sequence[str]
    kind: CurvatureName
    memory: float
    ranks: Ranks

    def apply(self, use: Use[T]) -> tuple[T, str | None]:
        """Returns what ``use`` returns, with a note if the products are not exact."""
        try:
            try:
                return self._exactly(use, trusting=False), None
            except _UncheckedError as unchecked:
                self._cross_check(str(unchecked))
            return self._exactly(use, trusting=True), None
        except NoSecondDerivativeError as error:
            culprit = str(error)
        if self.kind == "gauss_newton":
            raise SetupError(
                f"The Gauss-Newton matrix needs a second derivative of {culprit}, which has none. "
                "Use curvature='hessian', which can take finite differences."
            )
        return self._by_differences(use, culprit)

    def _exactly(self, use: Use[T], trusting: bool) -> T:
        kind = HessianProduct if self.kind == "hessian" else GaussNewtonProduct

        def operator(parts: Sequence[Part]) -> Operator:
            product = kind(landscape, parts, self.memory)

            def multiply(vector: Tensor) -> Tensor:
                image = product(vector)
                if product.custom and not trusting:
                    raise _UncheckedError(", ".join(sorted(product.custom)))
                return image

            return multiply

        with self._landscape(torch.float32) as landscape:
            return use(landscape, operator)

    def _cross_check(self, names: str) -> None:
        with self._landscape(self._finest()) as landscape:
            _, error, expected = _best_radius(landscape, names)
            found = HessianProduct(landscape, [Part(0)], 0)(_direction(landscape))
            if _disagreement(landscape, found, expected) > max(3 * error, 10 * _GOOD_ENOUGH):
                raise NoSecondDerivativeError(names)

    def _by_differences(self, use: Use[T], culprit: str) -> tuple[T, str]:
        with self._landscape(self._finest()) as landscape:
            radius, error, _ = _best_radius(landscape, culprit)

            def operator(parts: Sequence[Part]) -> Curvature:
                return DifferenceProduct(landscape, parts, radius)

            result = use(landscape, operator)
        accuracy = f"good to about {max(error, _GOOD_ENOUGH):.0e}"
        return result, f"from finite differences ({accuracy}): no exact product for {culprit}"

    def _finest(self) -> torch.dtype:
        """Returns float64, unless the model or the device insists on less."""
        try:
            with self._landscape(torch.float64) as found:
                found.loss_and_grad(Part(0))
        except (RuntimeError, TypeError):
            return torch.float32
        return torch.float64

    def _landscape(self, least: torch.dtype) -> AbstractContextManager[Landscape]:
        return landscape_of(self.model, self.group, self.parameters, least, self.ranks)


def _best_radius(landscape: Landscape, culprit: str) -> tuple[float, float, Tensor]:
    """Returns the radius with the steadiest differences, their relative error, and one product.

    Too near, rounding takes over. Too far, the curvature changes or a ReLU flips.
    """
    scale, direction = 1 + landscape.norm(landscape.center), _direction(landscape)
    radii = [scale * r for r in _RADII if r > 50 * torch.finfo(landscape.dtype).eps]
    images = ((r, DifferenceProduct(landscape, [Part(0)], r)(direction)) for r in radii)
    best = (0.0, math.inf, direction)
    for (radius, image), (_, further) in itertools.pairwise(images):
        # A step that rounding swallows gives zero, which is right only if all steps do.
        if not landscape.norm(further) and radius < radii[-2]:
            continue
        if (error := _disagreement(landscape, image, further)) < best[1]:
            best = (radius, error, image)
        if error < _GOOD_ENOUGH:
            break
    if best[1] > _USELESS:
        raise SetupError(
            f"The second derivative of {culprit} is missing or can't be checked, and finite "
            "differences of this model's gradient are too noisy. Replace the operation, or choose "
            "parameters=[...] that come after it."
        )
    return best


def _direction(landscape: Landscape) -> Tensor:
    seed = landscape.model.spec.seed + (landscape.comm.rank if landscape.gathering else 0)
    generator = torch.Generator(landscape.device).manual_seed(seed)
    return torch.empty_like(landscape.center).normal_(generator=generator)


def _disagreement(landscape: Landscape, found: Tensor, expected: Tensor) -> float:
    return landscape.norm(found - expected) / max(landscape.norm(expected), 1e-300)
