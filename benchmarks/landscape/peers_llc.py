"""The time to a given RMS error of the LLC on reduced-rank regressions. Run it through peers.py.

Both sides sample the same density on the same minibatches. Ours finds its own step size, and that
is timed. devinterp gets the best step size and length of a grid, the exact loss at the weights,
and minibatches that are collated in advance. Its shorter runs are the starts of one long chain.
"""

import itertools
import math
import warnings
from collections import defaultdict

import numpy as np
import torch
from devinterp.slt.sampler import estimate_learning_coeff_with_summary
from once import measure_once, timed
from regressions import BATCH_SIZE, EXAMPLES, SHAPES, held_out, regression
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from geomcallbacks import LLC

NBETA, LOCALIZATION = EXAMPLES / math.log(EXAMPLES), 1.0
SEEDS, TARGETS = (22, 23), (0.15, 0.1, 0.07, 0.05)
CHAINS, DRAWS = (4, 8), (14, 20, 28, 40, 56, 80, 112)
STEP_SIZES, LENGTHS = (2e-5, 5e-5, 1e-4, 2e-4), (250, 350, 500, 700, 1000, 1400, 2000, 2800, 4000)


class Batches(DataLoader):
    """Serves ready-made batches, without a DataLoader's cost for each."""

    def __init__(self, batches):
        super().__init__(range(sum(len(x) for x, _ in batches)), len(batches[0][0]))
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def collated(inputs, targets, size):
    # Copies, since devinterp pickles its loader and a view would bring all the data along.
    pairs = zip(inputs.split(size), targets.split(size), strict=True)
    return [(x.clone(), y.clone()) for x, y in pairs]


def devinterp_trace(net, batches, loss, step_size, nbeta, localization, steps, seed):
    """One chain's estimate at each step."""
    with torch.no_grad():
        baseline = float(np.mean([float(loss(net, batch)) for batch in batches]))
    found = estimate_learning_coeff_with_summary(
        net,
        Batches([batches[i] for i in np.random.default_rng(seed).permutation(len(batches))]),
        callbacks=[],
        evaluate=loss,
        optimizer_kwargs={"lr": step_size, "nbeta": nbeta, "localization": localization},
        num_draws=steps,
        num_chains=1,
        init_loss=baseline,
        seed=seed,
        verbose=False,
    )
    return nbeta * (found["loss/trace"][0] - baseline)


def compare(shape, seed):
    """Yields each side and setting with its estimate and CPU seconds."""
    net, x, y = regression(shape, seed)
    batches = collated(x, y, BATCH_SIZE)

    def loss(model, batch):
        return mse_loss(model(batch[0]), batch[1])

    for chains, draws in itertools.product(CHAINS, DRAWS):
        settings = {"localization": LOCALIZATION, "chains": chains, "draws": draws, "seed": seed}
        found, seconds = timed(measure_once, net, LLC(held_out(x, y), momentum=0.8, **settings))
        yield ("geomcallbacks", f"{chains} chains, draws={draws}"), found["llc"], seconds
    for step_size in STEP_SIZES:
        settings = (step_size, NBETA, LOCALIZATION, LENGTHS[-1], seed)
        try:
            trace, seconds = timed(devinterp_trace, net, batches, loss, *settings)
        except RuntimeError as error:
            if "NaN detected" not in str(error):
                raise
            trace, seconds = np.full(LENGTHS[-1], math.inf), math.nan
        for steps in LENGTHS:
            setting = f"ε={step_size:g}, {steps} steps"
            yield (
                ("devinterp", setting),
                trace[steps // 3 : steps].mean(),
                seconds * steps / len(trace),
            )


def main():
    runs = defaultdict(list)
    for seed in SEEDS:
        for shape in SHAPES:
            for key, value, seconds in compare(shape, seed):
                runs[key].append((value / shape.learning_coefficient - 1, seconds))
    table = []
    for (side, setting), found in sorted(runs.items(), key=lambda item: item[0][0]):
        errors, seconds = np.array(found).T
        table.append((side, setting, np.sqrt(np.mean(errors**2)), np.nanmean(seconds)))
        print("{:14} {:24} RMS error {:6.1%}  {:5.2f} s".format(*table[-1]))
    for target in TARGETS:
        best = {
            side: min((s for name, _, e, s in table if name == side and e <= target), default=None)
            for side in ("geomcallbacks", "devinterp")
        }
        times = (f"{side} {s:.2f} s" if s else f"{side} not reached" for side, s in best.items())
        print(f"To {target:.0%}:", ", ".join(times))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
