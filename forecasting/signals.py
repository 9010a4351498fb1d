"""What each recorded signal adds on left-out families: ``python -m forecasting.signals``.

One fit reads them all, and is shown accuracy and loss with one more signal at a time.
"""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from geomcallbacks.detection import replay
from geomcallbacks.detection.backtest import spot_checked
from geomcallbacks.detection.forecast.features import SOURCES
from geomcallbacks.detection.forecast.model import Forecaster
from geomcallbacks.detection.forecast.scoring import outcomes
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, PROBES, SIGNAL, TRAINING_SCORES
from geomcallbacks.detection.stages import Floats

from .cases import answered
from .corpus import Series, load_corpus, scored_part
from .folds import folds_of
from .method import cross_fitted, lessons_of
from .results import record

_SPECTRUM = (SIGNAL, "rankme_first", "rankme_covariance", "alpha_req", "top_share")
_CANDIDATES = {
    "Probe and ridge": PROBES,
    "Training accuracy and loss": TRAINING_SCORES,
    "RankMe": [SIGNAL],
    "RankMe and the centred spectrum": _SPECTRUM,
    "Label alignment": ["label_alignment"],
    "Right class's probability and rank, exact match": [
        *("target_probability", "target_rank", "sequence_accuracy")
    ],
    "Learning rate, so far and ahead": ["learning_rate", "learning_rate_ahead"],
    "Weight norm": ["weight_norm"],
}


def rebounds(corpus: Sequence[Series]) -> dict[str, dict[str, float]]:
    """Counts how often a task is acquired after RankMe dips and recovers, the papers' precursor."""
    came: dict[str, list[bool]] = {"RankMe dipped and recovered": [], "All tasks": []}
    for series in (each for each in scored_part(corpus) if SIGNAL in each.columns):
        signal, behavior = series.columns[SIGNAL], series.columns[BEHAVIOR]
        kinds = [
            e.kind for e in replay(series.steps, signal, behavior, chance=series.chance).events
        ]
        came["All tasks"].append("acquired" in kinds)
        if "recovery" in itertools.takewhile(lambda kind: kind != "acquired", kinds):
            came["RankMe dipped and recovered"].append("acquired" in kinds)
    return {
        name: {"tasks": len(each), "acquired": sum(each) / len(each)} for name, each in came.items()
    }


def main() -> None:
    corpus = load_corpus()
    lessons, folds = lessons_of(corpus), folds_of(series.family for series in corpus)
    complete = [series for series in corpus if "ridge_r2" in series.columns]
    families = sorted({series.family for series in complete})
    draws = np.random.default_rng(0).integers(len(families), size=(1000, len(families)))

    def errors(fits: Sequence[Forecaster], signals: Collection[str]) -> Floats:
        by_family = {family: fits[fold] for family, fold in folds.items()}
        found = np.zeros(len(families))
        for case in answered(complete, by_family, [LOSS, *signals], answer=spot_checked):
            missed = case.said.probabilities() - outcomes([case.said.task])
            found[families.index(case.family)] += np.square(missed).sum()
        return found

    def relative(new: Floats, old: Floats) -> list[float]:
        """Returns the ratio of the Brier scores, and its 90% interval from resampling families."""
        ratios = new[draws].sum(1) / old[draws].sum(1)
        return [new.sum() / old.sum(), *np.quantile(ratios, [0.05, 0.95])]

    fits = cross_fitted(lessons, folds, sources=list(SOURCES), members=1)
    plain = errors(fits, [])
    found = {name: relative(errors(fits, each), plain) for name, each in _CANDIDATES.items()}
    real = cross_fitted(lessons, folds, sources=list(SOURCES), members=1, synthetic_share=0)
    record(
        rebounds=rebounds(corpus),
        signals=found | {"Synthetic curves in the fit": relative(plain, errors(real, []))},
    )


if __name__ == "__main__":
    main()
