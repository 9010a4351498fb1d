"""Whether a representation still tells its inputs apart."""

from collections.abc import Mapping
from typing import NamedTuple

from ..settings import (
    EMBEDDING_SPREAD,
    NAN_SHARE,
    OUTPUT_SPREAD,
    SIGNAL,
    SPREAD,
    VITALS,
    ZERO_SHARE,
)

# A hard task's layer and scores come close to constant before it is learnt. An embedding doesn't.
_LEVELS = {SPREAD: 1e-3, OUTPUT_SPREAD: 1e-4, EMBEDDING_SPREAD: 0.05}
_PARTS = {SPREAD: "the layer", OUTPUT_SPREAD: "the output", EMBEDDING_SPREAD: "the embeddings"}
_ROUNDING = 1e-6
_OF_ITS_BEST = 0.2  # a deep network may start out below those levels, and learn all the same
_SETTLED = 0.05  # of the horizon; from here on, a low embedding needn't have fallen
_RANK_ONE = 1.05
_MOST_ARE_NAN, _NEARLY_ALL_ZERO = 0.5, 0.95
_SUSTAINED = {"nan": 1, "constant": 3, "aligned": 4}  # measurements
_STIRRING = 1.25  # a spread that has grown by this factor meanwhile is on its way up
_ALIVE_AGAIN = 2  # measurements, at this many times the level


class Symptom(NamedTuple):
    step: int
    kind: str
    text: str
    spread: float = 0.0


class VitalsTracker:
    """Goes by the spreads where they are measured, and otherwise by a RankMe near 1.

    Attributes:
        symptom: What makes it degenerate, while it is, with the step at which the trouble began.
    """

    def __init__(self, reads_rank: bool) -> None:
        self.symptom: Symptom | None = None
        self._reads_rank = reads_rank
        self._best: dict[str, float] = {}
        self._spreads: dict[str, float] = {}
        self._streak: list[Symptom] = []
        self._healthy = 0

    @property
    def latest(self) -> Symptom | None:
        """What the last measurement showed, sustained or not."""
        return self._streak[-1] if self._streak else None

    @property
    def narrowing(self) -> float | None:
        """The least share of its best that a spread has kept. ``None`` if none is measured."""
        shares = (self._spreads[role] / best for role, best in self._best.items() if best)
        return min(shares, default=None)

    def add(
        self, step: int, known: Mapping[str, float], at_chance: bool | None, spent: float
    ) -> bool:
        """Whether ``symptom`` has changed. ``spent`` is the share of the horizon."""
        if not known.keys() & (VITALS if self._best else (*VITALS, SIGNAL)):
            return False
        for role in known.keys() & _LEVELS:
            self._spreads[role] = known[role]
            self._best[role] = max(known[role], self._best.get(role, 0))
        if known.get(NAN_SHARE, 0) > _MOST_ARE_NAN:
            found: Symptom | None = Symptom(step, "nan", "the activations are NaN or infinite")
        else:  # a task can be solved by the length of a single direction
            found = None if at_chance is False else self._symptom(step, known, spent)
        self._streak = [*self._streak, found] if found else []
        is_clear = all(self._spreads[k] > _ALIVE_AGAIN * _LEVELS[k] for k in self._spreads)
        self._healthy = self._healthy + 1 if not found and (is_clear or at_chance is False) else 0
        before = self.symptom
        if before is None and found and self._is_sustained(found):
            self.symptom = found._replace(step=self._streak[0].step)
        elif self._healthy >= _ALIVE_AGAIN:
            self.symptom = None
        return self.symptom is not before

    def _symptom(self, step: int, known: Mapping[str, float], spent: float) -> Symptom | None:
        spreads = {role: known[role] for role in _LEVELS if role in known}
        if (zeros := known.get(ZERO_SHARE, 0)) >= _NEARLY_ALL_ZERO:
            return Symptom(step, "constant", f"the layer is zero for {zeros:.0%} of the inputs")
        for role in (role for role, spread in spreads.items() if spread <= _ROUNDING):
            return Symptom(step, "constant", f"all inputs give the same value in {_PARTS[role]}")
        for role, spread in spreads.items():
            best, is_settled = self._best[role], role == EMBEDDING_SPREAD and spent >= _SETTLED
            if spread <= _LEVELS[role] and (is_settled or spread <= _OF_ITS_BEST * best):
                text = f"the spread of {_PARTS[role]} is {spread:.2g}, and was at most {best:.2g}"
                return Symptom(step, "aligned", text, spread)
        if self._reads_rank and not spreads and 0 <= (rank := known.get(SIGNAL, -1)) <= _RANK_ONE:
            return Symptom(step, "aligned", f"RankMe is {rank:.3g}", max(0, rank - 1))
        return None

    def _is_sustained(self, latest: Symptom) -> bool:
        recent = self._streak[-_SUSTAINED[latest.kind] :]
        is_stirring = latest.spread > _STIRRING * max(_ROUNDING, recent[0].spread)
        return len(recent) == _SUSTAINED[latest.kind] and not is_stirring
