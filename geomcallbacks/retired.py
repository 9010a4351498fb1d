"""Loading the callbacks that 0.1.0 and 0.2.0 pickled, as ``save_hyperparameters`` does.

Those pickles name each class by its module of the time, and hold more than the arguments.
"""

import dataclasses
import sys
from functools import partial
from types import ModuleType
from typing import Any

_NAMES = {
    # 0.1.0
    "access": "",
    "access.held_out": "HeldOut",
    "access.tracing": "Site",
    "callbacks": "",
    "callbacks.actions": "Responses StopRule",
    "callbacks.attention_patterns": "AttentionPatterns",
    "callbacks.custom_measure": "Measure",
    "callbacks.engine": "",
    "callbacks.engine.handover": "Handover",
    "callbacks.event_counts": "Chain",
    "callbacks.event_factorization": "EventFactorization",
    "callbacks.freeze_layers": "FreezeLayers",
    "callbacks.gradient_rank": "GradientRank",
    "callbacks.hessian_spectrum": "HessianSpectrum",
    "callbacks.layerwise_collapse": "LayerwiseCollapse",
    "callbacks.linear_probe": "LinearProbe",
    "callbacks.llc": "LLC",
    "callbacks.llc_chains": "Plan",
    "callbacks.phase_detector": "PhaseDetector",
    "callbacks.probe_rows": "RowChoice",
    "callbacks.rankme": "RankMe",
    "callbacks.schedules": "Budget Epochs Interval Listed LogSpaced",
    "callbacks.subspace_pga": "SubspacePGA",
    "callbacks.task_accuracy": "TaskAccuracy",
    "functional.langevin": "Sampling",
    # 0.2.0
    "integrations.lightning.callbacks": (
        "AttentionPatterns BaseMeasure EventFactorization GradientRank HessianSpectrum KNNProbe "
        "LLC LayerwiseCollapse LiDAR LinearProbe Measure PhaseDetector RankMe SubspacePGA "
        "TaskAccuracy TrainingAccuracy"
    ),
    "integrations.lightning.freeze_layers": "FreezeLayers",
    "integrations.lightning.handover": "Handover",
    "measures.schedules": "Budget Epochs Interval Listed LogSpaced Planned",
    "monitor": "",
    "monitor.responses": "Responses StopRule",
}
"""For each module that is gone, the names that a pickle can have in it."""
_DERIVED = ("_forecaster", "_monitor", "chain", "criterion", "responses", "schedule")


class Leftover:
    """Stands in for a class that isn't public, and holds its attributes until they are read."""

    def __new__(cls, *_: Any) -> "Leftover":
        return super().__new__(cls)


def install() -> None:
    """Makes the old modules importable. Nothing else is loaded until a name is looked up."""
    for path, names in _NAMES.items():
        module = sys.modules[f"geomcallbacks.{path}"] = ModuleType(f"geomcallbacks.{path}")
        vars(module)["__getattr__"] = partial(_look_up, names.split())


def by_old_path() -> list[tuple[Any, str]]:
    """Returns each class with the paths that it had, as ``add_safe_globals`` takes them."""
    paths = {"model.data.held_out": "HeldOut"} | _NAMES
    pairs = ((path, name) for path in paths for name in paths[path].split())
    return [(_look_up([name], name), f"geomcallbacks.{path}.{name}") for path, name in pairs]


def upgraded(state: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Returns the state that a callback of this class would pickle today."""
    own = {"handover": vars(state["handover"])["_name"][-32:]}
    own |= {"webhook": state.pop("_webhook")} if "_webhook" in state else {}
    if "_run" not in state:
        return {name: x for name, x in state.items() if name not in _DERIVED} | own
    # 0.1.0 kept some arguments only in what it made of them.
    found: dict[str, Any] = {}
    for name in ("chain", "criterion", "responses"):
        found |= vars(state[name]) if name in state else {}
    if "stop" in found:
        found |= {"stop_on": found["stop"].kinds, "stop_groups": found["stop"].groups}
    if (schedule := state.get("schedule")) is not None:
        found["every"] = getattr(schedule, "steps", schedule)
    kept = {"is_default", "_roadmap", *(each.name for each in dataclasses.fields(kind))}
    found = {name: x for name, x in (found | state).items() if name in kept}
    return {k: sorted(x) if isinstance(x, set | frozenset) else x for k, x in found.items()} | own


def _look_up(names: list[str], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"{name} has moved. Import public names from geomcallbacks itself.")
    return getattr(sys.modules["geomcallbacks"], name, Leftover)
