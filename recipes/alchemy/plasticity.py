"""How much freezing each layer, from each time on, delays each stage."""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import pandas as pd
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from geomcallbacks import FreezeLayers

from .episodes import TaskName
from .events import STAGE_LABELS, STAGES
from .sweeping import Outcome, Run, SaveAt, at_least, claim_folder, make_parser

_COLUMNS = ["seed", "layer", "time", "stage", "control", "step", "delay", "censored"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser("plasticity", __doc__)
    parser.add_argument("--task", choices=get_args(TaskName), default="withheld")
    parser.add_argument(
        "--times", type=at_least(0), nargs="+", default=[0, 25, 50, 100], help="steps to freeze at"
    )
    parser.add_argument("--layers", nargs="+", help="default: the embedding and each block")
    parser.add_argument("--duration", type=at_least(1), help="steps to freeze for; default: all")
    options, overrides = parser.parse_known_args(arguments)
    config, options.times = f"{options.task}-{options.scale}", sorted(set(options.times))
    baselines = [
        Run(options.out / f"seed{seed}" / "baseline", config, seed, overrides)
        for seed in dict.fromkeys(options.seeds)
    ]
    options.layers = _choose_layers(parser, options.layers, baselines[0])
    settings = {"config": config, "times": options.times, "duration": options.duration}
    claim_folder(options.out, {"sweep": "plasticity", "overrides": overrides} | settings)
    rows = [row for baseline in baselines for row in branch(baseline, options)]
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table.to_csv(options.out / "plasticity.csv", index=False)
    if table.empty:
        raise SystemExit(
            "There is no delay to measure: no control completed a stage after its branching "
            "step. Choose earlier --times, or raise --trainer.max_steps."
        )
    cells = median_delays(table)
    draw(cells, options.layers, options.times, options.out / "plasticity.png")
    print("Median delay in steps:", cells.label.unstack(fill_value="").to_string(), sep="\n")
    print(f"The table and the figure are in {options.out}.")


def branch(baseline: Run, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Trains the missing branches of a baseline, and yields their delays.

    A branch keeps the baseline's optimizer state and batches.
    """
    checkpoints = SaveAt(baseline.folder, options.times)
    outcome = baseline.outcome([checkpoints])
    for time in options.times:
        if not any(_is_ahead(outcome, stage, time) for stage in STAGES):
            continue
        origin = checkpoints.path(time) if time else None
        control = _beside(baseline, f"control-from-{time}").outcome(origin=origin)
        for layer in options.layers:
            until = options.duration and time + options.duration
            freeze = FreezeLayers(f"net.{layer}", start=time, until=until)
            frozen = _beside(baseline, f"{layer}-from-{time}").outcome([freeze], origin)
            for row in delays(control, frozen, time):
                yield {"seed": baseline.seed, "layer": layer, "time": time} | row


def delays(control: Outcome, frozen: Outcome, time: int) -> Iterator[dict[str, Any]]:
    """Yields the delay of each stage that the control completed: a lower bound, if censored."""
    for stage, reference in control.completed.items():
        if reference is not None and _is_ahead(control, stage, time):
            reached = frozen.completed[stage]
            step = frozen.last_step if reached is None else reached
            yield {
                "stage": stage,
                "control": reference,
                "step": step,
                "delay": step - reference,
                "censored": reached is None,
            }


def median_delays(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the medians over seeds, marked ``>`` where a censored run could move one."""
    cell = [table.stage, table.layer, table.time]
    least = table.delay.groupby(cell).median()
    most = table.delay.where(~table.censored, math.inf).groupby(cell).median()
    label = least.map("{:.0f}".format)
    return pd.DataFrame({"delay": least, "label": label.where(most == least, ">" + label)})


def draw(cells: pd.DataFrame, layers: Sequence[str], times: Sequence[int], path: Path) -> None:
    size = (len(STAGES) * (0.6 * len(times) + 0.6) + 1.6, 0.45 * len(layers) + 1.3)
    figure = Figure(size, layout="constrained")
    limit = max(10.0, cells.delay.abs().max())
    norm = CenteredNorm(halfrange=limit)
    panels = figure.subplots(1, len(STAGES), sharey=True)
    for stage, axes in zip(STAGES, panels, strict=True):
        grid = cells.reindex(pd.MultiIndex.from_product([[stage], layers, times]))
        values = grid.delay.to_numpy().reshape(len(layers), -1)
        image = axes.imshow(values, "RdBu_r", norm, aspect="auto")
        for index, (delay, label) in enumerate(grid.fillna({"label": "–"}).to_numpy()):
            row, column = divmod(index, len(times))
            color = "white" if abs(delay) > 0.6 * limit else "black"
            axes.text(column, row, label, color=color, ha="center", va="center", size="small")
        axes.set(title=STAGE_LABELS[stage], xlabel="Frozen from step")
        axes.set_xticks(range(len(times)), map(str, times))
        axes.set_yticks(range(len(layers)), layers)
    figure.colorbar(image, ax=panels, label="Delay in steps", format="%d")
    figure.savefig(path, dpi=90)


def _is_ahead(outcome: Outcome, stage: str, time: int) -> bool:
    step = outcome.completed[stage]
    return step is not None and step > time


def _beside(run: Run, name: str) -> Run:
    return replace(run, folder=run.folder.with_name(name))


def _choose_layers(parser: argparse.ArgumentParser, given: list[str] | None, run: Run) -> list[str]:
    net = run.build().model.net
    default = ["embedding", *(f"blocks.{index}" for index in range(len(net.blocks)))]
    known = {name for name, module in net.named_modules() if name and list(module.parameters())}
    for layer in set(given or ()) - known:
        parser.error(f"the model has no layer {layer!r}. It has {', '.join(default)} and head.")
    return list(dict.fromkeys(given or default))


if __name__ == "__main__":
    main()
