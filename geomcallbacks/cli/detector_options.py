"""How to read a log and judge it, as ``replay``, ``report`` and ``backtest`` all take it."""

import argparse
from dataclasses import replace
from typing import Any

from geomcallbacks.detection.detector import Plan
from geomcallbacks.detection.replaying import plan_of
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history import topics
from geomcallbacks.logs import Choices, Reading
from geomcallbacks.logs.columns import listed
from geomcallbacks.logs.thinning import thinned_history

_CRITERION = ("threshold", "patience", "mode", "target")


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--signal", metavar="COLUMN", help="what collapses and recovers (default: rankme)")
    add("--behavior", metavar="COLUMN", help="what has a target (default: the held-out accuracy)")
    add("--loss", metavar="COLUMN", help="a held-out loss, which improves the forecast")
    add("--step", metavar="COLUMN", help="the steps (default: a step, or else the epoch)")
    add("--run", help="one of the runs of a W&B export, or of a file that was appended to")
    add("--group-by", nargs="+", default=(), metavar="COLUMN", help="splits a step's rows")
    either = argparse.BooleanOptionalAction
    add("--percent", action=either, help="whether the behaviour is in percent")
    add("--target", type=float, help="the level to reach, in the metric's own unit")
    add("--threshold", type=float, help="or a share of the way from chance to 1 (default: 0.5)")
    add("--chance", type=chance, default="auto", help="default: as measured, else 0")
    add("--patience", type=int, help="default: 3")
    add("--mode", choices=("max", "min"), help="min if the metric must fall to the target")
    add("--forecaster", metavar="FILE", help="from `backtest --fit`, in place of the bundled one")


def chance(text: str) -> float | str:
    return text if text == "auto" else float(text)


def choices_in(options: argparse.Namespace) -> Choices:
    roles = {role: getattr(options, role) for role in (SIGNAL, BEHAVIOR, LOSS)}
    return Choices(roles, options.step, options.run, options.group_by, options.percent)


def is_plain(options: argparse.Namespace) -> bool:
    """Whether they change none of the detector's settings."""
    names = (SIGNAL, BEHAVIOR, LOSS, *_CRITERION, "horizon", "forecaster")
    return options.chance == "auto" and all(getattr(options, name) is None for name in names)


def for_the_detector(reading: Reading, options: argparse.Namespace) -> tuple[Reading, Plan]:
    """Thinned if it is to be judged anew, and with the target among its remarks."""
    history, roles, remarks = reading.history, reading.roles, [*reading.remarks]
    if not reading.has_roles:
        raise SetupError(
            f"No column of {reading.path} looks like RankMe, an accuracy or an LLC. Name one with "
            f"--signal or --behavior. {listed(history.keys())}"
        )
    if not (is_plain(options) and history.info(topics.DETECTOR)):
        history, dense = thinned_history(history)
        remarks += [f"The many values of {dense[0]!r} are thinned."] if dense else []
    level, changes = levels_in(options, reading)
    plan = plan_of(history, roles[SIGNAL], roles[BEHAVIOR], level, roles[LOSS])
    horizon = options.horizon or reading.horizon or plan.horizon
    plan = replace(plan, criterion=plan.criterion.changed(**changes), horizon=horizon)
    plan = plan.in_shares(history) if options.percent is None else plan
    reading = replace(reading, history=history, remarks=remarks)
    if not history.info(topics.DETECTOR):
        _require_shares(reading, plan)
        remarks += _goal(reading, plan, options)
    return reading, plan


def levels_in(options: argparse.Namespace, reading: Reading) -> tuple[Any, dict[str, Any]]:
    """The chance level, and the changes to the criterion. Percentages become shares here too."""

    def as_share(level: Any) -> Any:
        is_percent = reading.in_percent and isinstance(level, float) and level > 1
        return level / 100 if is_percent else level

    changes = {name: getattr(options, name) for name in _CRITERION}
    changes["target"] = as_share(options.target)
    if options.mode == "min":  # where a threshold is a level
        changes["threshold"] = as_share(options.threshold)
    return as_share(options.chance), changes


def _require_shares(reading: Reading, plan: Plan) -> None:
    """A threshold lies between chance and 1, so any larger value would pass it at once."""
    for key in plan.beyond_shares(reading.history):
        raise SetupError(
            f"{key!r} in {reading.path} reaches {max(reading.history.series(key)[1]):.4g}, so it "
            "is no share. Give the level to reach with --target, add --mode min if it should fall, "
            "or add --percent."
        )


def _goal(reading: Reading, plan: Plan, options: argparse.Namespace) -> list[str]:
    tasks = [group for group, wiring in plan.wirings.items() if BEHAVIOR in wiring.keys]
    levels = {plan.level(group, reading.history) for group in tasks}
    side = "at most" if plan.criterion.mode == "min" else "at least"
    said = [f"The target is {side} {levels.pop():.4g}."] if len(levels) == 1 else []
    if reading.horizon and not options.horizon:
        said.append(f"The horizon is its max_steps, {reading.horizon}.")
    return said
