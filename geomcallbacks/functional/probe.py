"""Linear probes: what a linear map can read from a representation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .estimate import Estimate
from .logistic import fit_logistic
from .precision import as_float64, require_finite

_FEW_TEST_ROWS = 30
_INTERCEPT_PENALTY = 1e-6  # only to keep the optimum unique


@dataclass(frozen=True)
class ProbeResult:
    """A probe's score on the test rows, and its weights on the standardised features."""

    score: Estimate
    weights: Tensor


class ProbeFeatures:
    """Train and test rows, standardised and decorrelated once for any number of probes.

    Both probes minimise the summed loss plus ``l2 / 2`` times the squared weights, like
    scikit-learn's ``LogisticRegression(C=1 / l2)`` and ``Ridge(alpha=l2)`` after a
    ``StandardScaler``.
    """

    def __init__(self, train: Tensor, test: Tensor, *, l2: float = 1.0) -> None:
        if l2 <= 0:
            raise ValueError(f"l2 must be positive, not {l2}.")
        if len(train) < 2 or not len(test):
            raise ValueError(
                f"A probe needs rows to fit and to score, but has {len(train)} and {len(test)}. "
                "Use more examples."
            )
        train, test = as_float64(train), as_float64(test)
        for rows in (train, test):
            require_finite(rows, "The activations")
        mean, spread = train.mean(0), train.std(0, correction=0)
        # Scaling up a feature that is constant but for rounding would make noise a signal.
        spread = spread.where(spread > 1e-6 * mean.abs(), 1)
        train, test = (train - mean) / spread, (test - mean) / spread
        self._variances, self._basis = principal_axes(train)
        self._train, self._test = train @ self._basis, test @ self._basis
        self._l2 = l2

    def classify(self, train_y: Tensor, test_y: Tensor, start: Tensor | None = None) -> ProbeResult:
        """Logistic regression and its accuracy. ``start`` is an earlier result's ``weights``."""
        classes, y = train_y.to(self._train.device).unique(return_inverse=True)
        x, test_x = pad(self._train, (0, 1), value=1), pad(self._test, (0, 1), value=1)
        penalty = x.new_full((x.shape[1], 1), self._l2)
        penalty[-1] = _INTERCEPT_PENALTY
        if start is None:
            start = x.new_zeros(len(self._basis) + 1, len(classes))
        w, converged = fit_logistic(
            x, y, penalty, torch.cat([self._basis.T @ start[:-1], start[-1:]])
        )
        correct = classes[(test_x @ w).argmax(1)] == test_y.to(x.device)
        score = Estimate(
            float(correct.double().mean()),
            None if converged else "the probe did not converge",
            "the training rows hold a single class" if len(classes) < 2 else None,
            few_rows_note(len(self._test)),
        )
        return ProbeResult(score, torch.cat([self._basis @ w[:-1], w[-1:]]))

    def regress(self, train_y: Tensor, test_y: Tensor) -> ProbeResult:
        """Ridge regression and its R², with the outputs weighted by their variance."""
        train_y, test_y = (
            as_float64(y).reshape(len(y), -1).to(self._train.device) for y in (train_y, test_y)
        )
        mean = train_y.mean(0)
        w = self._train.T @ (train_y - mean) / (self._variances[:, None] + self._l2)
        score = r_squared(self._test @ w + mean, test_y)
        return ProbeResult(
            Estimate(score, score.note, few_rows_note(len(self._test))),
            torch.cat([self._basis @ w, mean[None]]),
        )


def few_rows_note(rows: int) -> str | None:
    return f"scored on only {rows} rows" if rows < _FEW_TEST_ROWS else None


def principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The non-zero eigenvalues of ``xᵀx`` and their axes, in whose span the optimum lies."""
    wide = x.shape[0] < x.shape[1]
    values, vectors = torch.linalg.eigh(x @ x.T if wide else x.T @ x)
    kept = values > 1e-12 * values[-1]
    values, vectors = values[kept], vectors[:, kept]
    return values, x.T @ vectors / values.sqrt() if wide else vectors


def r_squared(predictions: Tensor, targets: Tensor) -> Estimate:
    """One minus the squared error over the targets' variance, summed over outputs."""
    predictions, targets = as_float64(predictions), as_float64(targets)
    require_finite(predictions, "The predictions")
    total = float((targets - targets.mean(0)).square().sum())
    if total == 0:
        return Estimate.gap("the targets are constant, so R² is undefined")
    return Estimate(1 - float((predictions - targets).square().sum()) / total)


def probe_accuracy(
    train_z: Tensor, train_y: Tensor, test_z: Tensor, test_y: Tensor, *, l2: float = 1.0
) -> Estimate:
    """The test accuracy of logistic regression from ``(rows, columns)`` features to classes.

    >>> z = torch.linspace(-1, 1, 100)[:, None]
    >>> y = (z[:, 0].abs() > 0.5).long()
    >>> probe_accuracy(z[::2].abs(), y[::2], z[1::2].abs(), y[1::2])
    1.0
    """
    return ProbeFeatures(train_z, test_z, l2=l2).classify(train_y, test_y).score


def probe_r2(
    train_z: Tensor, train_y: Tensor, test_z: Tensor, test_y: Tensor, *, l2: float = 1.0
) -> Estimate:
    """The test R² of ridge regression from ``(rows, columns)`` features to real targets."""
    return ProbeFeatures(train_z, test_z, l2=l2).regress(train_y, test_y).score
