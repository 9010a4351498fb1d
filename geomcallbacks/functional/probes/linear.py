"""Linear probes: what a linear map can read from a representation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomcallbacks.notes import NoteKind

from ..estimate import MORE_EXAMPLES, Estimate
from ..tensors import NOT_FINITE, as_float64, on_cpu, require_finite
from .logistic import LogisticFits, solve

_FEW_TEST_ROWS = 30
_WIDE = 256
# Entries in one batch of probes. On a CPU they should stay in the cache.
_TOGETHER = {"cpu": 1_200_000}
_TOGETHER_ELSEWHERE = 2**27
VARIED_TARGETS = "Use examples whose targets differ."
_FEW_ROWS = NoteKind("few_rows", "scored on only {rows} rows", MORE_EXAMPLES)
_ONE_CLASS = NoteKind("one_class", "the training rows hold a single class", VARIED_TARGETS)
_CONSTANT = NoteKind("undefined_r2", "the targets are constant, so R² is undefined", VARIED_TARGETS)
_UNCONVERGED = NoteKind(
    "probe_unconverged", "the probe did not converge", "Raise LinearProbe's l2."
)


class Probe(NamedTuple):
    """Holds ``(rows, columns)`` features to fit and to score on, and the labels to fit."""

    train: Tensor
    test: Tensor
    labels: Tensor
    l2: float = 1.0


def usual_l2(width: int) -> float:
    """Returns the default penalty. On a wide layer, 1 overfits and converges slowly."""
    return 1.0 if width <= _WIDE else width / 5


@torch.inference_mode()
def probe_scores(probes: Sequence[Probe], test_labels: Tensor) -> list[Estimate]:
    """Returns the accuracy of logistic regression, or for real labels the R² of ridge regression.

    Both minimise the summed loss plus ``l2 / 2`` times the squared weights, like scikit-learn's
    ``LogisticRegression(C=1 / l2)`` and ``Ridge(alpha=l2)`` after a ``StandardScaler``.
    Every probe has the same classes among its labels. Features that aren't finite give a gap.
    """
    batches = list(_batches(probes))
    together = [_ProbeBatch([probes[index] for index in batch]) for batch in batches]
    found = (_regress if test_labels.is_floating_point() else _classify)(together, test_labels)
    are_finite = torch.cat(on_cpu([each.is_finite for each in together])).tolist()
    order = (index for batch in batches for index in batch)
    scores = dict(zip(order, zip(found, are_finite, strict=True), strict=True))
    few = few_rows_note(len(test_labels))
    return [
        Estimate(score, score.note, few)
        if is_finite
        else Estimate.gap(NOT_FINITE(what="The activations"))
        for score, is_finite in map(scores.__getitem__, range(len(probes)))
    ]


class _ProbeBatch:
    """Holds probes of one shape, standardised, as ``(probes, columns, rows)``."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self.l2, self.labels = probes[0].l2, torch.stack([probe.labels for probe in probes])
        train = torch.stack([probe.train.detach() for probe in probes])
        test = torch.stack([probe.test.detach() for probe in probes])
        wide = torch.promote_types(train.dtype, torch.float32)
        train, test = train.to(wide), test.to(wide)
        mean = train.mean(1, keepdim=True)
        train, test = train.sub_(mean), test.sub_(mean)
        spread = torch.stack([each.square().mean(0, keepdim=True) for each in train]).sqrt_()
        self.is_finite = (spread.sum((1, 2)) + test.sum((1, 2))).isfinite()
        # Scaling up a feature that is constant but for rounding would make noise a signal.
        scale = (1 / spread).where(spread > 1e-6 * mean.abs(), 0)
        self.train, self.test = (x.mul_(scale).nan_to_num_(0, 0, 0).mT for x in (train, test))


def _batches(probes: Sequence[Probe]) -> Iterator[list[int]]:
    alike = defaultdict(list)
    for index, (train, test, _, l2) in enumerate(probes):
        if l2 <= 0:
            raise ValueError(f"l2 must be positive, not {l2}.")
        if len(train) < 2 or not len(test):
            raise ValueError(
                f"A probe needs rows to fit and to score, but has {len(train)} and {len(test)}. "
                "Use more examples."
            )
        alike[train.numel(), train.device, l2].append(index)
    for (entries, device, _), indices in alike.items():
        size = max(1, _TOGETHER.get(device.type, _TOGETHER_ELSEWHERE) // max(1, entries))
        yield from (indices[start : start + size] for start in range(0, len(indices), size))


def _classify(batches: Sequence[_ProbeBatch], test_labels: Tensor) -> list[Estimate]:
    classes = batches[0].labels.cpu().unique()
    fits = []
    for each in batches:
        y = torch.searchsorted(classes, each.labels.cpu()).to(each.train.device)
        fits.append(LogisticFits(each.train.float(), y, len(classes), each.l2))
    solve(fits)
    answers = [f.logits(each.test.float()).max(1)[1] for f, each in zip(fits, batches, strict=True)]
    shares = (classes[torch.cat(on_cpu(answers))] == test_labels.cpu()).double().mean(1)
    single = _ONE_CLASS() if len(classes) < 2 else None
    return [
        Estimate(share, None if converged else _UNCONVERGED(), single)
        for share, converged in zip(
            shares.numpy(), (done for each in fits for done in each.converged), strict=True
        )
    ]


def _regress(batches: Sequence[_ProbeBatch], test_labels: Tensor) -> list[Estimate]:
    predictions = []
    for each in batches:
        train, test = as_float64(each.train), as_float64(each.test)
        y = as_float64(each.labels).reshape(*each.labels.shape[:2], -1).to(train.device)
        mean = y.mean(1, keepdim=True)
        if train.shape[1] <= train.shape[2]:
            weights = _solved(train @ train.mT, each.l2, train @ (y - mean))
        else:
            weights = train @ _solved(train.mT @ train, each.l2, y - mean)
        predictions.append(test.mT @ weights + mean)
    targets = test_labels.cpu().reshape(len(test_labels), -1)
    return [r_squared(each, targets) for each in torch.cat(on_cpu(predictions))]


def _solved(gram: Tensor, l2: float, right: Tensor) -> Tensor:
    gram.diagonal(dim1=1, dim2=2).add_(l2)
    return torch.linalg.solve_ex(gram, right)[0]


def few_rows_note(rows: int) -> str | None:
    return _FEW_ROWS(rows=rows) if rows < _FEW_TEST_ROWS else None


def r_squared(predictions: Tensor, targets: Tensor) -> Estimate:
    """Returns one minus the squared error over the targets' variance, summed over outputs."""
    predictions, targets = as_float64(predictions), as_float64(targets)
    require_finite(predictions, "The predictions")
    total = float((targets - targets.mean(0)).square().sum())
    if total == 0:
        return Estimate.gap(_CONSTANT())
    return Estimate(1 - float((predictions - targets).square().sum()) / total)


def probe_accuracy(
    train_z: Tensor, train_y: Tensor, test_z: Tensor, test_y: Tensor, *, l2: float = 1.0
) -> Estimate:
    """Returns the test accuracy of logistic regression on ``(rows, columns)`` features.

    Examples:
        >>> z = torch.linspace(-1, 1, 100)[:, None]
        >>> y = (z[:, 0].abs() > 0.5).long()
        >>> probe_accuracy(z[::2].abs(), y[::2], z[1::2].abs(), y[1::2])
        1.0
    """
    return _single(Probe(train_z, test_z, train_y.long(), l2), test_y.long())


def probe_r2(
    train_z: Tensor, train_y: Tensor, test_z: Tensor, test_y: Tensor, *, l2: float = 1.0
) -> Estimate:
    """Returns the test R² of ridge regression from ``(rows, columns)`` features to real targets."""
    return _single(Probe(train_z, test_z, train_y, l2), as_float64(test_y))


def _single(probe: Probe, test_labels: Tensor) -> Estimate:
    for rows in (probe.train, probe.test):
        require_finite(rows, "The activations")
    return probe_scores([probe], test_labels)[0]
