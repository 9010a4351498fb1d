"""The time to a given spread between reruns of nano's LLC. Run it through peers.py.

Both sides run single chains of one length, at the settings that ours calibrates. The spread falls
with the square root of the number of chains, which gives the time to any spread.
"""

import statistics
import warnings

from nano import nano
from once import measure_once, timed
from peers_llc import collated, devinterp_trace
from torch.nn.functional import cross_entropy

from geomcallbacks import LLC, HeldOut

RERUNS, BURN_IN, DRAWS, BATCH_SIZE, TARGET = 8, 30, 60, 32, 0.02


def loss(model, batch):
    return cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def main():
    net, batch = nano(512)
    batches = collated(*batch, BATCH_SIZE)

    def ours(**settings):
        lengths = {"chains": 1, "burn_in": BURN_IN, "draws": DRAWS}
        return measure_once(net, LLC(HeldOut(batch, batch_size=BATCH_SIZE), **lengths, **settings))

    first, seconds = timed(ours)
    held = {name: float(first[f"llc_{name}"]) for name in ("step_size", "nbeta", "localization")}
    print(f"Calibrated {held}, with one chain, in {seconds:.1f} s: {first['llc']!r}")
    runs, errors = {"geomcallbacks": [], "devinterp": []}, []
    for seed in range(1, RERUNS + 1):
        found, seconds = timed(ours, seed=seed, **held)
        runs["geomcallbacks"].append((float(found["llc"]), seconds))
        errors.append(found["llc_stderr"])
        trace, seconds = timed(
            devinterp_trace, net, batches, loss, *held.values(), BURN_IN + DRAWS, seed
        )
        runs["devinterp"].append((float(trace[BURN_IN:].mean()), seconds))
    for side, found in runs.items():
        values, seconds = zip(*found, strict=True)
        mean, spread, each = (
            statistics.mean(values),
            statistics.stdev(values),
            statistics.mean(seconds),
        )
        needed = each * (spread / mean / TARGET) ** 2
        print(
            f"{side:14} LLC {mean:.1f}, spread {spread:.2f}, {each:.1f} s a chain, "
            f"{needed:.0f} s to a spread of {TARGET:.0%}"
        )
    print(f"Our reported standard error: {statistics.mean(e**2 for e in errors) ** 0.5:.2f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
