"""The LLC of reduced-rank regressions against the closed form, and its error against reruns.

python benchmarks/landscape/llc_closed_form.py [--momentum 0 --draws 2000] [--reruns 8]
python benchmarks/landscape/llc_closed_form.py --grid
"""

import argparse
import itertools
import statistics

import torch
from once import measure_once, timed
from regressions import SHAPES, held_out, regression

from geomcallbacks import LLC


def grid(settings, seed):
    """A star marks a note that the chains have not settled."""
    for noise, batch_size in itertools.product((0.1, 1), (64, 128, 256, 512)):
        errors, seconds = [], 0.0
        for shape in SHAPES:
            net, x, y = regression(shape, seed, noise)
            found, took = timed(measure_once, net, LLC(held_out(x, y, batch_size), **settings))
            mark = "*" if "chains" in (found["llc"].note or "") else " "
            errors.append(f"{found['llc'] / shape.learning_coefficient - 1:+4.0%}{mark}")
            seconds += took / len(SHAPES)
        listed = " ".join(errors)
        print(f"Noise {noise:<3}  batches of {batch_size:3}: {listed}  {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--momentum", type=float)
    parser.add_argument("--draws", type=int)
    parser.add_argument("--reruns", type=int, default=1)
    parser.add_argument("--seed", type=int, default=21, help="of the regressions")
    parser.add_argument("--grid", action="store_true", help="vary the noise and the batch size")
    parser.add_argument("--sweep", metavar="PNG", help="draw one regression's ε × γ sweep instead")
    options = parser.parse_args()
    torch.set_num_threads(1)
    settings = {"momentum": options.momentum, "draws": options.draws or "auto"}
    if options.sweep:
        net, x, y = regression(SHAPES[2], seed=3)
        callback = LLC(held_out(x, y), chains=3, draws=200)
        callback.sweep([3e-6, 2e-5, 1e-4, 5e-4], [1, 100, 1000], model=net).plot(options.sweep)
        return
    if options.grid:
        grid(settings, options.seed)
        return
    variances, squared_errors = [], []
    for shape in SHAPES:
        net, x, y = regression(shape, options.seed)
        callbacks = (LLC(held_out(x, y), seed=seed, **settings) for seed in range(options.reruns))
        runs = [timed(measure_once, net, callback) for callback in callbacks]
        (found, seconds), exact = runs[0], shape.learning_coefficient
        print(
            f"{tuple(shape)!s:18} case {shape.case}  exact {exact:5.1f}  "
            f"LLC {found['llc']:6.1f} ± {found['llc_stderr']:.1f} "
            f"({found['llc'] / exact - 1:+.1%})  "
            f"ε {found['llc_step_size']:g}  {seconds:.1f} s  {found['llc'].note or ''}"
        )
        if len(runs) > 1:
            variances.append(statistics.variance(run["llc"] / exact for run, _ in runs))
            squared_errors += [(run["llc_stderr"] / exact) ** 2 for run, _ in runs]
    if variances:
        spread, reported = (statistics.mean(each) ** 0.5 for each in (variances, squared_errors))
        print(f"Spread of reruns {spread:.1%}, reported standard error {reported:.1%}")


if __name__ == "__main__":
    main()
