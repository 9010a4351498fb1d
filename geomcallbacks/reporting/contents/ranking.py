"""Which of several runs did best, and by how much."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean, median_low

from geomcallbacks.detection.settings import BEHAVIOR

from ..tables import Cell, Table
from ..view import RunView
from ..wording import describe_problems, listing, number, step

Views = Mapping[str, RunView]

_WITHOUT_A_TASK = ("probe_accuracy", "knn_accuracy", "rankme", "lidar")
_TIE = 1e-3  # of the better score


@dataclass(frozen=True)
class Entry:
    """One run's standing. A score is the mean over the groups that all runs have.

    Attributes:
        score: At the step of the comparison, or ``None`` if the run ended before it.
        arrival: When the last of those groups was acquired, if all were by that step.
    """

    name: str
    score: float | None
    final: float | None
    last_step: int
    arrival: int | None
    is_dead: bool


@dataclass(frozen=True)
class Ranking:
    """The best first."""

    title: str
    at: int
    sign: int
    """-1 if lower is better."""
    groups: Sequence[str]
    entries: Sequence[Entry]

    def headline(self) -> str:
        best, second = self.entries[:2]
        if best.score is None or second.score is None:
            return f"Only “{best.name}” has a {self.title} at step {step(self.at)}"
        scores = f"{self.title} {number(best.score)}"
        if second.is_dead and not best.is_dead:
            return f"“{best.name}” did best, with {scores}: “{second.name}” is degenerate"
        if not _are_level(best.score, second.score):
            against = f"against {number(second.score)} for “{second.name}”"
            return f"“{best.name}” did best: {scores} {against}, at step {step(self.at)}"
        if best.arrival is not None and best.arrival < (second.arrival or 0):
            sooner = step((second.arrival or 0) - best.arrival)
            return f"“{best.name}” did best: it reached the target {sooner} steps sooner"
        return f"“{best.name}” and “{second.name}” are level: {scores} at step {step(self.at)}"

    def remarks(self) -> Iterator[str]:
        best, second = self.entries[:2]
        is_clear = not (second.is_dead or _are_level(best.score, second.score))
        if best.score is not None and second.score is not None and is_clear:
            yield f"The lead is {number(abs(best.score - second.score))}, from one run of each."
        if len(self.groups) > 1:
            yield f"A score is the mean over the {len(self.groups)} groups that all runs have."
        if len({entry.last_step for entry in self.entries}) > 1:
            yield f"The runs differ in length, so they are compared at step {step(self.at)}."
            finished = [each for each in self.entries if each.final is not None]
            leader = max(finished, key=lambda each: self.sign * (each.final or 0), default=best)
            if leader.last_step > self.at and not _are_level(leader.final, best.final):
                end = f"{number(leader.final)} at step {step(leader.last_step)}"
                yield f"Going on, “{leader.name}” ends best, with {end}."
        if short := [entry.name for entry in self.entries if entry.score is None]:
            yield f"Not ranked, for lack of a score at that step: {listing(short)}."

    def table(self, views: Views) -> Table:
        best = self.entries[0].score
        others = [
            m for m in ("rankme", "lidar") if any(m in v.catalog.scalars for v in views.values())
        ]
        titles = {m: next(iter(views.values())).catalog.title(m) for m in others}
        others = [metric for metric in others if titles[metric] != self.title]
        rows: list[list[Cell]] = []
        for each in self.entries:
            view = views[each.name]
            behind = None if each.score is None or best is None else abs(best - each.score)
            beside = (_score(view, _keys(view, m), self.groups, self.at) for m in others)
            state = listing(describe_problems(view.problems), 2) or None
            scores = [each.score, behind, *beside, each.arrival]
            rank = None if each.score is None else self._place(each)
            rows.append([each.name, rank, *scores, each.final, each.last_step, state])
        header = ["run", "rank", f"{self.title} at step {step(self.at)}", "behind the best"]
        header += [*(titles[metric] for metric in others), "target reached at"]
        header += [f"last {self.title}", "last step", "problem"]
        return Table(header, rows).without_empty_columns()

    def _place(self, entry: Entry) -> int:
        """Returns a run's rank. Runs that nothing tells apart share one."""
        outcomes = [(each.score, each.arrival, each.is_dead) for each in self.entries]
        return 1 + outcomes.index((entry.score, entry.arrival, entry.is_dead))


def rank(views: Views) -> Ranking | None:
    """Ranks by the task if all runs follow the same score, and else by a probe, RankMe or LiDAR."""
    views = {name: view for name, view in views.items() if view.has_course}
    if len(views) < 2:
        return None
    for title, sign, keys, is_task in _yardsticks(views):
        first, *others = keys.values()
        if groups := [group for group in first if all(group in each for each in others)]:
            return _ranked(views, title, sign, keys, groups, is_task)
    return None


Keys = Mapping[str, str]
"""By group."""


def _yardsticks(views: Views) -> Iterator[tuple[str, int, dict[str, Keys], bool]]:
    first = next(iter(views.values()))
    followed = {(view.title(BEHAVIOR), view.mode) for view in views.values()}
    if len(followed) == 1 and (title := first.title(BEHAVIOR)):
        keys: dict[str, Keys] = {
            name: {g: key for g in view.summaries if (key := view.key(g, BEHAVIOR))}
            for name, view in views.items()
        }
        yield title, -1 if first.mode == "min" else 1, keys, True
    for metric in _WITHOUT_A_TASK:
        keys = {name: _keys(view, metric) for name, view in views.items()}
        sign = 1 if first.catalog.about(metric).higher_is_better else -1
        yield first.catalog.title(metric), sign, keys, False


def _keys(view: RunView, metric: str) -> Keys:
    return view.catalog.scalars.get(metric, {})


def _ranked(
    views: Views, title: str, sign: int, keys: Mapping[str, Keys], groups: list[str], is_task: bool
) -> Ranking:
    ends = {n: min(v.history.last_step(keys[n][g]) or 0 for g in groups) for n, v in views.items()}
    # A run that crashed or was pruned at once mustn't drag the whole comparison back there.
    at = min(end for end in ends.values() if 2 * end >= median_low(ends.values()))
    entries = []
    for name, view in views.items():
        own = [view.summaries[group] for group in groups if group in view.summaries]
        steps = [math.inf if each.acquired is None else each.acquired for each in own]
        arrival = int(max(steps)) if is_task and max(steps) <= at else None
        score = _score(view, keys[name], groups, at) if ends[name] >= at else None
        final = _score(view, keys[name], groups, ends[name])
        is_dead = bool(own) and all(each.phase == "degenerate" for each in own)
        entries.append(Entry(name, score, final, ends[name], arrival, is_dead))
    entries.sort(key=lambda e: (e.score is None, e.is_dead, -sign * (e.score or 0), -e.last_step))
    level = [e for e in entries if _are_level(e.score, entries[0].score) and not e.is_dead]
    level.sort(key=lambda each: math.inf if each.arrival is None else each.arrival)
    return Ranking(title, at, sign, groups, level + [e for e in entries if e not in level])


def _score(view: RunView, keys: Keys, groups: Sequence[str], at: int) -> float | None:
    """Returns the groups' mean at a step, interpolated between two measurements."""
    found = []
    for series in (view.series(keys.get(group)) for group in groups):
        index = bisect.bisect_left(series.steps.tolist(), at)
        if index == len(series) or (index == 0 and series.steps[0] > at):
            return None
        value, later = series.values[index], series.steps[index]
        if later > at:
            share = (later - at) / (later - series.steps[index - 1])
            value += share * (series.values[index - 1] - value)
        found.append(float(value))
    return mean(found) if all(map(math.isfinite, found)) else None


def _are_level(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and math.isclose(a, b, rel_tol=_TIE)
