"""How evenly a representation spreads, whatever its directions are used for."""

from torch import Tensor

from geomcallbacks.notes import NoteKind

from .estimate import MORE_ROWS, Estimate
from .spectrum import Spectrum, spectrum_of

_CONSTANT = NoteKind(
    "constant_activations", "the activations are all the same", "Check whether the model has died."
)
_ONE_COLUMN = NoteKind("one_column", "there is a single column", "Choose a wider layer.")
_READS_LOW = NoteKind("reads_low", "reads low, with {rows} rows for {columns} columns", MORE_ROWS)
_UNSTEADY = NoteKind(
    "depends_on_rows", "depends on the sample count ({rows} rows for {columns} columns)", MORE_ROWS
)
_TOO_WIDE = NoteKind(
    "too_wide",
    "the layer is too wide for its smallest singular value to be found",
    "Read its isotropy, or choose a narrower layer.",
)


def top_direction_share(z: Tensor | Spectrum) -> Estimate:
    """Returns the share of the variance that lies along the first principal component.

    Examples:
        >>> import torch
        >>> round(top_direction_share(torch.tensor([[2.0, 0], [-2, 0], [0, 1], [0, -1]])), 6)
        0.8
    """
    found = spectrum_of(z, centered=True)
    if not len(found.resolved):
        return Estimate.gap(_CONSTANT())
    variances = found.values.square()
    return Estimate(float(variances[0] / variances.sum()))


def isotropy(z: Tensor | Spectrum) -> Estimate:
    """Returns how evenly the variance is spread over directions, from 0 to 1.

    It is ``(P - 1) / (columns - 1)``, where ``P = (Σλ)² / Σλ²`` over the covariance's eigenvalues.
    It is 1 if all directions vary alike, and 0 if only one varies.

    Examples:
        >>> import torch
        >>> round(isotropy(torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])), 6)
        1.0
    """
    found = spectrum_of(z, centered=True)
    if not len(found.resolved) or found.columns < 2:
        return Estimate.gap(_CONSTANT() if found.columns > 1 else _ONE_COLUMN())
    variances = found.values.square()
    participation = float(variances.sum().square() / variances.square().sum())
    # Sampling adds about 1 / rows to the reciprocal of the participation ratio.
    low = participation > found.rows / 10
    note = _READS_LOW(rows=found.rows, columns=found.columns) if low else None
    return Estimate((participation - 1) / (found.columns - 1), note, found.note)


def condition_number(z: Tensor | Spectrum) -> Estimate:
    """Returns the centred rows' largest singular value over the smallest above rounding noise.

    Examples:
        >>> import torch
        >>> round(condition_number(torch.tensor([[4.0, 0], [-4, 0], [0, 1], [0, -1]])), 6)
        4.0
    """
    found = spectrum_of(z, centered=True)
    if not len(values := found.resolved):
        return Estimate.gap(_CONSTANT())
    if found.note:
        return Estimate.gap(_TOO_WIDE())
    note = None
    if found.rows < 2 * len(values):
        note = _UNSTEADY(rows=found.rows, columns=found.columns)
    return Estimate(float(values[0] / values[-1]), note)
