"""The paper's claims against runs of several sizes, smallest first.

python -m geomrecipes.algorithmic.claims DIR DIR...
"""

import argparse
import statistics

from geomcallbacks import History
from geomcallbacks.detection import GroupSummary, compare_runs, summarize

_HARD = ("ADD", "MOD", "MUL")
_CLEAR = 0.1  # of accuracy


def _lowest(history: History, task: GroupSummary) -> tuple[float, int]:
    """The floor with its step or, where there was no collapse, the lowest before acquisition."""
    if task.floor is not None and task.floor_step is not None:
        return task.floor, task.floor_step
    steps, ranks = history.series(f"rankme/{task.group}")
    end = steps[-1] if task.acquired is None else task.acquired
    return min((rank, step) for step, rank in zip(steps, ranks, strict=True) if step <= end)


def _is_top_down(history: History, task: GroupSummary) -> bool:
    """Whether the last layer is the lowest at the headline's floor."""
    keys = [key for key in history.keys() if key.startswith(f"rankme_layers/{task.group}/")]  # noqa: SIM118
    _, step = _lowest(history, task)
    ranks = [dict(zip(*history.series(key), strict=True))[step] for key in keys]
    return ranks[-1] == min(ranks)


def _probe_leads(history: History, task: GroupSummary) -> bool:
    """Whether, before acquisition, a probe beats both the model and its own score at step 0."""
    steps, gaps = history.series(f"probe_gap/{task.group}")
    scores = history.series(f"probe_accuracy/{task.group}")[1]
    return any(
        0 < step < (task.acquired or 0) and min(gap, score - scores[0]) >= _CLEAR
        for step, gap, score in zip(steps, gaps, scores, strict=True)
    )


def describe(history: History) -> str:
    tasks = summarize(history)
    hard = [task for task in tasks if task.group.startswith(_HARD)]
    acquired = [task for task in hard if task.acquired]
    floors = {
        family: statistics.mean(_lowest(history, t)[0] for t in hard if t.group.startswith(family))
        for family in _HARD
    }
    counts = {
        "acquired": (sum(task.acquired is not None for task in tasks), tasks),
        "hard tasks that collapse": (sum(task.collapse is not None for task in hard), hard),
        "last layer lowest": (sum(_is_top_down(history, task) for task in hard), hard),
        "recovery well before": (sum(task.difficulty == "hard" for task in acquired), acquired),
        "probe first": (sum(_probe_leads(history, task) for task in acquired), acquired),
    }
    found = [f"{family} floor {floor:.1f}" for family, floor in floors.items()]
    return "; ".join(found + [f"{name} {n} of {len(of)}" for name, (n, of) in counts.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="DIR")
    histories = {run: History.load(run) for run in parser.parse_args().runs}
    *smaller, largest = histories
    for run, history in histories.items():
        print(f"{run}: {describe(history)}")
    for run in smaller:
        print(f"{run} against {largest}: {compare_runs(histories[run], histories[largest])}")


if __name__ == "__main__":
    main()
