"""A backtest in plain words: whether to trust the forecast on runs like these."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..stages import Floats
from .baselines import BASELINES, left_out_probabilities
from .scoring import (
    Scores,
    TaskForecasts,
    calibration_error,
    is_scored,
    mean,
    outcomes,
    score,
    scored_steps,
)

_FEWEST_RUNS, _FEWEST_OF_EACH = 8, 2
_FOLDS = 10
_CLEARLY = 1.64  # standard errors
_WELL_CALIBRATED = 0.1
_ALLOWED = {"precursor": 0.1, "stalled": 0.03}  # shares of wrong alarms


@dataclass(frozen=True)
class Rival:
    """A baseline's Brier score, and the standard error of our lead over it, by runs."""

    name: str
    brier: float
    error: float


@dataclass(frozen=True)
class Verdict:
    """Judges scores. ``by_luck`` is a calibration error that right odds would rarely exceed."""

    runs: int
    scores: Scores
    rivals: list[Rival]
    by_luck: float = 0.0

    @classmethod
    def of(cls, cases: Sequence[TaskForecasts]) -> "Verdict":
        cases = [case for case in cases if is_scored(case.task)]
        tasks, scores = [case.task for case in cases], score(cases)
        runs = {run: number for number, run in enumerate(dict.fromkeys(t.run for t in tasks))}
        if math.isnan(scores.brier):
            return cls(len(runs), scores, [])
        came, folds = outcomes(tasks), [runs[task.run] % _FOLDS for task in tasks]
        owners = [runs[task.run] for task in tasks for _ in scored_steps(task)]
        said = np.array([each for case in cases for each in case.probabilities()])
        ours = np.square(said - came)
        stated = {name: left_out_probabilities(b, tasks, folds) for name, b in BASELINES.items()}
        errors = {name: np.square(each - came) for name, each in stated.items()}
        errors["always 50%"] = np.full(len(came), 0.25)
        rivals = [Rival(n, mean(e), _standard_error(e - ours, owners)) for n, e in errors.items()]
        return cls(len(runs), scores, rivals, _calibration_error_by_luck(said, owners))

    def sentences(self) -> Iterator[str]:
        yield self._trust()
        scores = self.scores
        if scores.precursors:
            wrong = round((1 - scores.precision) * scores.precursors)
            yield _alarm(
                "precursor", f"{wrong} of {scores.precursors} were wrong", 1 - scores.precision
            )
        if scores.acquired:
            wrong = round(scores.false_stalls * scores.acquired)
            said = f"it gave up on {wrong} of the {scores.acquired} tasks that succeeded"
            yield _alarm("stalled", said, scores.false_stalls)
        if scores.acquired < scores.cases:
            yield f"Stalls would have saved {scores.steps_saved:.0%} of the failures' steps."

    def _trust(self) -> str:
        scores = self.scores
        if not self.rivals:
            return "Can't tell: every task was acquired almost at once. Try a harder --target."
        best = min(self.rivals, key=lambda rival: rival.brier)
        lead, failed = best.brier - scores.brier, scores.cases - scores.acquired
        if self.runs < _FEWEST_RUNS:
            return f"Can't tell yet: that takes {_FEWEST_RUNS} runs, not {self.runs}."
        if lead < -_CLEARLY * best.error and scores.calibration_error > _WELL_CALIBRATED:
            return f"Don't trust it here: {best.name} does better."
        if scores.calibration_error > max(_WELL_CALIBRATED, self.by_luck):
            off = f"its probabilities were off by {scores.calibration_error:.0%} on average"
            if lead > _CLEARLY * best.error:
                return f"Useful here: it clearly beats the baselines, but {off}."
            return f"Don't trust it here: {off}."
        if min(scores.acquired, failed) < _FEWEST_OF_EACH:
            kind = "fail" if failed < scores.acquired else "succeed"
            return f"Can't tell: too few tasks {kind}. Try a --target that only some of them reach."
        if lead > _CLEARLY * best.error:
            return "Trust it here: it clearly beats the baselines, and shows no clear bias."
        return f"Usable here: it shows no clear bias, but isn't clearly better than {best.name}."


def _alarm(kind: str, record: str, wrong: float) -> str:
    advice = f" Don't stop on {kind} here." if wrong > _ALLOWED[kind] + 1e-9 else ""
    return f"{kind}: {record}.{advice}"


def _calibration_error_by_luck(stated: Floats, owners: Sequence[int]) -> float:
    """Simulates right probabilities. A run's moments share one outcome, and so one draw."""
    draws = np.random.default_rng(0).random((200, max(owners) + 1))[:, owners]
    return float(np.quantile([calibration_error(stated, draw < stated) for draw in draws], 0.9))


def _standard_error(values: Floats, owners: Sequence[int]) -> float:
    """Returns that of the mean, when only values of different owners are independent."""
    return float(np.linalg.norm(np.bincount(owners, values - values.mean())) / len(values))
