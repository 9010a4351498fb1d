"""The paper's claims against runs of several seeds or sizes, with the largest last.

python -m geomrecipes.algorithmic.claims DIR DIR...
"""

import argparse
import statistics
from collections.abc import Sequence

from geomcallbacks import History
from geomcallbacks.detection import GroupSummary, compare_runs, summarize

_HARD, _EASY = ("ADD", "MOD", "MUL"), ("COPY", "REV", "SORT", "CMP")
_CLEAR = 0.1  # of accuracy


def _lowest(history: History, task: GroupSummary) -> tuple[float, int]:
    """Returns the paper's floor, the signal's lowest value before acquisition, and its step."""
    steps, ranks = history.series(task.keys["signal"])
    end = steps[-1] if task.acquired is None else task.acquired
    return min((rank, step) for step, rank in zip(steps, ranks, strict=True) if step <= end)


def _is_top_down(history: History, task: GroupSummary) -> bool:
    """Tells whether the last layer is the lowest at the headline's floor."""
    keys = [key for key in history.keys() if key.startswith(f"rankme_layers/{task.group}/")]  # noqa: SIM118
    _, step = _lowest(history, task)
    ranks = [dict(zip(*history.series(key), strict=True))[step] for key in keys]
    return ranks[-1] == min(ranks)


def _probe_leads(history: History, task: GroupSummary) -> bool:
    """Tells whether, before acquisition, a probe beats the model and its own score at step 0."""
    steps, gaps = history.series(f"probe_gap/{task.group}")
    scores = history.series(f"probe_accuracy/{task.group}")[1]
    return any(
        0 < step < (task.acquired or 0) and min(gap, score - scores[0]) >= _CLEAR
        for step, gap, score in zip(steps, gaps, scores, strict=True)
    )


def _recovers_first(task: GroupSummary) -> bool:
    kinds = [event.kind for event in task.events]
    return "recovery" in kinds[: kinds.index("acquired")]


def describe(history: History) -> str:
    tasks = summarize(history)
    hard = [task for task in tasks if task.group.startswith(_HARD)]
    easy = [task for task in tasks if task.group.startswith(_EASY) and task.acquired]
    acquired = [task for task in hard if task.acquired]
    floors = {
        family: statistics.mean(_lowest(history, t)[0] for t in hard if t.group.startswith(family))
        for family in _HARD
    }
    counts = {
        "acquired": (sum(task.acquired is not None for task in tasks), tasks),
        "hard tasks that collapse": (sum(task.collapse is not None for task in hard), hard),
        "last layer lowest": (sum(_is_top_down(history, task) for task in hard), hard),
        "recovery announced first": (sum(map(_recovers_first, acquired)), acquired),
        "called hard": (sum(task.difficulty == "hard" for task in acquired), acquired),
        "easy tasks with no gap": (sum(task.difficulty == "easy" for task in easy), easy),
        "probe first": (sum(_probe_leads(history, task) for task in acquired), acquired),
    }
    found = [f"{family} floor {floor:.1f}" for family, floor in floors.items()]
    return "; ".join(found + [f"{name} {n} of {len(of)}" for name, (n, of) in counts.items()])


def table(histories: Sequence[History]) -> str:
    """Returns a row for each task: its floors, first recoveries and acquisitions, run by run."""
    rows = ["| Task | Floor | First recovery | Acquired |"]
    for tasks in zip(*map(summarize, histories), strict=True):
        floors = (f"{_lowest(*pair)[0]:.1f}" for pair in zip(histories, tasks, strict=True))
        risen = (next((e.step for e in t.events if e.kind == "recovery"), None) for t in tasks)
        steps = ([f"{s:,}" if s else "–" for s in x] for x in (risen, (t.acquired for t in tasks)))
        rows.append(f"| {tasks[0].group} | {' | '.join(map(' / '.join, (floors, *steps)))} |")
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="DIR")
    histories = {run: History.load(run) for run in parser.parse_args().runs}
    *smaller, largest = histories
    print(table(list(histories.values())))
    for run, history in histories.items():
        print(f"{run}: {describe(history)}")
    for run in smaller:
        print(f"{run} against {largest}: {compare_runs(histories[run], histories[largest])}")


if __name__ == "__main__":
    main()
