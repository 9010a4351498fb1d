"""What the forecast is asked on the corpus, and its answers."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from geomcallbacks.detection.backtest import replayed
from geomcallbacks.detection.forecast.finished import FinishedTask
from geomcallbacks.detection.forecast.model import Forecaster
from geomcallbacks.detection.forecast.scoring import TaskForecasts, is_scored
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, Criterion

from .corpus import THRESHOLDS, Series
from .parallel import in_parallel


@dataclass(frozen=True)
class Case:
    family: str
    said: TaskForecasts


def score_tasks(series: Series, signals: Collection[str]) -> list[FinishedTask]:
    """Returns tasks with targets 1/4, 1/2 and 3/4 of the way from chance to 1."""
    columns = {role: each for role, each in series.columns.items() if role in (BEHAVIOR, *signals)}
    return [series.task(Criterion(threshold), columns) for threshold in THRESHOLDS]


def loss_tasks(series: Series, signals: Collection[str]) -> list[FinishedTask]:
    """Returns tasks with targets 1/4, 1/2 and 3/4 of the way from the first loss to 0."""
    losses = series.columns[LOSS]
    columns = {role: each for role, each in series.columns.items() if role in signals}
    levels = [losses[0] * (1 - threshold) for threshold in THRESHOLDS] if losses[0] else []
    criteria = (Criterion(mode="min", target=level) for level in levels)
    return [series.task(criterion, columns | {BEHAVIOR: losses}) for criterion in criteria]


def answered(
    corpus: Iterable[Series],
    forecasters: Mapping[str, Forecaster],
    signals: Collection[str],
    ask: Callable[[Series, Collection[str]], list[FinishedTask]] = score_tasks,
    answer: Callable[[FinishedTask, Forecaster], TaskForecasts] = replayed,
) -> list[Case]:
    """Forecasts the corpus's tasks. ``forecasters`` has one forecaster for each family."""
    asked = [(s.family, task) for s in corpus for task in ask(s, signals) if is_scored(task)]

    def without_task(pair: tuple[str, FinishedTask]) -> TaskForecasts:  # which is slow to send back
        return replace(answer(pair[1], forecasters[pair[0]]), task=replace(pair[1], rows=()))

    answers = zip(asked, in_parallel(without_task, asked), strict=True)
    return [Case(family, replace(said, task=task)) for (family, task), said in answers]


def said_in(cases: Iterable[Case]) -> Sequence[TaskForecasts]:
    return [case.said for case in cases]
