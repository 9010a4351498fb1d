"""A torchmetrics Metric of the user's, on private copies."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from geomcallbacks.engine.shared_pass import Collector
from geomcallbacks.errors import SetupError
from geomcallbacks.model import MicroBatch, Ranks
from geomcallbacks.model.task import has_target

_EXACT = (dim_zero_sum, dim_zero_cat, dim_zero_max, dim_zero_min)


@dataclass(eq=False)
class CustomMetric(Collector):
    """Updates two private copies of a metric: with the model's output, and a constant guess."""

    metric: Metric

    def __post_init__(self) -> None:
        metric = self.metric
        self._scored, self._guess = _private_copy(metric), _private_copy(metric)
        self._binary = type(metric).__name__.startswith("Binary")
        self._labels = getattr(metric, "num_labels", None)
        self._by_sequence = type(metric).__name__ == "Perplexity"
        targets = self.group.targets
        assert targets is not None
        if targets.is_floating_point():
            self._constant = targets.flatten(0, 1).nanmean(0)
        else:
            self._constant = targets[has_target(targets)].mode().values

    def score(self, batch: MicroBatch, output: Any) -> None:
        assert batch.targets is not None
        logits, targets = batch.logits(output).float(), batch.targets
        scored = has_target(targets)
        logits, targets = logits[scored], targets[scored]
        if not len(targets):
            return
        constant = self._constant.to(logits.device)
        if not targets.is_floating_point():
            columns = logits.shape[-1]
            constant = 2.0 * one_hot(constant, max(2, columns))[-columns:] - 1
        for metric, given in ((self._scored, logits), (self._guess, constant.expand_as(logits))):
            metric.to(logits.device).update(*self._arguments(given, targets))

    def _arguments(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self._by_sequence:
            return logits[None], targets[None]
        if self._labels:
            return logits.sigmoid().view(-1, self._labels), targets.view(-1, self._labels)
        if self._binary:  # torchmetrics would guess from their range whether these are logits
            odds = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            return odds.sigmoid(), targets.flatten().long()
        if targets.is_floating_point():
            return logits.squeeze(-1), targets.squeeze(-1)
        return logits.softmax(-1), targets

    @property
    def can_merge(self) -> bool:
        metric = self.metric
        adds_up = all(each in _EXACT for each in metric._reductions.values())
        return adds_up and metric.full_state_update is False and not metric.dist_sync_on_step

    def finish(self, ranks: Ranks) -> None:
        """Shows the first rank all the examples, if the metric's states can't be merged."""
        if ranks.size == 1 or self.can_merge:
            return
        metric = self.metric
        self._scored, self._guess = _private_copy(metric), _private_copy(metric)
        if ranks.is_first:
            with self.model.isolated():
                for batch in self.model.micro_batches(self.group.name):
                    self.score(batch, batch.forward())

    def state(self) -> Any:
        return [m.metric_state if m.update_called else None for m in (self._scored, self._guess)]

    def merge(self, state: Any) -> None:
        for metric, incoming in zip((self._scored, self._guess), state, strict=True):
            if incoming is not None:
                metric.cpu().merge_state(incoming)

    def value(self) -> float:
        return _scalar(self._scored)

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
