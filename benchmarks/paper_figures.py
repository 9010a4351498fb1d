"""The figures of docs/recipes/language-models.md, from the runs that the page makes.

python benchmarks/paper_figures.py runs docs/figures
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from geomcallbacks import History

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")
COLUMNS = 3

Lines = dict[str, tuple[History, str]]
"""By label, a run and one of its keys."""


def draw(path: Path, panels: dict[str, Lines], scale: str = "log") -> None:
    rows, columns = -(-len(panels) // COLUMNS), min(COLUMNS, len(panels))
    figure = Figure((max(5, 3.4 * columns), 2.6 * rows + 0.2), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, squeeze=False)
    for axes, (title, lines) in zip(grid.flat, panels.items(), strict=True):
        for colour, (label, (run, key)) in zip(COLOURS, lines.items(), strict=False):
            axes.plot(*run.series(key), color=colour, label=label)
        for step in (event.step for event in run.events if event.kind == "stage_boundary"):
            axes.axvline(step, color="0.75", linewidth=0.8, zorder=0)
        if scale == "log":
            axes.set_xscale("log", nonpositive="mask")
        if len(lines) > 1:
            axes.legend(frameon=False, fontsize=8)
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[-1]:
        axes.set_xlabel("step")
    figure.savefig(path, dpi=100)


def of_one_run(run: History, panels: dict[str, dict[str, str]]) -> dict[str, Lines]:
    return {
        title: {label: (run, key) for label, key in lines.items()}
        for title, lines in panels.items()
    }


INDUCTION = {
    "LLC": {"": "llc/text"},
    "Cross-entropy": {
        "against bigrams": "bigram_score/text",
        "held-out loss": "heldout_loss/text",
        "commonest 3-grams": "ngram_loss/text/3",
    },
    "Highest attention score": {
        "previous token": "previous_token/text",
        "prefix matching": "prefix_matching/repeated",
    },
    "RankMe (covariance)": {"": "rankme/text"},
    "Echolalia and memorisation": {
        "echolalia": "echolalia/text",
        "n-gram memorisation": "ngram_memorization/text",
    },
    "Copying accuracy": {"": "heldout_accuracy/repeated"},
}
REGRESSION = {
    "LLC": {"": "llc/val"},
    "Loss on the k-th y": {f"k = {k}": f"loss_at/val/{k}" for k in (1, 2, 4, 8)},
    "Distance from a predictor": {"zero": "zero_distance/val", "ridge": "ridge_distance/val"},
    "R²": {
        "as trained": "heldout_r2/val",
        "x × 3": "heldout_r2/inputs_x3",
        "w × 3": "heldout_r2/tasks_x3",
        "x × 10": "heldout_r2/inputs_x10",
    },
    "Previous-token score": {"": "previous_token/val"},
    "Mean layer-norm weight": {
        "final": "norm_weight/val/norm",
        "first attention": "norm_weight/val/blocks.0.attention.0",
        "second attention": "norm_weight/val/blocks.1.attention.0",
    },
}
POSTTRAINING = {"RankMe": "rankme/{}", "pass@1": "pass_at/{}/1", "pass@256": "pass_at/{}/256"}


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the figures of two papers' results.")
    parser.add_argument("runs", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    runs, out = options.runs, options.out

    draw(out / "induction-stages.png", of_one_run(History.load(runs / "induction"), INDUCTION))
    draw(out / "icl-stages.png", of_one_run(History.load(runs / "icl"), REGRESSION))
    toys = {
        name: (History.load(runs / f"toy-{name}"), "rankme/train")
        for name in ("quick", "balanced", "no-bottleneck")
    }
    draw(out / "phases-toy.png", {"RankMe (covariance)": toys})
    methods = {name.upper(): History.load(runs / name) for name in ("sft", "dpo", "rl")}
    panels = {
        f"{task}: {title}": {name: (run, key.format(task)) for name, run in methods.items()}
        for task in ("SORT2", "ADD2")
        for title, key in POSTTRAINING.items()
    }
    draw(out / "posttraining-methods.png", panels, scale="linear")


if __name__ == "__main__":
    main()
