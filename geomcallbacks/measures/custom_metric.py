"""The collector for a torchmetrics Metric of the user's choice."""

from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot
from torchmetrics import Metric

from geomcallbacks.errors import SetupError
from geomcallbacks.model.bound import Group, Subject
from geomcallbacks.model.data.targets import IGNORE, aligned_logits
from geomcallbacks.model.objective import MicroBatch

from .shared_pass import Collector


class CustomMetric(Collector):
    """Updates two private copies of a metric: with the model's output, and a constant guess."""

    def __init__(self, subject: Subject, group: Group, metric: Metric) -> None:
        super().__init__(subject, group)
        self._model, self._guess = _private_copy(metric), _private_copy(metric)
        self._binary = type(metric).__name__.startswith("Binary")
        self._by_sequence = type(metric).__name__ == "Perplexity"
        targets = group.targets
        assert targets is not None
        if targets.is_floating_point():
            self._constant = targets.flatten(0, 1).nanmean(0)
        else:
            self._constant = targets[targets != IGNORE].mode().values

    def score(self, batch: MicroBatch, output: Any) -> None:
        assert batch.targets is not None
        logits, targets = aligned_logits(output, batch.targets).float(), batch.targets
        scored = ~targets.isnan().any(-1) if targets.is_floating_point() else targets != IGNORE
        logits, targets = logits[scored], targets[scored]
        if not len(targets):
            return
        constant = self._constant.to(logits.device)
        if not targets.is_floating_point():
            columns = logits.shape[-1]
            constant = 2.0 * one_hot(constant, max(2, columns))[-columns:] - 1
        for metric, given in ((self._model, logits), (self._guess, constant.expand_as(logits))):
            metric.to(logits.device).update(*self._arguments(given, targets))

    def _arguments(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self._by_sequence:
            return logits[None], targets[None]
        if self._binary:  # torchmetrics would guess from their range whether these are logits
            odds = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            return odds.sigmoid(), targets.flatten().long()
        if targets.is_floating_point():
            return logits.squeeze(-1), targets.squeeze(-1)
        return logits.softmax(-1), targets

    def state(self) -> Any:
        return [m.metric_state if m.update_called else None for m in (self._model, self._guess)]

    def merge(self, state: Any) -> None:
        for metric, incoming in zip((self._model, self._guess), state, strict=True):
            if incoming is not None:
                metric.cpu().merge_state(incoming)

    def value(self) -> float:
        return _scalar(self._model)

    def chance(self) -> float:
        return _scalar(self._guess)


def _private_copy(metric: Metric) -> Metric:
    copy = metric.clone()
    copy.reset()
    copy.sync_on_compute = copy._to_sync = False  # only the first rank computes
    return copy


def _scalar(metric: Metric) -> float:
    value = metric.compute()
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise SetupError(
            f"{type(metric).__name__} must give one number. Choose an average, such as "
            "average='macro'."
        )
    return float(value)
