"""Fit the bundled forecaster, and one without each fold: ``python -m forecasting.fit``."""

from dataclasses import asdict, replace
from pathlib import Path

from geomcallbacks.detection.backtest import spot_checked
from geomcallbacks.detection.forecast import model
from geomcallbacks.detection.forecast.scoring import score

from .alarm_levels import boldest_levels
from .cases import answered, said_in
from .corpus import Series, corpus_digest, load_corpus, scored_part
from .folds import FOLDS, folds_of, is_public
from .method import SUITE, cross_fitted, fitted, lessons_of
from .results import FOLD_FITS, record

_SAMPLED = 25  # one series in so many


def fingerprint(forecaster: model.Forecaster, corpus: list[Series]) -> float:
    """Returns a score that moves with any feature. It is on fitted runs, so it shows no skill."""
    sample = corpus[::_SAMPLED]
    by_family = {series.family: forecaster for series in sample}
    return score(
        said_in(answered(sample, by_family, forecaster.sources, answer=spot_checked))
    ).brier


def main() -> None:
    corpus = load_corpus()
    lessons, folds = lessons_of(corpus), folds_of(series.family for series in corpus)
    fits = cross_fitted(lessons, folds)
    own = [series for series in scored_part(corpus) if not is_public(series.family)]
    cases = answered(own, {family: fits[fold] for family, fold in folds.items()}, SUITE)
    FOLD_FITS.mkdir(parents=True, exist_ok=True)
    for fold in FOLDS:  # its alarm levels don't see it either
        levels = boldest_levels(said_in(case for case in cases if folds[case.family] != fold))
        text = replace(fits[fold], calibration=levels).as_text()
        (FOLD_FITS / f"{fold}.json").write_text(text, encoding="utf-8")
    about = f"Fitted by `python -m forecasting.fit` to the corpus {corpus_digest()}."
    bundled = replace(fitted(lessons), calibration=boldest_levels(said_in(cases)), about=about)
    Path(model.__file__).with_name("forecaster.json").write_text(
        bundled.as_text(), encoding="utf-8"
    )
    record(
        fit={
            "corpus": corpus_digest(),
            "forecaster": bundled.identity,
            "levels": asdict(bundled.calibration),
            "fingerprint": fingerprint(bundled, corpus),
        }
    )


if __name__ == "__main__":
    main()
