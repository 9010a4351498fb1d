"""Connecting PhaseDetector to its metrics: those of the callbacks, and those that the user logs."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from geomcallbacks.detection.settings import BEHAVIOR, CHANCE, SIGNAL, groups_of, wire
from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.history import Measurement

from .monitor import Run

_DEFAULT_BEHAVIOR = "heldout_accuracy"
_PRODUCERS = {
    "rankme": "RankMe",
    "rankme_covariance": "RankMe",
    "alpha_req": "RankMe",
    "top_share": "RankMe",
    "rankme_layers": "LayerwiseCollapse",
    "heldout_accuracy": "TaskAccuracy",
    "heldout_loss": "TaskAccuracy",
    "heldout_r2": "TaskAccuracy",
    "probe_accuracy": "LinearProbe",
    "probe_r2": "LinearProbe",
    "ridge_r2": "LinearProbe",
    "ridge_accuracy": "LinearProbe",
    "hessian_top": "HessianSpectrum",
    "hessian_trace": "HessianSpectrum",
    "llc": "LLC",
    "gradient_rank": "GradientRank",
    "gradient_covariance_rank": "GradientRank",
    "previous_token": "AttentionPatterns",
    "prefix_matching": "AttentionPatterns",
    "pga_layers": "SubspacePGA",
}


def check_chance(chance: Any) -> Any:
    for level in chance.values() if isinstance(chance, Mapping) else [chance]:
        if level != "auto" and not (isinstance(level, int | float) and 0 <= level < 1):
            raise SetupError(f"chance must be 'auto' or a number in [0, 1), not {level!r}.")
    return chance


class Followed:
    """Resolves the names at the start, and copies the user's metrics into the history."""

    def __init__(
        self, run: Run, signal: str | None, behavior: str | Mapping[str, str] | None, chance: Any
    ) -> None:
        self.validations = 0
        self._run = run
        produced = run.roster.owners.keys()
        if behavior == _DEFAULT_BEHAVIOR and not groups_of(_DEFAULT_BEHAVIOR, produced):
            behavior = "heldout_r2" if groups_of("heldout_r2", produced) else None
        for name in (signal, *(behavior.values() if isinstance(behavior, Mapping) else [behavior])):
            _require_producer(name, produced)
        self.names = {
            SIGNAL: signal,
            BEHAVIOR: dict(behavior) if isinstance(behavior, Mapping) else behavior,
        }
        self.wirings = wire(produced, signal, behavior, chance)
        for group in chance if isinstance(chance, Mapping) else ():
            if group not in self.wirings:
                raise SetupError(
                    f"chance has no group {group!r}. {near_matches(group, self.wirings)}"
                )
        keys = (key for wiring in self.wirings.values() for key in wiring.keys.values())
        self._logged = [key for key in dict.fromkeys(keys) if key not in produced]
        # callback_metrics repeats a value until the next, but each new one has new storage.
        # Holding the tensor keeps its address from being used again.
        self._seen: dict[str, Tensor] = {}
        run.publisher.foreign.update(self._logged)

    def has(self, role: str) -> bool:
        return any(role in wiring.keys for wiring in self.wirings.values())

    def describe(self) -> str:
        if not self.has(BEHAVIOR):
            return f"{self.names[SIGNAL]} alone, since nothing measures accuracy"
        levels = {
            "measured" if CHANCE in w.keys else f"{w.chance:g}" for w in self.wirings.values()
        }
        given = (n.values() if isinstance(n, dict) else [n] for n in self.names.values() if n)
        followed = " and ".join(", ".join(dict.fromkeys(names)) for names in given)
        return f"{followed}; chance: {', '.join(sorted(levels))}"

    def record_logged(self) -> None:
        if not self._logged:
            return
        run, trainer = self._run, self._run.trainer
        if values := run.ranks.from_first(self._fresh(trainer.callback_metrics)):
            notes = {key: "logged as NaN or infinity" for key in values if values[key] is None}
            run.history.add(Measurement(trainer.global_step, values, notes))
        if self.validations > 1 or trainer.current_epoch >= (trainer.check_val_every_n_epoch or 1):
            self.warn_of_missing()

    def warn_of_missing(self) -> None:
        run = self._run
        if missing := [key for key in self._logged if key not in run.history]:
            known = run.trainer._logger_connector._callback_metrics
            logged = [key for key in known if key not in run.history or key in self._logged]
            run.console.warn_once(
                "missing metric",
                f"PhaseDetector follows {', '.join(map(repr, missing))}, which nothing has logged. "
                f"Your module logs: {', '.join(logged) or 'nothing'}. "
                f"The callbacks record: {_metric_names(run.roster.owners)}.",
            )

    def _fresh(self, metrics: Mapping[str, Tensor]) -> dict[str, float | None]:
        found = {}
        for key in self._logged:
            tensor, seen = metrics.get(key), self._seen.get(key)
            if isinstance(tensor, Tensor) and (
                seen is None or seen.data_ptr() != tensor.data_ptr()
            ):
                self._seen[key] = tensor
                found[key] = value if math.isfinite(value := float(tensor)) else None
        return found


def _require_producer(name: str | None, produced: Collection[str]) -> None:
    if name is None or name in produced or groups_of(name, produced):
        return
    for part in name.split("/"):
        if producer := _PRODUCERS.get(part):
            raise SetupError(
                f"PhaseDetector follows {name!r}, which no callback records. Add {producer}(...) "
                f"to the callbacks, or choose another metric: {_metric_names(produced)}."
            )


def _metric_names(keys: Collection[str]) -> str:
    """Each key up to its metric's name, with any prefix."""
    names = []
    for key in keys:
        first, second, *_ = [*key.split("/"), ""]
        names.append(f"{first}/{second}" if second in _PRODUCERS else first)
    return ", ".join(dict.fromkeys(names)) or "nothing"
