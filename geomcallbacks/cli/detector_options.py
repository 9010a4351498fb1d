"""The detector's settings, as ``replay`` and ``backtest`` both take them."""

import argparse
from typing import Any

from geomcallbacks.detection.settings import BEHAVIOR, LLC, LOSS, SIGNAL
from geomcallbacks.history import History, topics
from geomcallbacks.history.metrics import groups_of

# A role's own metric, and a part of the name of any other column that could play it.
_ROLES = {
    SIGNAL: ("rankme", "rankme"),
    BEHAVIOR: ("heldout_accuracy", "acc"),
    LOSS: ("heldout_loss", None),
}


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--signal", metavar="COLUMN", help="what collapses and recovers (default: rankme)")
    add("--behavior", metavar="COLUMN", help="what has a target (default: heldout_accuracy)")
    add("--loss", metavar="COLUMN", help="a held-out loss, which improves the forecast")
    add("--step", metavar="COLUMN", help="the steps of a CSV file")
    add("--run", help="one of the runs of a W&B export")
    add("--target", type=float, help="the level to reach, in the metric's own unit")
    add("--threshold", type=float, help="or a share of the way from chance to 1 (default: 0.5)")
    add("--chance", type=chance, default="auto", help="default: as measured, else 0")
    add("--patience", type=int, help="default: 3")
    add("--mode", choices=("max", "min"), help="min if the metric must fall to the target")
    add("--forecaster", metavar="FILE", help="from `backtest --fit`, in place of the bundled one")


def chance(text: str) -> float | str:
    return text if text == "auto" else float(text)


def criterion_changes(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("threshold", "patience", "mode", "target")}


def chosen_columns(options: argparse.Namespace, history: History) -> dict[str, str | None]:
    """By role. What is ``None`` is as it was in the live run."""
    chosen = {role: getattr(options, role) for role in _ROLES}
    if history.info(topics.DETECTOR):
        return chosen
    chosen = {role: name or _guess(role, history) for role, name in chosen.items()}
    if not (chosen[SIGNAL] or chosen[BEHAVIOR] or groups_of(LLC, history.keys())):
        raise ValueError(
            "No column looks like RankMe, an accuracy or an LLC. Name one with --signal or "
            f"--behavior. The columns: {', '.join(history.keys()) or 'none'}."
        )
    return chosen


def _guess(role: str, history: History) -> str | None:
    (metric, hint), keys = _ROLES[role], history.keys()
    if metric in history or groups_of(metric, keys):
        return metric
    alike = [key for key in keys if hint and hint in key.lower()]
    if len(alike) > 1:
        raise ValueError(
            f"Several columns could be the {role}: {', '.join(alike)}. Choose one with --{role}. "
            f"The columns: {', '.join(keys)}."
        )
    return alike[0] if alike else None
