"""The options on reading a log and judging it, for ``replay``, ``report`` and ``backtest``."""

import argparse
from dataclasses import replace
from typing import Any

from geomcallbacks.detection.plan import Plan
from geomcallbacks.detection.replaying import plan_of
from geomcallbacks.detection.settings import BEHAVIOR, LOSS, SIGNAL
from geomcallbacks.errors import SetupError
from geomcallbacks.history import topics
from geomcallbacks.logs import LoggedRun, ReadOptions
from geomcallbacks.logs.columns import describe_columns
from geomcallbacks.logs.curves import thinned_history

_CRITERION = ("threshold", "patience", "mode", "target")


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--signal", metavar="COLUMN", help="what collapses and recovers (default: rankme)")
    add("--behavior", metavar="COLUMN", help="what has a target (default: the held-out accuracy)")
    add("--loss", metavar="COLUMN", help="a held-out loss, which improves the forecast")
    add("--step", metavar="COLUMN", help="the steps (default: a step or the epoch), or row")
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


def read_options(options: argparse.Namespace) -> ReadOptions:
    roles = {role: getattr(options, role) for role in (SIGNAL, BEHAVIOR, LOSS)}
    return ReadOptions(roles, options.step, options.run, options.group_by, options.percent)


def keeps_settings(options: argparse.Namespace) -> bool:
    """Tells whether the options change none of the detector's settings."""
    names = (SIGNAL, BEHAVIOR, LOSS, *_CRITERION, "horizon", "forecaster")
    return options.chance == "auto" and all(getattr(options, name) is None for name in names)


def plan_detection(logged: LoggedRun, options: argparse.Namespace) -> tuple[LoggedRun, Plan]:
    """Returns the run, with its target among its remarks, and the detector's plan for it.

    A run that is to be judged anew is thinned.
    """
    history, roles, remarks = logged.history, logged.roles, [*logged.remarks]
    if not (logged.has_roles or logged.has_losses):
        raise SetupError(
            f"No column of {logged.path} looks like RankMe, an accuracy, a training loss or an "
            f"LLC. Name one with --signal or --behavior. {describe_columns(history.keys())}"
        )
    if not (keeps_settings(options) and history.info(topics.DETECTOR)):
        history, dense = thinned_history(history)
        remarks += [f"The many values of {dense[0]!r} are thinned."] if dense else []
    level, changes = chance_and_changes(options, logged)
    plan = plan_of(history, roles[SIGNAL], roles[BEHAVIOR], level, roles[LOSS])
    horizon = options.horizon or logged.horizon or plan.horizon
    plan = replace(plan, criterion=plan.criterion.changed(**changes), horizon=horizon)
    plan = plan.in_shares(history) if options.percent is None else plan
    logged = replace(logged, history=history, remarks=remarks)
    if not history.info(topics.DETECTOR):
        _require_shares(logged, plan)
        remarks += _describe_goal(logged, plan, options)
    return logged, plan


def chance_and_changes(
    options: argparse.Namespace, logged: LoggedRun
) -> tuple[Any, dict[str, Any]]:
    """Returns the chance level and the changes to the criterion, with percentages as shares."""

    def as_share(level: Any) -> Any:
        is_percent = logged.in_percent and isinstance(level, float) and level > 1
        return level / 100 if is_percent else level

    changes = {name: getattr(options, name) for name in _CRITERION}
    changes["target"] = as_share(options.target)
    if options.mode == "min":  # where a threshold is a level
        changes["threshold"] = as_share(options.threshold)
    return as_share(options.chance), changes


def _require_shares(logged: LoggedRun, plan: Plan) -> None:
    """Refuses values above 1, which would pass a threshold between chance and 1 at once."""
    for key in plan.beyond_shares(logged.history):
        raise SetupError(
            f"{key!r} in {logged.path} reaches {max(logged.history.series(key)[1]):.4g}, so it "
            "is no share. Give the level to reach with --target, add --mode min if it should fall, "
            "or add --percent."
        )


def _describe_goal(logged: LoggedRun, plan: Plan, options: argparse.Namespace) -> list[str]:
    tasks = [group for group, wiring in plan.wirings.items() if BEHAVIOR in wiring.keys]
    levels = {plan.level(group, logged.history) for group in tasks}
    side = "at most" if plan.criterion.mode == "min" else "at least"
    said = [f"The target is {side} {levels.pop():.4g}."] if len(levels) == 1 else []
    if logged.stated_horizon and not options.horizon:
        said.append("The horizon is its {}, {}.".format(*logged.stated_horizon))
    return said
