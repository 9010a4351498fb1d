"""The table and the figure of docs/callbacks/subspace-pga.md, from an analysis of several models.

    geomcallbacks analyze EleutherAI/pythia-70m EleutherAI/pythia-160m EleutherAI/pythia-410m \\
        --data wikitext2_valid.txt --agreement --out pythia
    python benchmarks/pga_pythia.py pythia docs/figures/pga-pythia.png
"""

import argparse

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from geomcallbacks import History
from geomcallbacks.functional.pga import DETOUR_BELOW

COLUMNS = {
    "pga_layers": "PGA, c = 1",
    "c10/pga_layers": "PGA, c = 10",
    "pga_top_in_readout": "top in readout",
    "probe_layers": "probe accuracy",
    "rankme_layers": "RankMe",
    "isotropy": "isotropy",
    "pga_agreement_inside": "agreement inside",
    "pga_agreement_outside": "outside",
    "pga_agreement_random": "random",
}


def by_block(history, step):
    """One model's values, with its blocks counted from 1."""
    records = history.to_frame().query("step == @step")
    table = pd.DataFrame(
        {
            title: found.value.to_numpy()
            for metric, title in COLUMNS.items()
            if len(found := records[records.key.str.startswith(f"{metric}/")])
        }
    )
    return table.set_axis(table.index + 1)


def draw(tables, path):
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    grid = figure.subplots(
        3, len(tables), sharex="col", sharey="row", height_ratios=(2, 1, 1), squeeze=False
    )
    for (name, table), (pga, probe, rank) in zip(tables.items(), grid.T, strict=True):
        pga.axhline(0, color="0.6", linewidth=0.8)
        for column in ("PGA, c = 1", "PGA, c = 10"):
            pga.plot(table[column], ".-", label=column.removeprefix("PGA, "))
        probe.plot(table["probe accuracy"], ".-", color="C2")
        rank.plot(table["RankMe"], ".-", color="C4")
        for block in table.index[table["PGA, c = 1"] < DETOUR_BELOW]:
            for axes in (pga, probe, rank):
                axes.axvspan(block - 0.5, block + 0.5, color="0.9", linewidth=0, zorder=0)
        pga.set_title(name.rpartition("/")[2])
        rank.set_xlabel("block (detours shaded)")
        rank.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    for axes, label in zip(grid[:, 0], ("PGA z-score", "probe accuracy", "RankMe"), strict=True):
        axes.set_ylabel(label)
    grid[0, 0].legend(title="components removed", frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("analysis", help="the folder of the analysis")
    parser.add_argument("figure", help="the PNG file to write")
    options = parser.parse_args()
    history = History.load(options.analysis)
    tables = {info.data["name"]: by_block(history, info.step) for info in history.info("model")}
    for name, table in tables.items():
        print(f"\n{name}\n{table.to_string(float_format='{:.3g}'.format)}")
    draw(tables, options.figure)
