"""Aligned tables for the terminal."""

from collections.abc import Sequence

from geomcallbacks.detection.forecast import Forecast
from geomcallbacks.detection.summary import GroupSummary


def format_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligns columns, the first ``left`` of them to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def closing_table(summaries: Sequence[GroupSummary]) -> str:
    header = ("group", "phase", "floor", "at", "collapse", "recovery", "acquired", "gap", "outlook")
    rows = [
        (
            each.group,
            f"{each.phase}, stalled" if each.stalled else each.phase,
            "-" if each.floor is None else f"{each.floor:.3g}",
            *map(_step, (each.floor_step, each.collapse, each.recovery, each.acquired, each.gap)),
            each.difficulty or _outlook(each.forecast),
        )
        for each in summaries
    ]
    return format_table([header, *rows], left=2)


def _outlook(forecast: Forecast | None) -> str:
    if forecast is None or forecast.probability is None:
        return "-"
    return f"{forecast.probability:.0%} by the horizon"


def _step(step: int | None) -> str:
    return "-" if step is None else str(step)
