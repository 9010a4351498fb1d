"""The time to a given spread between reruns of nano's LLC. Run it through peers.py.

Both sides run chains of one length, on one loss, at the settings that ours calibrates. The spread
falls with the square root of the number of chains, which gives the time to any spread.
"""

import math
import statistics
import warnings
from functools import partial

from nano import nano
from once import measure_once, timed
from peers_llc import collated, devinterp_trace
from torch.nn.functional import cross_entropy

from geomcallbacks import LLC, HeldOut

RERUNS, BURN_IN, DRAWS, BATCH_SIZE, TARGET = 24, 30, 60, 32, 0.02


def main():
    net, batch = nano(512)
    batches = collated(*batch, BATCH_SIZE)
    targets_in_a_batch = (batch[1] >= 0).sum() / len(batches)

    def loss(model, batch):
        """Its mean over the batches is the mean over all targets, as ours is."""
        total = cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum")
        return total / targets_in_a_batch

    def ours(**settings):
        held_out = HeldOut(batch, batch_size=BATCH_SIZE)
        found = measure_once(net, LLC(held_out, burn_in=BURN_IN, draws=DRAWS, **settings))
        return {name: float(value) for name, value in found.items()}

    def theirs(seed):
        trace = devinterp_trace(net, batches, loss, *held.values(), BURN_IN + DRAWS, seed)
        return {"llc": float(trace[BURN_IN:].mean())}

    first, seconds = timed(ours, chains=1)
    held = {name: first[f"llc_{name}"] for name in ("step_size", "nbeta", "localization")}
    print(f"Calibrated {held}, with one chain, in {seconds:.1f} s")
    sides = {
        "devinterp": theirs,
        "one chain": partial(ours, chains=1, **held),
        "four chains": partial(ours, chains=4, **held),
    }
    for side, run in sides.items():
        found, seconds = zip(*(timed(run, seed=101 + n) for n in range(RERUNS)), strict=True)
        values, each = [one["llc"] for one in found], statistics.mean(seconds)
        mean, spread = statistics.mean(values), statistics.stdev(values)
        reported = statistics.mean(one.get("llc_stderr", math.nan) ** 2 for one in found) ** 0.5
        print(
            f"{side:12} LLC {mean:.1f}, spread {spread:.2f}, standard error {reported:.2f}, "
            f"{each:.1f} s, {each * (spread / mean / TARGET) ** 2:.1f} s to {TARGET:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
