"""The top five Hessian eigenvalues of nano, from cold. Run it through peers.py.

Each side gets the cheapest setting at which all five are within 1e-3 of a float64 reference,
which no user could know in advance. The sides then take turns, and the median CPU time counts.
"""

import copy
import statistics
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from curvlinops import HessianLinearOperator
from hessian_eigenthings import HessianOperator, lanczos
from nano import nano
from once import measure_once, timed
from pyhessian import hessian
from scipy.sparse.linalg import eigsh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from geomcallbacks import HeldOut, HessianSpectrum

K, ACCURACY, ROUNDS = 5, 1e-3, 5
net, batch = nano(32)
unfused = partial(sdpa_kernel, SDPBackend.MATH)  # the peers' exact products fail without it


def loss(logits, targets):
    return cross_entropy(logits.flatten(0, 1), targets.flatten())


class Flat(torch.nn.Module):
    """curvlinops wants a stock loss, with the classes on the second axis."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens).flatten(0, 1)


def ours(**settings):
    only_top = {"smallest": False, "trace_probes": 0, "density_probes": 0}
    callback = HessianSpectrum(HeldOut(batch), k=K, **only_top, **settings)
    return list(measure_once(net, callback).values())


def eigenthings(max_iter, **settings):
    operator = HessianOperator(net, [batch], lambda m, b: loss(m(b[0]), b[1]), **settings)
    with nullcontext() if settings else unfused():
        return lanczos(operator, k=K, max_iter=max_iter, which="LA", seed=0).eigenvalues.tolist()


def curvlinops(tol, ncv=None, model=net):
    model, data = Flat(model).eval(), [(batch[0], batch[1].flatten())]
    with unfused():
        operator = HessianLinearOperator(
            model,
            torch.nn.CrossEntropyLoss(),
            list(model.parameters()),
            data,
            check_deterministic=False,
        ).to_scipy()
        start = np.random.default_rng(0).standard_normal(operator.shape[0])
        return eigsh(operator, K, which="LA", tol=tol, ncv=ncv, v0=start)[0][::-1].tolist()


def pyhessian(tol):
    torch.manual_seed(0)
    with unfused():
        found = hessian(copy.deepcopy(net), loss, data=batch, cuda=False)
        return sorted(found.eigenvalues(top_n=K, tol=tol)[0], reverse=True)


STEPS = range(15, 31)
DIFFERENCES = {"method": "finite_difference"}
LADDERS = {
    "geomcallbacks": [partial(ours, tolerance=t) for t in (0.05, 0.03, 0.02, 0.01, 0.001)],
    "geomcallbacks, default tolerance": [ours],
    "hessian-eigenthings": [partial(eigenthings, n) for n in STEPS],
    "hessian-eigenthings, differences": [partial(eigenthings, 20, **DIFFERENCES)],
    "hessian-eigenthings, tuned differences": [
        partial(eigenthings, n, **DIFFERENCES, fd_eps=2e-4) for n in STEPS
    ],
    "curvlinops": [partial(curvlinops, 0.1, n) for n in STEPS] + [partial(curvlinops, 1e-3)],
    "pyhessian": [partial(pyhessian, 1e-3)],
}


def main():
    reference = np.array(curvlinops(1e-5, model=copy.deepcopy(net).double()))
    print("curvlinops in float64:", reference.round(4))
    chosen = {}
    for name, ladder in LADDERS.items():
        for run in ladder:
            if (error := np.abs(np.array(run()) / reference - 1).max()) <= ACCURACY:
                break
        chosen[name] = run, error
    seconds = {name: [] for name in chosen}
    for round_ in range(ROUNDS):
        for name, (run, error) in chosen.items():
            if error <= ACCURACY or round_ == 0:
                seconds[name].append(timed(run)[1])
    for name, (run, error) in chosen.items():
        ratios = [a / b for a, b in zip(seconds[name], seconds["geomcallbacks"], strict=False)]
        setting = f"{getattr(run, 'args', '')} {getattr(run, 'keywords', '')}"
        print(
            f"{name:40} {statistics.median(seconds[name]):5.2f} s  "
            f"{statistics.median(ratios):5.2f}x ({min(ratios):.2f} to {max(ratios):.2f})  "
            f"error {error:.1e}  {setting}"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
