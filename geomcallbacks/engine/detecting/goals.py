"""What PhaseDetector is asked to wait for, checked against what the run can give."""

from collections.abc import Collection, Iterator, Mapping

from geomcallbacks.detection.detector import Plan
from geomcallbacks.detection.forecast.alarms import ALARM_KINDS
from geomcallbacks.detection.settings import BEHAVIOR, LLC, SIGNAL, Criterion
from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.history import History, topics
from geomcallbacks.history.metrics import METRICS, SCORES, groups_of

from .responses import StopRule

_ADD_BEHAVIOR = (
    "Add TaskAccuracy(), or name a metric that you log with PhaseDetector(behavior=...)."
)
_NAME_BEHAVIOR = "Name a metric that you log with PhaseDetector(behavior=...)."
_REMEDIES = {
    BEHAVIOR: f"nothing measures a behaviour. {_ADD_BEHAVIOR}",
    SIGNAL: "there is no signal. Add RankMe(), and leave PhaseDetector's signal as it is.",
    LLC: "nothing measures the LLC. Add LLC().",
}
_ROLE_BEHIND = dict.fromkeys(("acquired", *ALARM_KINDS), BEHAVIOR) | {"stage_boundary": LLC}


def check_direction(behavior: str | Mapping[str, str] | None, criterion: Criterion) -> None:
    """Our own metrics have a known direction, and the wrong one would be met at once."""
    if criterion.target is None:
        return
    for name in behavior.values() if isinstance(behavior, Mapping) else [behavior or ""]:
        if "heldout_loss" in name.split("/") and criterion.mode == "max":
            raise SetupError(f"{name} has to fall to its target. Add mode='min' to PhaseDetector.")


def require_measured(name: str | None, produced: Collection[str]) -> None:
    """A name that isn't one of our metrics may be one that the user logs."""
    if name is None or name in produced or groups_of(name, produced):
        return
    for part in name.split("/"):
        if part in METRICS and (measure := METRICS[part].measure):
            raise SetupError(
                f"PhaseDetector follows {name!r}, which no callback records. Add {measure}(...) "
                f"to the callbacks, or choose another metric: {metric_names(produced)}."
            )


def metric_names(keys: Collection[str]) -> str:
    """Each key up to its metric's name, with any prefix."""
    parts = ([*key.split("/"), ""] for key in keys)
    names = (f"{first}/{second}" if second in METRICS else first for first, second, *_ in parts)
    return ", ".join(dict.fromkeys(names)) or "nothing"


def check_goals(plan: Plan, stop: StopRule, history: History, is_suite: bool) -> Iterator[str]:
    """Raise for what makes no sense, and yield what may not be what the user means."""
    tasks = [group for group, wiring in plan.wirings.items() if BEHAVIOR in wiring.keys]
    target = plan.criterion.target
    if not tasks and (target is not None or "acquired" in stop.kinds):
        asked = "stop_on='acquired'" if target is None else "A target"
        if not is_suite:
            raise SetupError(f"{asked} needs a behaviour. {_ADD_BEHAVIOR}")
        yield f"{asked} needs a behaviour, and no accuracy was found. {_NAME_BEHAVIOR}"
        return
    for group in target if isinstance(target, dict) else ():
        if group not in tasks:
            raise SetupError(f"target has no group {group!r}. {near_matches(group, tasks)}")
    for group in tasks:
        yield from _doubts_about_target(plan.wirings[group].keys[BEHAVIOR], plan, group)
    yield from _events_that_cannot_come(plan, stop)
    earlier = history.info(topics.DETECTOR)
    if earlier and Plan.from_data(earlier[-1].data).criterion != plan.criterion:
        yield (
            "This run had another target, threshold or patience before it was resumed. Its events "
            "so far stand, so a task that was acquired then isn't announced again."
        )


def _doubts_about_target(key: str, plan: Plan, group: str) -> Iterator[str]:
    criterion = plan.criterion.for_group(group)
    target = criterion.target
    if not isinstance(target, float):
        return
    name = key.removesuffix(f"/{group}")
    is_score = name.endswith(SCORES)
    if criterion.mode == "max" and is_score and target > 1:
        yield f"The target is {target:g}, but {name} is at most 1. For {target:g}%, divide by 100."
    elif criterion.mode == "max" and "loss" in name.lower():
        yield f"{name} has to rise to the target of {target:g}. If it should fall, add mode='min'."
    elif criterion.mode == "min" and is_score:
        yield f"{name} has to fall to the target of {target:g}. Name a loss with behavior=."


def _events_that_cannot_come(plan: Plan, stop: StopRule) -> Iterator[str]:
    awaited = stop.awaited(plan.wirings)
    reasons = {(kind, g): _why_not(kind, g, plan) for kind in sorted(stop.kinds) for g in awaited}
    never = [kind for kind in sorted(stop.kinds) if all(reasons[kind, g] for g in awaited)]
    for kind in never if awaited else ():
        yield f"stop_on={kind!r} can't come, since {reasons[kind, awaited[0]]}"
    stuck = [group for group in awaited if all(reasons[kind, group] for kind in stop.kinds)]
    if stuck and stop.groups != "any" and len(never) < len(stop.kinds):
        yield (
            f"stop_on waits for every group, but none of its events can come for "
            f"{', '.join(stuck)}. Name the others in stop_groups."
        )


def _why_not(kind: str, group: str, plan: Plan) -> str | None:
    if (role := _ROLE_BEHIND.get(kind, SIGNAL)) not in plan.wirings[group].keys:
        return _REMEDIES[role]
    if kind in ALARM_KINDS and plan.horizon is None:
        return "the run has no known last step. Give PhaseDetector(horizon=...)."
    return None
