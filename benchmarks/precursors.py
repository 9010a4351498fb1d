"""Whether a recovery of the covariance RankMe says that a task will be acquired, and when.

    python benchmarks/precursors.py                       # the forecast's corpus
    python benchmarks/precursors.py RUN... --random ADD2  # runs of the algorithmic recipe

"Whether" is asked at a fifth of the run, of the tasks that are open and have collapsed by then.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from scipy.stats import spearmanr

from geomcallbacks import History, replay

sys.path.insert(0, str(Path(__file__).parents[1]))
from forecasting.corpus import SERIES, read_runs

LANDMARK, STIRRING, MOST_OF_A_RUN = 0.2, 0.1, 4


class Task(NamedTuple):
    """Steps as shares of the run, or 2 for what never came."""

    is_random: bool
    collapse: float
    recovery: float
    known: float
    """When that recovery was announced."""
    stirred: float
    """When the accuracy first came a tenth of the way from chance to 1."""
    acquired: float


def task_of(steps, rank, accuracy, chance, is_random):
    first = {e.kind: e for e in reversed(replay(steps, rank, accuracy, chance=chance).events)}
    level = chance + STIRRING * (1 - chance)
    stirred = next((s for s, a in zip(steps, accuracy, strict=True) if a and a >= level), None)
    at = {kind: event.step for kind, event in first.items()}
    known = first["recovery"].detected_at if "recovery" in first else None
    found = at.get("collapse"), at.get("recovery"), known, stirred, at.get("acquired")
    return Task(is_random, *(2 if step is None else step / steps[-1] for step in found))


def in_corpus():
    for run in (run for path in sorted(SERIES.glob("*.gz")) for run in read_runs(path)):
        for group in list(run["groups"].values())[:MOST_OF_A_RUN]:
            if {"rankme_covariance", "heldout_accuracy"} <= (series := group["series"]).keys():
                curves = series["rankme_covariance"], series["heldout_accuracy"]
                yield task_of(run["steps"], *curves, group["chance"], group.get("unlearnable"))


def in_run(history, random):
    for key in (key for key in history.keys() if key.startswith("rankme_covariance/")):  # noqa: SIM118
        group, (steps, rank) = key.partition("/")[2], history.series(key)
        accuracy, chance = (
            history.series(f"heldout_{x}/{group}")[1] for x in ("accuracy", "chance")
        )
        yield task_of(steps, rank, accuracy, chance[-1], group in random)


def share(tasks, holds):
    return f"{sum(map(holds, tasks))} of {len(tasks)}"


def report(tasks):
    waiting = [task for task in tasks if task.collapse <= LANDMARK < task.acquired]
    for name, among in (
        ("open", waiting),
        ("at chance", [t for t in waiting if t.stirred > LANDMARK]),
    ):
        for has in (True, False):
            chosen = [task for task in among if (task.known <= LANDMARK) == has]
            print(f"{name}, recovered {has}: acquired", share(chosen, lambda t: t.acquired <= 1))
    random = [task for task in tasks if task.is_random]
    print("random answers: collapse", share(random, lambda t: t.collapse <= 1), end="; ")
    print("recovery", share(random, lambda t: t.collapse <= t.recovery <= 1))
    both = [task for task in tasks if task.recovery <= 1 and task.acquired <= 1]
    for name in ("recovery", "stirred") if len(both) > 2 else ():
        rho = spearmanr([getattr(task, name) for task in both], [task.acquired for task in both])[0]
        print(f"ρ of {name} and acquisition, over {len(both)} tasks: {rho:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--random", nargs="*", default=[], help="the tasks with random answers")
    options = parser.parse_args()
    given = [task for run in options.runs for task in in_run(History.load(run), options.random)]
    report(given or list(in_corpus()))
