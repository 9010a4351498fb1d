"""The measured figures as the docs give them: ``python -m forecasting.tables``."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .results import RESULTS

Measured = Mapping[str, Any]

_PROBABILITIES = {
    "Cases": ("cases", ","),
    "Reached": ("acquired", ","),
    "Brier score": ("brier", ".3f"),
    "Calibration error": ("calibration_error", ".3f"),
    "Step in interval": ("coverage", ".0%"),
    "Final value in interval": ("final_coverage", ".0%"),
}
_ALARMS = {
    "Precursors right": ("precision", ".1%"),
    "Announced in time": ("recall", ".1%"),
    "Successes called stalled": ("false_stalls", ".1%"),
    "Failures' steps saved": ("steps_saved", ".1%"),
}
_BASELINES = {"Brier score": ("brier", ".3f"), "Families where ours is lower": ("beaten in", ".0%")}
_ADAPTING = {
    "Kept": ("adapted", ""),
    "The 20, before": ("before", ".3f"),
    "The 20, attempt left out": ("left out", ".3f"),
    "The others, before": ("others before", ".3f"),
    "The others, after": ("others after", ".3f"),
}
_PRUNING = {
    "Steps spent": ("steps", ".1%"),
    "Accuracy below the sweep's best": ("shortfall", ".4f"),
    "Found the best": ("found best", ".0%"),
}


def headline(measured: Measured) -> list[str]:
    """Returns the phrases in which the README gives the figures."""
    corpus, scores = measured["corpus"], measured["backtest"]["The suite"]
    return [
        f"{corpus['own runs']} runs of {corpus['own families']} task families",
        f"Brier score is {scores['brier']:.3f}",
        f"{measured['baselines']['a fitted curve']['brier']:.3f} for a fitted curve",
        f'{scores["precision"]:.0%} of its "will succeed" alarms',
        f"announce {scores['recall']:.0%} of",
        f"gives up on {scores['false_stalls']:.1%} of",
        f"saves {scores['steps_saved']:.0%} of",
    ]


def tables(measured: Measured) -> Iterator[str]:
    yield _table(measured["backtest"], _PROBABILITIES)
    baselines = {k.capitalize(): v for k, v in measured["baselines"].items() if isinstance(v, dict)}
    yield _table(baselines, _BASELINES)
    yield _table(measured["backtest"], _ALARMS)
    spans = measured["intervals"]
    named = {"Brier score": ("brier", ".3f"), **_ALARMS}
    row = [" to ".join(format(end, form) for end in spans[field]) for field, form in named.values()]
    yield _lines(["", *named], [["The suite", *row]])
    yield _table(measured["schedules"], named)
    signals = measured["signals"].items()
    rows = ([name, "{:.2f} ({:.2f} to {:.2f})".format(*ratio)] for name, ratio in signals)
    yield _lines(["Added", "Brier score, relative"], rows)
    yield _table(measured["rebounds"], {"Tasks": ("tasks", ","), "Acquired": ("acquired", ".0%")})
    yield _table(
        {k.removeprefix("deepobs_"): v for k, v in measured["adapting"].items()}, _ADAPTING
    )
    by_sweeps = measured["pruning"].items()
    yield _table({f"{k}: {name}": v for k, each in by_sweeps for name, v in each.items()}, _PRUNING)


def _table(rows: Measured, columns: Mapping[str, tuple[str, str]]) -> str:
    cells = (
        [name, *(format(row[field], form) for field, form in columns.values())]
        for name, row in rows.items()
    )
    return _lines(["", *columns], cells)


def _lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    results = json.loads(RESULTS.read_bytes())
    print(*headline(results), *tables(results), sep="\n\n")
