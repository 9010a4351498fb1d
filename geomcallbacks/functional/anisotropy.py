"""How evenly a representation spreads, whatever its directions are used for."""

from torch import Tensor

from .estimate import Estimate
from .spectrum import Spectrum, spectrum_of

_NO_VARIATION = "the activations are all the same"


def isotropy(z: Tensor | Spectrum) -> Estimate:
    """How evenly the variance is spread over directions, from 0 to 1.

    It is ``(P - 1) / (columns - 1)``, where ``P = (Σλ)² / Σλ²`` over the covariance's eigenvalues.
    It is 1 if all directions vary alike, and 0 if only one varies.

    Examples:
        >>> import torch
        >>> round(isotropy(torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])), 6)
        1.0
    """
    found = spectrum_of(z, centered=True)
    if not len(found.resolved) or found.columns < 2:
        return Estimate.gap(_NO_VARIATION if found.columns > 1 else "there is a single column")
    variances = found.values.square()
    participation = float(variances.sum().square() / variances.square().sum())
    # Sampling adds about 1 / rows to the reciprocal of the participation ratio.
    low = participation > found.rows / 10
    note = f"reads low, with {found.rows} rows for {found.columns} columns" if low else None
    return Estimate((participation - 1) / (found.columns - 1), note, found.note)


def condition_number(z: Tensor | Spectrum) -> Estimate:
    """The largest singular value of the centred rows over the smallest above rounding noise.

    Examples:
        >>> import torch
        >>> round(condition_number(torch.tensor([[4.0, 0], [-4, 0], [0, 1], [0, -1]])), 6)
        4.0
    """
    found = spectrum_of(z, centered=True)
    if not len(values := found.resolved):
        return Estimate.gap(_NO_VARIATION)
    if found.note:
        return Estimate.gap("the layer is too wide for its smallest singular value to be found")
    note = None
    if found.rows < 2 * len(values):
        note = f"depends on the sample count ({found.rows} rows for {found.columns} columns)"
    return Estimate(float(values[0] / values[-1]), note)
