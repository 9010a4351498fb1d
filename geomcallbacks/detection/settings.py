"""What the detector follows, and which history keys that means for each group."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal

from geomcallbacks.checks import require, require_count
from geomcallbacks.errors import SetupError
from geomcallbacks.history import History
from geomcallbacks.history.metrics import (
    DEFAULT_GROUP,
    GROUP_PLACEHOLDER,
    METRICS,
    SCORES,
    STAND_INS,
    STEP_LOSS,
    STEP_RATE,
    groups_of,
)

from .logged_losses import rate_among, training_loss_among

Mode = Literal["max", "min"]
Target = float | Mapping[str, float]

SIGNAL, BEHAVIOR, CHANCE, LOSS, LLC = "signal", "behavior", "chance", "loss", "llc"
"""The roles of a group's readings. Further signals go by the name of their metric."""

SPREAD, EMBEDDING_SPREAD, OUTPUT_SPREAD = "spread", "embedding_spread", "output_spread"
NAN_SHARE, ZERO_SHARE, CONTROL = "nan_share", "zero_share", "probe_control"
VITALS = (SPREAD, EMBEDDING_SPREAD, OUTPUT_SPREAD, NAN_SHARE, ZERO_SHARE)
CONTEXT = (*VITALS, "probe_accuracy", "knn_accuracy", CONTROL, LLC)
"""What events depend on besides the signal and the behaviour."""
PROBES = ("probe_accuracy", "probe_gap", "ridge_r2", "ridge_accuracy")
TRAINING_SCORES = ("train_accuracy", "train_loss")
OF_TRAINING = ("train_loss", "learning_rate")
"""The roles that the training itself fills, for all groups."""

_USUAL_THRESHOLD = 0.5


@dataclass(frozen=True)
class Criterion:
    """When a task counts as acquired. A ``target`` takes the place of the ``threshold``.

    With neither, the level is a convention, and no goal of the user's.
    """

    threshold: float | None = None
    patience: int = 3
    mode: Mode = "max"
    target: float | dict[str, float] | None = None

    def __post_init__(self) -> None:
        require("mode", self.mode, self.mode in ("max", "min"), "'max' or 'min'")
        object.__setattr__(self, "patience", require_count("patience", self.patience))
        if self.mode == "max" and self.target is None and not 0 < self._threshold <= 1:
            raise SetupError(
                f"threshold is a share of the way from chance to 1, so it must be in (0, 1], not "
                f"{self.threshold!r}. For a level in the metric's own unit, pass target=."
            )

    def changed(
        self,
        threshold: float | None = None,
        patience: int | None = None,
        mode: Mode | None = None,
        target: Target | None = None,
    ) -> "Criterion":
        """Returns a copy with whichever settings are given."""
        if threshold is not None and target is not None:
            raise SetupError(
                "Give either target, a level in the metric's own unit, or threshold, a share of "
                "the way from chance to 1."
            )
        kept = self.target if threshold is None else None
        return Criterion(
            self.threshold if threshold is None else threshold,
            self.patience if patience is None else patience,
            mode or self.mode,
            kept if target is None else _plain(target),
        )

    def for_group(self, group: str) -> "Criterion":
        """Returns one group's criterion. One that the targets leave out goes by the threshold."""
        if isinstance(self.target, dict):
            return replace(self, target=self.target.get(group))
        return self

    def in_shares(self, groups: Collection[str]) -> "Criterion":
        """Returns a copy whose targets above 1 are taken as percentages, for those groups."""

        def share(level: float) -> float:
            return level / 100 if level > 1 else level

        if isinstance(self.target, dict):
            return replace(
                self, target={g: share(x) if g in groups else x for g, x in self.target.items()}
            )
        return replace(self, target=self.target and share(self.target)) if groups else self

    def level(self, chance: float) -> float:
        assert not isinstance(self.target, dict), "call for_group first"
        if self.target is not None:
            return self.target
        return self._threshold if self.mode == "min" else chance + self._threshold * (1 - chance)

    @property
    def is_goal(self) -> bool:
        return (self.target, self.threshold) != (None, None)

    def as_goal(self) -> "Criterion":
        """Returns a copy with the same level, which counts as asked for."""
        return replace(self, threshold=self._threshold)

    @property
    def _threshold(self) -> float:
        return _USUAL_THRESHOLD if self.threshold is None else self.threshold

    @property
    def is_share(self) -> bool:
        """Whether the behaviour is a score that rises to at most 1, such as an accuracy."""
        return self.mode == "max" and self.level(0) <= 1

    def is_met(self, behavior: float, chance: float) -> bool:
        level = self.level(chance)
        slack = 1e-7 * abs(level)  # a float32 value that equals the level may be a rounding off it
        if self.mode == "min":
            return behavior <= level + slack
        return behavior >= level - slack and (chance < 1 or self.target is not None)


def _plain(target: Target) -> float | dict[str, float]:
    """Converts a target to builtins, which a history and a checkpoint can hold."""
    if isinstance(target, Mapping):
        return {group: _level(level) for group, level in target.items()}
    return _level(target)


def _level(target: object) -> float:
    if isinstance(target, bool) or not isinstance(target, Real) or not math.isfinite(target):
        raise SetupError(
            f"target must be a finite number, or such numbers by group, not {target!r}."
        )
    return float(target)


@dataclass(frozen=True)
class Wiring:
    """Where one group's readings come from."""

    keys: dict[str, str]
    """Role to history key."""
    chance: float = 0.0
    """Used unless ``keys`` has a measured chance level."""
    in_percent: bool = False
    """Whether the behaviour is recorded in percent. It is read as a share."""

    def is_in(self, history: History) -> bool:
        """Whether anything of this group's own was recorded."""
        return any(key in history for role, key in self.keys.items() if role not in OF_TRAINING)

    def chance_in(self, history: History) -> float:
        measured = history.last(self.keys.get(CHANCE, ""))
        return measured[1] if measured else self.chance


class Router:
    """Sorts a measurement's values by the groups that read them, and by their roles there."""

    def __init__(self, wirings: Mapping[str, Wiring]) -> None:
        self._readers = defaultdict(list)
        for group, wiring in wirings.items():
            for role, key in wiring.keys.items():
                unit = 100 if role == BEHAVIOR and wiring.in_percent else 1
                self._readers[key].append((group, role, unit))

    def readings(self, values: Mapping[str, float | None]) -> dict[str, dict[str, float | None]]:
        found: dict[str, dict[str, float | None]] = {}
        for key, value in values.items():
            for group, role, unit in self._readers.get(key, ()):
                found.setdefault(group, {})[role] = value and value / unit
        return found


def finite(readings: Mapping[str, float | None]) -> dict[str, float]:
    return {k: v for k, v in readings.items() if v is not None and math.isfinite(v)}


def wire(
    available: Collection[str],
    signal: str | None,
    behavior: str | Mapping[str, str] | None,
    chance: Literal["auto"] | float | Mapping[str, float],
    loss: str | None = None,
) -> dict[str, Wiring]:
    """Resolves metric names against the ``available`` keys.

    A name stands for ``<name>/<group>`` if such keys exist, and otherwise for one key that all
    groups share. In a name, ``{group}`` is replaced.
    """
    available = dict.fromkeys(available)
    named = list(behavior) if isinstance(behavior, Mapping) else groups_of(behavior, available)
    groups = list(dict.fromkeys([*groups_of(signal, available), *named]))
    groups = groups or ([DEFAULT_GROUP] if signal or behavior else [])
    if behavior == "heldout_average_precision":  # beside it, accuracies would pass for success
        available = {k: None for k in available if not k.partition("/")[0].endswith("accuracy")}
    groups = list(dict.fromkeys([*groups, *groups_of(LLC, available)]))
    wirings = {}
    for group in groups:
        watched = behavior.get(group) if isinstance(behavior, Mapping) else behavior
        keys = {
            role: key
            for role, name in ((SIGNAL, signal), (BEHAVIOR, watched), (LOSS, loss))
            if name is not None and (key := _key(name, group, available))
        }
        if watched and isinstance(behavior, Mapping):  # other groups may have it from their step
            keys.setdefault(BEHAVIOR, watched)
        given = chance.get(group, "auto") if isinstance(chance, Mapping) else chance
        keys = _companions(keys, group, available, measured_chance=given == "auto") | keys
        wirings[group] = Wiring(keys, 0.0 if isinstance(given, str) else float(given))
    tasks = [wiring for wiring in wirings.values() if BEHAVIOR in wiring.keys]
    if len(tasks) == 1:  # the training examples are this task's, whatever their group is called
        for name, role in _roles(TRAINING_SCORES).items():
            if len(trained := groups_of(name, available)) == 1:
                tasks[0].keys.setdefault(role, f"{name}/{trained[0]}")
    for task, (role, key) in itertools.product(tasks, _of_training(available).items()):
        task.keys.setdefault(role, key)
    return wirings


def _of_training(available: Collection[str]) -> dict[str, str]:
    """Finds the steps' loss and rate, which the watcher records or the user has logged."""
    logged = [key for key in available if key.partition("/")[0] not in METRICS]
    loss = STEP_LOSS if STEP_LOSS in available else training_loss_among(logged)
    rate = STEP_RATE if STEP_RATE in available else rate_among(logged)
    found = zip(OF_TRAINING, (loss, rate), strict=True)
    return {role: key for role, key in found if key}


def _roles(roles: Collection[str]) -> dict[str, str]:
    """Returns the role of each metric that can play one of these."""
    return {r: r for r in roles} | {name: r for name, r in STAND_INS.items() if r in roles}


def _key(name: str, group: str, available: Collection[str]) -> str | None:
    if GROUP_PLACEHOLDER in name:
        return name.replace(GROUP_PLACEHOLDER, group)
    if f"{name}/{group}" in available:
        return f"{name}/{group}"
    return None if name not in available and groups_of(name, available) else name


def _companions(
    keys: Mapping[str, str], group: str, available: Collection[str], measured_chance: bool
) -> dict[str, str]:
    """Finds the loss and chance level that come with the behaviour, and any further signals."""
    further = _roles((*PROBES, *TRAINING_SCORES, *CONTEXT)).items()
    found = {role: key for name, role in further if (key := f"{name}/{group}") in available}
    behavior = keys.get(BEHAVIOR, "")
    if behavior.endswith(f"/{group}"):
        metric = behavior.removesuffix(f"/{group}")
        prefix, slash, name = metric.rpartition("/")
        if name in SCORES:
            found[LOSS] = f"{prefix}{slash}heldout_loss/{group}"
        if measured_chance:
            own = "heldout_chance" if name == "heldout_accuracy" else f"{name}_chance"
            found[CHANCE] = f"{prefix}{slash}{own}/{group}"
    return {role: key for role, key in found.items() if key in available}
