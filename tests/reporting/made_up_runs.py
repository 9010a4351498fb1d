"""Histories whose every fact is known, since it is written down here."""

import numpy as np

from geomcallbacks.detection.plan import Plan
from geomcallbacks.detection.settings import Criterion, wire
from geomcallbacks.history import Curve, Event, History, Info, Measurement, topics
from geomcallbacks.history.journal import Journal

STEPS = [0, 10, 20, 50, 100, 200, 400, 700, 1000, 1500, 2000]
RANK = [20, 18, 12, 5, 3, 4, 9, 14, 16, 15, 15]
LEARNED = [0, 0, 0, 0, 0, 0.05, 0.1, 0.3, 0.8, 0.95, 1]
UNLEARNED = [0, 0, 0, 0, 0, 0, 0.02, 0.05, 0.1, 0.2, 0.3]
ALPHA = 1.5
AWKWARD = ["<script>alert(1)</script>", r"$x$ and $\frac{$", "en/fr", "加法", "a|b *c* _d_ [e](f)"]


def made_up_run(
    groups=("add", "mul"), layers=("blocks.0", "blocks.1"), *, rich=False, horizon=4000
):
    """Every other group is acquired at step 1000. The rest have an open forecast."""
    rows = [Measurement(step, {}) for step in STEPS]
    later = []
    for number, group in enumerate(groups):
        learns = number % 2 == 0
        for index, row in enumerate(rows):
            row.values.update(_scalars(group, number, index, layers, rich))
            later += _curves(group, row.step) if rich else ()
            if row.step >= 400 and (not learns or row.step < 1000):
                numbers = (0.9, 800, 1100, 1600) if learns else (0.72, 2400, 3000, 3800)
                names = (f"forecast_{n}/{group}" for n in ("probability", "low", "median", "high"))
                row.values.update(zip(names, numbers, strict=True))
        kinds = {"collapse": 20, "recovery": 400}
        kinds |= {"precursor": 700, "acquired": 1000} if learns else {}
        kinds |= {"stage_boundary": 200} if rich else {}
        later += [Event(kind, group, at, at, f"{kind} of {group}") for kind, at in kinds.items()]
    plan = Plan(wire(rows[0].values, "rankme", "heldout_accuracy", "auto"), Criterion(), horizon)
    names = {"signal": "rankme", "behavior": "heldout_accuracy"}
    return History([Info(0, topics.DETECTOR, plan.as_data() | {"names": names}), *rows, *later])


def _scalars(group, number, index, layers, rich):
    rank = RANK[index] + 0.5 * number
    accuracy = (UNLEARNED if number % 2 else LEARNED)[index]
    values = {f"rankme/{group}": rank, f"heldout_accuracy/{group}": accuracy}
    for depth, layer in enumerate(layers, 1):
        share = depth / len(layers)
        values[f"rankme_layers/{group}/{layer}"] = share * rank + (1 - share) * 20
        if rich:
            values[f"probe_layers/{group}/{layer}"] = share * accuracy
            values[f"pga_layers/{group}/{layer}"] = index * float(np.sin(5 * share))
    if rich:
        extra = {"alpha_req": ALPHA, "llc": 10 + 3 * index - 2 * (index > 4), "llc_stderr": 1.0}
        extra |= {"hessian_top": 2.0 + index, "hessian_top_2": 1.0 + index / 2}
        extra |= {"event_coarse": accuracy**0.3, "event_exact": accuracy, "event_exact_count": 512}
        values |= {f"{name}/{group}": value for name, value in extra.items()}
    return values


def _curves(group, step):
    ranks, grid = np.unique(np.geomspace(1, 128, 20).round()), np.linspace(-2, 14, 80)
    density = np.exp(-2 * grid**2) + 1e-3 * np.exp(-2 * (grid - 2 - STEPS.index(step)) ** 2)
    draws = np.arange(40.0)
    chains = {f"chain_{n}": 1 - np.exp(-draws / 5) + 0.05 * np.sin(draws * n) for n in (0, 1, 2)}
    columns = {
        "eigenspectrum": {
            "rank": ranks,
            "eigenvalue": (1 + step) * ranks**-ALPHA,
            "fit_ranks": np.array([12.0, 100]),
        },
        "hessian_density": {"eigenvalue": grid, "density": density},
        "llc_traces": {"draw": draws, **chains},
    }
    return [
        Curve(step, f"{name}/{group}", {key: array.tolist() for key, array in found.items()})
        for name, found in columns.items()
    ]


def saved(history, folder):
    Journal(history, str(folder)).write(final=True)
    return folder
