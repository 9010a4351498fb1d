"""The steps to each stage against the hop count, for composition and decomposition."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .episodes import HOPS, Task, TaskName
from .events import STAGE_LABELS, STAGES
from .sweeping import Run, claim_folder, make_parser

TASKS: tuple[TaskName, ...] = ("composition", "decomposition")

_BESIDE = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
_HOP_COLORS = {2: "black", 3: "tab:red", 4: "tab:cyan", 5: "tab:purple"}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("hops", __doc__)
    parser.add_argument("--tasks", choices=TASKS, nargs="+", default=TASKS)
    parser.add_argument("--hops", type=int, choices=HOPS, nargs="+", default=HOPS)
    options, overrides = parser.parse_known_args(arguments)
    claim_folder(options.out, {"sweep": "hops", "scale": options.scale, "overrides": overrides})
    runs = {
        (Task(task, hops), seed): Run(
            options.out / f"{task}-{hops}-seed{seed}",
            f"{task}-{options.scale}",
            seed,
            [*overrides, f"--model.task={task}", f"--model.hops={hops}"],
        )
        for seed in options.seeds
        for hops in sorted(options.hops)
        for task in options.tasks
    }
    table = tabulate(runs)
    table.to_csv(options.out / "hops.csv", index=False)
    draw(table, runs, options.out / "hops.png")
    shown = table.step.astype(str).where(~table.censored, ">" + table.step.astype(str))
    by_seed = shown.groupby([table.task, table.hops, table.stage]).agg(" ".join)
    print("Steps to each stage, by seed:", by_seed.unstack().to_string(), sep="\n")
    print(f"The table and the figure are in {options.out}.")


def tabulate(runs: dict[tuple[Task, int], Run]) -> pd.DataFrame:
    """Trains the missing runs, and returns a row for each stage of each run.

    Where ``censored``, the stage wasn't complete by ``step``.
    """
    rows = []
    for (task, seed), run in runs.items():
        outcome, blind = run.outcome(), task.accuracy_without_transitions()
        rows += [
            {
                "task": task.name,
                "hops": task.hops,
                "seed": seed,
                "stage": stage,
                "step": outcome.last_step if step is None else step,
                "censored": step is None,
                "final_accuracy": outcome.accuracy,
                "accuracy_without_transitions": blind,
            }
            for stage, step in outcome.completed.items()
        ]
    return pd.DataFrame(rows)


def draw(table: pd.DataFrame, runs: dict[tuple[Task, int], Run], path: Path) -> None:
    names = list(table.task.unique())
    figure = Figure((4.2 * len(names) + 1.5, 6.2), layout="constrained")
    top, bottom = figure.subplots(2, len(names), squeeze=False, sharey="row")
    for name, stages, curves in zip(names, top, bottom, strict=True):
        _draw_stages(stages, table[table.task == name])
        stages.set(title=name.capitalize(), xlabel="Hops", xticks=sorted(table.hops.unique()))
        _draw_accuracy(curves, {key: run for key, run in runs.items() if key[0].name == name})
    top[0].set(ylabel="Step at which the stage is complete", ylim=(0, None))
    top[-1].legend(title="Median and seeds\n△ not by then", **_BESIDE)
    bottom[0].set(ylabel="Accuracy on unseen chemistries", ylim=(0, 1.02))
    bottom[-1].legend(title="Dashed: without\ntransitions", **_BESIDE)
    figure.savefig(path, dpi=90)


def _draw_stages(axes: Axes, table: pd.DataFrame) -> None:
    for index, stage in enumerate(STAGES):
        rows, color, shift = table[table.stage == stage], f"C{index}", 0.05 * (index - 1)
        medians = rows.step.where(~rows.censored, float("inf")).groupby(rows.hops).median()
        axes.plot(medians.index + shift, medians, color=color, label=STAGE_LABELS[stage])
        done, cut = rows[~rows.censored], rows[rows.censored]
        axes.scatter(done.hops + shift, done.step, 14, color)
        axes.scatter(cut.hops + shift, cut.step, 40, "none", marker="^", edgecolors=color)


def _draw_accuracy(axes: Axes, runs: dict[tuple[Task, int], Run]) -> None:
    for task in dict.fromkeys(task for task, _ in runs):
        color = _HOP_COLORS[task.hops]
        for run in (run for key, run in runs.items() if key[0] == task):
            [line] = axes.plot(*run.history().series("heldout_accuracy/val"), color=color, lw=1)
        line.set_label(f"{task.hops} hops")
        axes.axhline(task.accuracy_without_transitions(), color=color, ls="--", lw=0.8)
    axes.set_xlabel("Step")


if __name__ == "__main__":
    main()
