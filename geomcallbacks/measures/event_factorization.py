"""Accuracy as a product of conditional probabilities, each of which is a stage of learning."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from geomcallbacks.checks import require, require_count
from geomcallbacks.engine.measure import Readings
from geomcallbacks.engine.shared_pass import SharedPass
from geomcallbacks.errors import SetupError, near_matches
from geomcallbacks.functional import Estimate, NoteKind
from geomcallbacks.functional.estimate import MORE_EXAMPLES
from geomcallbacks.history.metrics import groups_of
from geomcallbacks.model import Group

from .base import BaseMeasure
from .event_counts import MOST_GUESSED_CLASSES, Chain, EventCounts, Predicate, count_guesses

_FEW_CASES = 20
_FEW = NoteKind("few_cases", "rests on only {cases} cases", MORE_EXAMPLES)
_NO_CASE = NoteKind(
    "no_case",
    "no case meets the condition",
    "Wait for the earlier stages, or check the predicates.",
)
_NOT_NESTED = NoteKind(
    "not_nested",
    "not nested: {event} holds in {cases} more cases",
    "Order the events so that each implies those before it.",
)
_NO_GUESS = NoteKind(
    "no_guess",
    f"the output isn't logits of up to {MOST_GUESSED_CLASSES} target classes on its last axis, or "
    "no guess meets the condition",
    "Pass chance={name: level}.",
    inline=True,
)


@dataclass(eq=False, kw_only=True)
class EventFactorization(BaseMeasure):
    """Splits accuracy into stages of learning.

    For nested events A ⊇ B ⊇ C, it records the factors of P[C] = P[A] · P[B|A] · P[C|A∩B].
    Each factor is ``event_<name>/<group>``. Beside it stand ``_count``, the cases that meet its
    condition, ``_chance``, and once its stage is complete, the step as ``_completed``. The
    product is the last event's ``_joint``.

    Args:
        events: Name to ``predicate(output, batch)``, from the coarsest to the finest. Each
            returns a boolean for every case, be that an example or a token.
        given: A predicate that says which cases count at all, such as those with a target.
        chance: Chance levels by name. The default is what guessing a class uniformly would score.
        threshold: A stage is complete from the first of ``patience`` measurements in a row at
            which its factor is at least this. ``None`` for rates that aren't stages.
        patience: See ``threshold``.
    """

    events: Mapping[str, Predicate]
    given: Predicate | None = None
    chance: Mapping[str, float] | None = None
    threshold: float | None = 0.9
    patience: int = 3

    incidental = ("chance", "threshold", "patience")

    def check_settings(self) -> None:
        _check_predicates(self.events, self.given)
        _check_chance({} if self.chance is None else self.chance, self.events)
        holds = self.threshold is None or (_is_probability(self.threshold) and self.threshold > 0)
        require("threshold", self.threshold, holds, "in (0, 1] or None")
        require_count("patience", self.patience)
        completions = (f"event_{name}_completed" for name in self.events)
        [(metric, uses)] = Counter([*self.metric_names(), *completions]).most_common(1)
        if uses > 1:
            raise SetupError(f"Two events would both record {metric!r}. Rename one.")

    @cached_property
    def chain(self) -> Chain:
        return Chain(dict(self.events), self.given)

    def completed(self, group: str = "val") -> dict[str, int | None]:
        """Returns the step at which each event's stage was complete, or ``None`` if it isn't."""
        known = groups_of(self.prefixed(self.metric_names()[0]), self.history.keys())
        if known and group not in known:
            raise KeyError(f"There is no group {group!r}. {near_matches(group, known)}")
        keys = {name: self.key(f"event_{name}_completed", group) for name in self.chain.events}
        found = {name: self.history.baseline(key) for name, key in keys.items()}
        return {name: record and int(record[1]) for name, record in found.items()}

    def prepare(self) -> str:
        self._chance = {name: self._chance_levels(group) for name, group in self.groups.items()}
        names = list(self.chain.events)
        factors = [f"{name}|{'&'.join(names[:i])}".rstrip("|") for i, name in enumerate(names)]
        levels = next(iter(self._chance.values())).values()
        shown = ("unknown" if math.isnan(level) else f"{level:.3g}" for level in levels)
        return f"{', '.join(factors)}; chance: {', '.join(shown)}"

    def metric_names(self, group: Group | None = None) -> list[str]:
        names = list(self.chain.events)
        metrics = [f"event_{name}{part}" for part in ("", "_count", "_chance") for name in names]
        return [*metrics, f"event_{names[-1]}_joint"] if len(names) > 1 else metrics

    def collect(self, shared: SharedPass) -> None:
        shared.request(EventCounts, self.chain)

    def compute(self, shared: SharedPass) -> Readings:
        group, names = shared.group.name, list(self.chain.events)
        *counts, last_alone = shared.result(EventCounts, self.chain).total()
        for name, cases, hits in zip(names, counts, counts[1:], strict=False):
            factor = _share(hits, cases)
            yield f"event_{name}", factor
            yield f"event_{name}_count", cases
            yield f"event_{name}_chance", self._chance[group][name]
            if (step := self._completion(name, group, shared.step, factor)) is not None:
                yield f"event_{name}_completed", step
        if len(names) > 1:
            joint, strays = _share(counts[-1], counts[0]), last_alone - counts[-1]
            note = _NOT_NESTED(event=names[-1], cases=strays) if strays else None
            yield f"event_{names[-1]}_joint", Estimate(joint, joint.note, note)

    def _chance_levels(self, group: Group) -> dict[str, float]:
        names = list(self.chain.events)
        levels: dict[str, float] = dict.fromkeys(names, Estimate.gap(_NO_GUESS()))
        given = dict(self.chance or {})
        if len(given) < len(names) and (counts := count_guesses(self.model, group, self.chain)):
            pairs = zip(names, counts, counts[1:], strict=False)
            levels |= {name: hits / cases for name, cases, hits in pairs if cases}
        return levels | given

    def _completion(self, name: str, group: str, step: int, factor: Estimate) -> Estimate | None:
        """Returns the step at which a stage was complete. The history carries it over a resume."""
        key, result = (self.key(f"event_{name}{p}", group) for p in ("", "_completed"))
        if known := self.history.baseline(result):
            first = next(
                each for each in self.history.measurements(result) if each.step == known[0]
            )
            return Estimate(known[1], first.notes.get(result))
        if self.threshold is None or not factor >= self.threshold:
            return None
        readings: dict[int, float] = {step: factor}
        if key in self.history:
            gaps = dict.fromkeys(self.history.notes(key), math.nan)
            readings |= gaps | dict(zip(*self.history.series(key), strict=True))
        streak = sorted(readings)[-self.patience :]
        if len(streak) == self.patience and all(readings[at] >= self.threshold for at in streak):
            return Estimate(streak[0], factor.note)
        return None


def _share(hits: int, cases: int) -> Estimate:
    if not cases:
        return Estimate.gap(_NO_CASE())
    return Estimate(hits / cases, _FEW(cases=cases) if cases < _FEW_CASES else None)


def _check_predicates(events: object, given: object) -> None:
    if not (isinstance(events, Mapping) and events and all(map(callable, events.values()))):
        raise SetupError(
            "events must map names to predicates, as in "
            "events={'exact': lambda output, batch: output.argmax(-1) == batch[1]}."
        )
    for name in events:
        if not isinstance(name, str) or not name or "/" in name:
            raise SetupError(f"An event's name must be text without a slash, not {name!r}.")
    require("given", given, given is None or callable(given), "a predicate(output, batch)")


def _check_chance(chance: object, events: Mapping[str, Predicate]) -> None:
    if not (isinstance(chance, Mapping) and all(map(_is_probability, chance.values()))):
        raise SetupError(f"chance must map event names to numbers in [0, 1], not {chance!r}.")
    for name in chance.keys() - events.keys():
        raise SetupError(f"chance has no event {name!r}. {near_matches(str(name), events)}")


def _is_probability(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1
