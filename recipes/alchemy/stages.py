"""The three factors of some finished runs, and what their predictions are adjacent to."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from geomcallbacks import History

from .events import STAGE_LABELS

_FACTORS = {f"event_{stage}": label for stage, label in STAGE_LABELS.items()}
_ADJACENCY = {"reward/event_adjacent": "Adjacent in reward", "cube/event_adjacent": "On the cube"}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m geomrecipes.alchemy.stages", description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="DIR")
    parser.add_argument("--out", type=Path, default="stages.png", metavar="FILE")
    options = parser.parse_args(arguments)
    try:
        histories = {run: History.load(run) for run in options.runs}
    except ValueError as error:
        parser.error(str(error))
    figure = Figure((3.3 * len(histories) + 0.5, 5), layout="constrained")
    top, bottom = figure.subplots(2, len(histories), squeeze=False, sharex="col", sharey=True)
    for (run, history), factors, adjacency in zip(histories.items(), top, bottom, strict=True):
        if not all(f"{metric}/val" in history for metric in _FACTORS | _ADJACENCY):
            parser.error(f"{run} isn't a run of the Alchemy recipe.")
        _draw(factors, history, _FACTORS, first_color=0)
        _draw(adjacency, history, _ADJACENCY, first_color=3)
        factors.set(title=run.resolve().name, ylim=(0, 1.03))
        adjacency.set(xlabel="Step")
        print(f"{run}: {describe(history)}")
    for axes, label in ((top[0], "Factor"), (bottom[0], "Share of predictions, given A")):
        axes.set_ylabel(label)
        axes.legend(title="Dotted: chance", frameon=False, fontsize="small", loc="lower right")
    figure.savefig(options.out, dpi=90)


def describe(history: History) -> str:
    """Describes each stage's step, the last accuracy, and the step where P[B|A] is lowest."""
    found = {stage: history.first(f"event_{stage}_completed/val") for stage in STAGE_LABELS}
    parts = [
        f"{stage} {record[1]:.0f}" if record else f"{stage} -" for stage, record in found.items()
    ]
    parts.append(f"accuracy {history.series('heldout_accuracy/val')[1][-1]:.3f}")
    # Before training, few predictions are in the chemistry and the factor is noise.
    if trained := [(v, at) for at, v in zip(*history.series("event_B/val"), strict=True) if at]:
        lowest, step = min(trained)
        parts.append(f"P[B|A] lowest at step {step}: {lowest:.2f}")
        for metric, label in _ADJACENCY.items():
            rates = dict(zip(*history.series(f"{metric}/val"), strict=True))
            parts.append(f"{label.lower()} {rates[step]:.2f}")
    return ", ".join(parts)


def _draw(axes: Axes, history: History, metrics: dict[str, str], first_color: int) -> None:
    for index, (metric, label) in enumerate(metrics.items(), first_color):
        axes.plot(*history.series(f"{metric}/val"), color=f"C{index}", label=label)
        axes.plot(*history.series(f"{metric}_chance/val"), color=f"C{index}", ls=":", lw=1)


if __name__ == "__main__":
    main()
